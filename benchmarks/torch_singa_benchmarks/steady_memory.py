"""Shows that resident memory stays flat in long loops, at five points of each."""

from collections.abc import Callable

import torch
from torch import nn

import torch_singa  # noqa: F401
from torch_singa_benchmarks.resident import resident_mib


def loop(steps: int, rows: Callable[[int], int], reads: bool) -> list[float]:
    model = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 10)).to("singa")
    optimizer = torch.optim.Adam(model.parameters())
    points = []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        x, y = torch.randn(rows(step), 64).to("singa"), torch.randint(10, (rows(step),)).to("singa")
        loss = nn.functional.cross_entropy(model(x), y)
        torch.autograd.backward(loss)
        optimizer.step()
        if reads:
            loss.item()
        if step % (steps // 5) == 0:
            points.append(resident_mib())
    return points


if __name__ == "__main__":
    for name, points in {
        "10,000 steps": loop(10_000, lambda _: 64, reads=True),
        "10,000 steps, no reads": loop(10_000, lambda _: 64, reads=False),
        "2,000 distinct shapes": loop(2_000, lambda step: 1 + step * 997 % 2003, reads=True),
    }.items():
        print(f"{name:24}" + "".join(f"{mib:8.1f}" for mib in points) + " MiB")
