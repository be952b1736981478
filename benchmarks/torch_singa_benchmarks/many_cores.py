"""Models a training step on many cores, without having them.

The kernels cut their work for that many threads, and each job is timed alone. A loop then takes as long as its busiest
thread, plus a fixed time to start and join it. The model has no limit on memory bandwidth, and leaves out Python.
"""

import argparse
import collections
import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_singa._explain import trace_flushes
from torch_singa._extension import native
from torch_singa_benchmarks import models
from torch_singa_benchmarks.workloads import Setup

LOOP_SECONDS = 3e-6
TRACES = 3


class Modelled(NamedTuple):
    work: float  # the seconds of all jobs, and of what is outside them
    serial: float
    idle: float  # the seconds that loops take beyond an even share
    wall: float


def longest_thread(seconds: list[float], threads: int) -> float:
    """Each job goes to the thread that is free first."""
    ends = [0.0] * threads
    for job in seconds:
        heapq.heapreplace(ends, ends[0] + job)
    return max(ends)


def model_kernel(runs: list[dict[str, Any]], threads: int) -> Modelled:
    """From several runs of one kernel. A job's least time is taken, since an interruption looks like imbalance."""
    serial = min(run["seconds"] - sum(sum(jobs) for _, jobs in run["loops"]) for run in runs)
    work = loops = 0.0
    for alike in zip(*(run["loops"] for run in runs), strict=True):
        seconds = list(map(min, zip(*(jobs for _, jobs in alike), strict=True)))
        work += sum(seconds)
        loops += longest_thread(seconds, alike[0][0]) + LOOP_SECONDS
    return Modelled(serial + work, serial, loops - work / threads, serial + loops)


def rehearse(step: Callable[[], Any], threads: int) -> list[tuple[str, Modelled]]:
    native.flush("explain")
    native.rehearse(threads)
    try:
        trace_flushes(step)  # plans, and sizes the scratch memory
        traces = [[k for flush in trace_flushes(step).flushes for k in flush["kernels"]] for _ in range(TRACES)]
    finally:
        native.rehearse(0)
    return [
        (f"{runs[0]['name']} {runs[0]['input_shapes'][:2]}", model_kernel(list(runs), threads))
        for runs in zip(*traces, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "gpt2"], help=f"of: {', '.join(models.MODELS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--worst", type=int, default=0, help="also list this many kernels that lose the most")
    options = parser.parse_args()
    if unknown := set(options.names) - set(models.MODELS):
        parser.error(f"there is no model named {min(unknown)!r}")
    print("| model | threads | efficiency | added work | serial | imbalance |\n| --- | --: | --: | --: | --: | --: |")
    for name in options.names:
        step = models.MODELS[name](Setup("singa", False))
        step()
        alone = sum(kernel.work for _, kernel in rehearse(step, 1))
        for threads in options.threads:
            kernels = rehearse(step, threads)
            work, serial, idle, wall = map(sum, zip(*(kernel for _, kernel in kernels), strict=True))
            shares = alone / threads / wall, work / alone - 1, serial / wall, idle / wall
            print(f"| {name} | {threads} | {' | '.join(f'{share:.0%}' for share in shares)} |")
            lost: dict[str, float] = collections.defaultdict(float)
            for label, kernel in kernels:
                lost[label] += (kernel.serial + kernel.idle) / wall
            for label in sorted(lost, key=lost.__getitem__, reverse=True)[: options.worst]:
                print(f"{lost[label]:8.1%}  {label}")


if __name__ == "__main__":
    main()
