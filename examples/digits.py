"""Trains one CNN on scikit-learn's handwritten digits, on the CPU and on singa, and compares them."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # optimizers import it on first use, which is no part of training
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import tqdm

import torch_singa  # noqa: F401

EPOCHS = 8
BATCH = 64
SIDE = 16  # the 8 x 8 scans are enlarged to this


class Result(NamedTuple):
    accuracy: float
    step_seconds: float
    peak_mib: float


def resident_mib(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(1, 32), *block(32, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 64), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * (SIDE // 4) ** 2, 10))


def train(device: str) -> Result:
    digits = load_digits()
    scans = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    images = nn.functional.interpolate(scans, SIDE, mode="bilinear")
    x, test_x, y, test_y = train_test_split(images, torch.tensor(digits.target), test_size=0.2, random_state=0)
    before = resident_mib("VmRSS")

    torch.manual_seed(0)
    model = network().to(device)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(x)).split(BATCH) if len(rows) == BATCH]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    start = time.perf_counter()
    for rows in (progress := tqdm(batches, desc=f"{device:5}", unit="step")):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows].to(device)), y[rows].to(device))
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    step_seconds = (time.perf_counter() - start) / len(batches)

    with torch.no_grad():
        guesses = torch.cat([model.eval()(part.to(device)).argmax(1) for part in test_x.split(BATCH)])
    return Result((guesses.cpu() == test_y).float().mean().item(), step_seconds, resident_mib("VmHWM") - before)


def train_strictly(device: str) -> Result:
    with torch.singa.config(strict=True):  # type: ignore[attr-defined]
        return train(device)


def main() -> None:
    results = {}
    for device in ("cpu", "singa"):
        # A process each, so that neither's peak memory counts against the other.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[device] = process.submit(train_strictly, device).result()
    rows = {
        "": list(results),
        "test accuracy": [f"{result.accuracy:.1%}" for result in results.values()],
        "time per step": [f"{result.step_seconds * 1e3:.1f} ms" for result in results.values()],
        "peak memory": [f"{result.peak_mib:.0f} MiB" for result in results.values()],
    }
    for name, cells in rows.items():
        print(f"{name:15}" + "".join(f"{cell:>11}" for cell in cells))
    print("singa ran in strict mode: every op on a kernel of its own.")


if __name__ == "__main__":
    main()
