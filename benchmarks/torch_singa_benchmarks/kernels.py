"""Times single ops on singa, on PyTorch's CPU kernels and on NumPy, beside the machine's roofline.

The roofline is the least time that the arithmetic or the memory traffic allows, whichever is longer.
Traffic counts each result once, and each argument once for each pass that the op needs. Backward reads the arguments
and the result again. Other work on the machine only ever slows things down, so a
kernel's fastest call is set against the highest rates seen so far, which are measured in every round.
"""

import ctypes
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from torch_singa import _settings
from torch_singa._extension import native
from torch_singa_benchmarks.kernel_cases import CASES, Case

TURN_SECONDS = 0.1  # and as long again beforehand, while the last runner's threads go to sleep
STREAM_FLOATS = 1 << 25

_highest = {"flops": 0.0, "read": 0.0, "triad": 0.0}  # operations or bytes per second


def keep_freed_pages() -> None:
    """Spares the peers the page faults of each large result, as singa's pool spares singa."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def measure_machine() -> None:
    instruction_set = native.instruction_sets().index(_settings.instruction_set())
    rates = native.measure_machine(instruction_set, torch.get_num_threads(), STREAM_FLOATS)
    _highest.update({key: max(best, rate) for (key, best), rate in zip(_highest.items(), rates, strict=True)})


def runner(case: Case, hosts: list[torch.Tensor], device: str) -> Callable[[], list[torch.Tensor]]:
    arguments = [host.detach().to(device).requires_grad_(case.backward) for host in hosts]
    synchronize = torch.get_device_module(device).synchronize

    def run() -> list[torch.Tensor]:
        result = case.function(*arguments)
        results = [result, *(torch.autograd.grad(result, arguments, result.detach()) if case.backward else [])]
        synchronize()
        return results

    return run


def time_calls(run: Callable[[], object]) -> list[float]:
    for _ in ("warming up", "counted"):
        times: list[float] = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return times


def measure(name: str, rounds: int) -> dict[str, Any]:
    case = CASES[name]
    torch.manual_seed(0)
    hosts = [torch.randn(sizes, dtype=case.dtype) for sizes in case.sizes]
    if len(hosts) < 3 and hosts[0].dim() == 4:  # images, in the layout that is faster for the peer
        hosts = [host.contiguous(memory_format=torch.channels_last) for host in hosts]
    runners = {"singa": runner(case, hosts, "singa"), "torch": runner(case, hosts, "cpu")}
    if numpy := case.numpy:
        runners["numpy"] = lambda: numpy(*(host.numpy() for host in hosts))

    results = runners["torch"]()
    for actual, expected in zip(runners["singa"](), results, strict=True):
        tolerance = max(1e-4, torch.finfo(case.dtype).eps) * expected.abs().max().item() * expected.is_floating_point()
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance, msg=lambda m: f"{name}: {m}")
    read, written = (sum(tensor.nbytes for tensor in tensors) for tensors in (hosts, results))
    read = read * (case.passes + case.backward) + results[0].nbytes * case.backward
    flops = case.flops * (3 if case.backward else 1)
    del results

    turns: list[dict[str, float]] = []
    fastest = math.inf
    for _ in range(rounds):
        measure_machine()
        calls = {key: time_calls(run) for key, run in runners.items()}
        turns.append({key: statistics.median(times) for key, times in calls.items()})
        fastest = min(fastest, *calls["singa"])
    limits = {
        "arithmetic": flops / _highest["flops"],
        "memory": (read + written) / _highest["triad" if written > read / 8 else "read"],
    }
    return {
        "name": name + ", with backward" * case.backward,
        "seconds": {key: statistics.median(turn[key] for turn in turns) for key in runners},
        "speed": {key: sorted(turn[key] / turn["singa"] for turn in turns) for key in list(runners)[1:]},
        "bound": max(limits, key=limits.__getitem__),
        "roofline": max(limits.values()) / fastest,
        "machine": dict(_highest),
    }
