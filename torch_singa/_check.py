"""A short training run on singa and on the CPU, through each family of kernels."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_singa import _settings

STEPS = 3  # the later ones replay the plan
_WIDTH, _CLASSES = 16, 10


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(3, _WIDTH, 3),
            nn.BatchNorm2d(_WIDTH),
            nn.GELU(),
            nn.AvgPool2d(2),
            nn.Conv2d(_WIDTH, _WIDTH, 3, groups=_WIDTH),
        )
        self.words, self.lstm = nn.Embedding(_CLASSES, _WIDTH), nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, images: Tensor, words: Tensor) -> Tensor:
        pixels, states = (
            self.image(images).flatten(2).mT.contiguous()[:, None],
            self.lstm(self.words(words))[0][:, None],
        )
        return self.head(F.scaled_dot_product_attention(states, pixels, pixels).mean((1, 2)))


def _train(model: nn.Module, data: list[Tensor], device: str) -> Tensor:
    model = copy.deepcopy(model).to(device)
    images, words, labels = (tensor.to(device) for tensor in data)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with _settings.config(strict=True):
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.autograd.backward(loss := F.cross_entropy(model(images, words), labels))
            optimizer.step()
            loss.item()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    # Large enough for generated kernels, and with a fallback between them.
    return torch.cat([weights, (torch.atan(weights.repeat(32, 1) * 2) + 1).mean(0)]).cpu()


def largest_difference() -> float:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    data = [torch.randn(4, 3, 12, 12), torch.randint(_CLASSES, (4, 3)), torch.randint(_CLASSES, (4,))]
    model = _Network()
    return (_train(model, data, "singa") - _train(model, data, "cpu")).abs().max().item()
