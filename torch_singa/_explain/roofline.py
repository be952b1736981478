"""The least time in which this machine could do a kernel's arithmetic, or move its bytes."""

import functools
from typing import Any

import torch

from torch_singa import _engine, _settings
from torch_singa._extension import native

# Bandwidth depends on which cache holds the data, so it is measured with the nearest of these sizes.
_WORKING_SETS = (1 << 18, 1 << 21, 1 << 24, 1 << 27)
_BYTES_PER_INDEX = 12  # the measuring loop uses three arrays of floats
_UNKNOWN_WORK = ("fallback", "collective", "wait", "hand_over")


@functools.cache
def _rates(working_set: int, threads: int) -> tuple[float, float]:
    """Operations and bytes in a second."""
    instruction_set = native.instruction_sets().index(_settings.instruction_set())
    flops, *bandwidths = native.measure_machine(instruction_set, threads, working_set // _BYTES_PER_INDEX)
    return flops, max(bandwidths)


def least_seconds(kernel: dict[str, Any]) -> float | None:
    """None for work that is not a kernel of ours, and on a GPU."""
    if _engine.gpus or kernel["name"] in _UNKNOWN_WORK:
        return None
    size = max(kernel["moved_bytes"], 1)
    working_set = min(_WORKING_SETS, key=lambda measured: max(measured / size, size / measured))
    flops, bandwidth = _rates(working_set, torch.get_num_threads())
    return min(max(kernel["flops"] / flops, size / bandwidth), kernel["seconds"])
