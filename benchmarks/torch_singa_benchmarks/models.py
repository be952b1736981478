"""Step time, first step and peak memory of whole programs, on singa and on PyTorch's own runners.

Every run has a process of its own, and the runners take turns. Memory is the process's resident
peak, less what it had after importing torch and the model libraries; on a GPU, it is the allocator's peak.
Results must agree with eager's.
"""

import dataclasses
import json
import math
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import torch

from torch_singa_benchmarks import gpu_cases
from torch_singa_benchmarks.other_models import OTHER_MODELS
from torch_singa_benchmarks.resident import resident_mib
from torch_singa_benchmarks.workloads import WORKLOADS, Setup

MODELS = WORKLOADS | OTHER_MODELS
CHECKED_STEPS = 3  # these also warm up
# What an expert sets: a malloc that keeps its pages, and weights that Inductor may pack ahead.
EXPERT_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "TORCHINDUCTOR_FREEZING": "1"}


def run_here(name: str, setup: Setup, seconds: float) -> dict[str, Any]:
    before = resident_mib()
    if setup.device == "singa":
        import torch_singa  # noqa: F401
    torch.manual_seed(0)
    step = (MODELS | gpu_cases.MODELS | gpu_cases.KERNELS)[name](setup)
    start = time.perf_counter()
    results = [step()]
    first = time.perf_counter() - start
    results += [step() for _ in range(CHECKED_STEPS - 1)]
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or steps < 2:
        step()
        steps += 1
    on_gpu = setup.peer_device == "cuda"
    mib = torch.accelerator.max_memory_allocated() / 2**20 if on_gpu else resident_mib(peak=True) - before
    return {"results": results, "seconds": elapsed / steps, "first": first, "mib": mib}


def run_apart(name: str, setup: Setup, seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", __spec__.name, json.dumps([name, vars(setup), seconds])]
    variables = os.environ | (EXPERT_VARIABLES if setup.expert else {})
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{name} failed on {setup.runner}:\n{done.stderr[-2000:]}")
    run: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return run


def agree(results: list[float | str], expected: list[float | str]) -> bool:
    return all(
        a == b if isinstance(a, str) or isinstance(b, str) else math.isclose(a, b, rel_tol=5e-3)
        for a, b in zip(results, expected, strict=True)
    )


def measure(name: str, peers: list[str], rounds: int, seconds: float, setup: Setup) -> dict[str, Any]:
    """The first of the peers gives the right results."""
    runners = [*peers, "singa"]
    turns: list[dict[str, Any]] = []
    for _ in range(rounds):
        turns.append(
            {runner: run_apart(name, dataclasses.replace(setup, runner=runner), seconds) for runner in runners}
        )
        expected = turns[-1][peers[0]]["results"]
        for runner, run in turns[-1].items():
            if not agree(run["results"], expected):
                raise AssertionError(f"{name} gives {run['results']} on {runner}, and {expected} on {peers[0]}")
    return {
        "name": name,
        "speed": {peer: sorted(turn[peer]["seconds"] / turn["singa"]["seconds"] for turn in turns) for peer in peers},
        **{
            figure: {runner: statistics.median(turn[runner][figure] for turn in turns) for runner in runners}
            for figure in ("seconds", "first", "mib")
        },
    }


if __name__ == "__main__":
    name, fields, seconds = json.loads(sys.argv[1])
    print(json.dumps(run_here(name, Setup(**fields), seconds)))
