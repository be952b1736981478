"""Step time and peak memory of whole programs on singa, against eager PyTorch on the CPU.

Every run has a process of its own, and the two devices take turns. Memory is the process's resident
peak, less what it had after importing torch and the model libraries. Losses must agree.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from resident import resident_mib
from workloads import WORKLOADS, Setup

WARM_UP_STEPS = 3


class Run(NamedTuple):
    losses: list[float]
    milliseconds: float
    mib: float


def run(name: str, device: str, read_early: bool, seconds: float) -> Run:
    before = resident_mib()
    if device == "singa":
        import torch_singa  # noqa: F401
    torch.manual_seed(0)
    _, step = WORKLOADS[name](Setup(device, read_early))
    losses = [step() for _ in range(WARM_UP_STEPS)]
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or steps < 2:
        step()
        steps += 1
    return Run(losses, 1e3 * elapsed / steps, resident_mib(peak=True) - before)


def run_apart(name: str, device: str, arguments: argparse.Namespace) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, name, device, arguments.read_early, arguments.seconds).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the least time that is counted in a run")
    parser.add_argument("--read-early", action="store_true", help="also read the loss before backward")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    print("| workload | eager ms | singa ms | speed (range) | eager MiB | singa MiB | memory |\n|---|" + "--:|" * 6)
    for name in arguments.workloads:
        rounds = [
            (run_apart(name, "cpu", arguments), run_apart(name, "singa", arguments)) for _ in range(arguments.rounds)
        ]
        for theirs, ours in rounds:
            if not all(math.isclose(a, b, rel_tol=5e-3) for a, b in zip(theirs.losses, ours.losses, strict=True)):
                sys.exit(f"{name} is wrong: its losses are {ours.losses}, and the CPU's {theirs.losses}")
        sides = list(zip(*rounds, strict=True))
        times = [statistics.median(each.milliseconds for each in side) for side in sides]
        sizes = [statistics.median(each.mib for each in side) for side in sides]
        speeds = sorted(theirs.milliseconds / ours.milliseconds for theirs, ours in rounds)
        print(
            f"| `{name}` | {times[0]:.4g} | {times[1]:.4g}"
            f" | {statistics.median(speeds):.2f}x ({speeds[0]:.2f} to {speeds[-1]:.2f})"
            f" | {sizes[0]:.0f} | {sizes[1]:.0f} | {sizes[1] / sizes[0]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
