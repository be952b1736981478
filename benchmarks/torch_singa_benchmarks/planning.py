"""Times planning alone, on training steps whose shapes are new each time, with `resize` left out."""

import contextlib
import io
import statistics
from collections.abc import Callable

import torch
import torchvision
from torch import nn

from torch_singa import _settings

STEPS = 25
Loss = Callable[[nn.Module, int], torch.Tensor]


def inputs(*sizes: int) -> torch.Tensor:
    return torch.randn(sizes).to("singa")


MODELS: dict[str, tuple[Callable[[], nn.Module], Loss]] = {
    "resnet18": (torchvision.models.resnet18, lambda model, step: model(inputs(2, 3, 32, 32 + step)).sum()),
    "lstm": (lambda: nn.LSTM(16, 16), lambda model, step: model(inputs(50, 2 + step, 16))[0].sum()),
    "transformer": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 6),
        lambda model, step: model(inputs(2, 8 + step, 32)).sum(),
    ),
}


def milliseconds_per_thousand_ops(model: nn.Module, loss: Loss) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters())
    times = []
    for number in range(STEPS):

        def step(number: int = number) -> None:
            optimizer.zero_grad()
            torch.autograd.backward(loss(model, number))
            optimizer.step()

        with contextlib.redirect_stdout(io.StringIO()), _settings.config(disable="resize"):
            report = torch.singa.explain(step, html=None)  # type: ignore[attr-defined]
        times.append(1e6 * sum(flush["planning_seconds"] for flush in report.flushes) / report.ops_recorded)
    return times


if __name__ == "__main__":
    for name, (make, loss) in MODELS.items():
        low, median, high = statistics.quantiles(milliseconds_per_thousand_ops(make().to("singa"), loss))
        print(f"{name:12}{median:5.1f} ms per 1,000 ops (quartiles {low:.1f} and {high:.1f})")
