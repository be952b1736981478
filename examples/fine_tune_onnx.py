"""Loads an ImageNet classifier from an ONNX file, gives it a new head, and fine-tunes it on handwritten digits."""

import tempfile
from pathlib import Path

import timm
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torch_singa

BATCH, SIDE, HELD_OUT = 32, 64, 300


def export_resnet(folder: Path) -> Path:
    """Stands for a file that someone else has made."""
    model, path = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), folder / "resnet18.onnx"
    shapes = [{0: torch.export.Dim("batch")}]
    # Without optimize=False, the batch norms are folded away, and the rest is harder to train.
    torch.onnx.export(
        model, (torch.zeros(2, 3, SIDE, SIDE),), path, dynamic_shapes=shapes, optimize=False, verbose=False
    )
    return path


class Classifier(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.body, self.head = torch_singa.onnx.load(path), nn.Linear(512, 10)
        self.features = self.body.value_names[-2]  # what the old head reads

    def forward(self, scans: Tensor) -> Tensor:
        images = nn.functional.interpolate(scans, SIDE, mode="bilinear").expand(-1, 3, -1, -1)
        return self.head(self.body(images, outputs=self.features))


def fine_tune(path: Path, steps: int = 100) -> tuple[float, float]:
    """The accuracy on held-out digits, before and after."""
    torch.manual_seed(0)
    digits = load_digits()
    scans = torch.tensor(digits.images, dtype=torch.float32, device="singa")[:, None] / 8 - 1
    labels = torch.tensor(digits.target, device="singa")
    model = Classifier(path).to("singa")

    @torch.no_grad()
    def accuracy() -> float:
        return (model.eval()(scans[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()

    before, optimizer = accuracy(), torch.optim.AdamW(model.train().parameters(), lr=1e-3)
    for batch in torch.randint(HELD_OUT, len(labels), (steps, BATCH)).to("singa"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(scans[batch]), labels[batch]).backward()
        optimizer.step()
    return before, accuracy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("accuracy: {:.1%} before, {:.1%} after".format(*fine_tune(export_resnet(Path(folder)))))
