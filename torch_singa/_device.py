"""`torch.singa`: what `torch.cuda` offers, under the same names, and `stats`, `config` and `explain`."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch.accelerator import (
    current_stream,
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_stream,
)

from torch_singa import _engine
from torch_singa._explain import explain
from torch_singa._extension import native
from torch_singa._settings import config

__all__ = [
    "Event",
    "Stream",
    "config",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "explain",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stats",
    "stream",
    "synchronize",
]

_Device = torch.device | str | int | None

# Activation checkpointing saves a device's random state only if this is set.
_initialized = True
_generator = native.default_generator()
default_generators = (_generator,)


def _check(given: _Device) -> int:
    """The index of the device."""
    named = torch.device(given) if isinstance(given, str) else given
    if isinstance(named, torch.device) and named.type != "singa":
        raise ValueError(f"Expected a singa device, but got: {given}")
    index = named.index if isinstance(named, torch.device) else named
    if index is not None and index >= device_count() and not native.accepts_any_index():
        which = f"{'only' if device_count() == 1 else 'last'} device is singa:{device_count() - 1}"
        raise RuntimeError(f"singa error: invalid device ordinal {index}; the {which}")
    return current_device() if index is None or index < 0 else index


def stats() -> dict[str, Any]:
    """Counts since import or `reset_stats()`. Asking runs nothing.

    The keys are `ops_recorded`, `kernels_launched`, `plan_hits`, `plan_misses`, `flushes` (a count
    for each reason) and `fallbacks` (a count for each op).
    """
    return native.stats()


def reset_stats() -> None:
    native.reset_stats()


def synchronize(device: _Device = None) -> None:
    """Runs all recorded work, and raises its first error."""
    _check(device)
    native.flush("synchronize")


def is_available() -> bool:
    return True


def init() -> None:
    """Does nothing: importing `torch_singa` has readied the device."""


def is_initialized() -> bool:
    return True


def _exchange(tensors: list[torch.Tensor], start: Callable[..., torch.futures.Future]) -> None:
    """For the process group's modes. `start` gets the tensors' memory. Its future ends with the first updated."""
    native.exchange(tensors, 1, start)


def _progress() -> tuple[int, int]:
    """For the process group: how many flushes have failed, and how many collectives of backward passes have started."""
    return native.failure_count(), native.recorded_collectives_started()


def _has_failed(tensor: torch.Tensor) -> bool:
    """Whether reading the tensor would raise."""
    return native.has_failed(tensor.data_ptr())


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return native.device_count()


def current_device() -> int:
    return native.current_device()


def set_device(device: _Device) -> None:
    """Chooses the process's GPU, which is fixed once a tensor has been made."""
    native.set_device(_check(device))


class device(contextlib.nullcontext[None]):  # noqa: N801
    """A context in which the given device is current. It stays so, since a process has one."""

    def __init__(self, device: _Device) -> None:
        set_device(device)
        super().__init__()


@dataclass(frozen=True)
class _Properties:
    name: str
    total_memory: int
    multi_processor_count: int


def get_device_name(device: _Device = None) -> str:
    index = _check(device)
    if _engine.gpus:
        return _engine.gpus[index][0]
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def get_device_properties(device: _Device = None) -> _Properties:
    if _engine.gpus:
        name, _, multiprocessors, _, size = _engine.gpus[_check(device)]
        return _Properties(name, size, multiprocessors)
    return _Properties(get_device_name(device), native.memory_capacity(), len(os.sched_getaffinity(0)))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """The CPU engine computes on bfloat16 tensors as float32."""
    return including_emulation or bool(_engine.gpus)


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """The bytes that singa may still allocate, and those that the machine has."""
    return max(0, native.memory_limit() - memory_allocated(device)), native.memory_capacity()


def set_per_process_memory_fraction(fraction: float, device: _Device = None) -> None:
    """Allocations beyond this share of the machine's memory raise `torch.OutOfMemoryError`."""
    _check(device)
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    native.set_memory_limit(int(fraction * native.memory_capacity()))


class Stream(torch.Stream):
    """Work runs in the program's order, whichever stream it was given to."""

    def __new__(cls, device: _Device = None, priority: int = 0) -> Self:
        _check(device)
        return super().__new__(cls, "singa", priority=priority)


class Event:
    """Makes a `torch.Event`. Recording one with `enable_timing` runs the work before it."""

    # Not a subclass: `elapsed_time` refuses those.
    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> torch.Event:  # type: ignore[misc]
        return torch.Event("singa", enable_timing=enable_timing, blocking=blocking)


def default_stream(device: _Device = None) -> torch.Stream:
    return torch.Stream(stream_id=0, device_index=current_device(), device_type=current_stream(device).device_type)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else stream


def manual_seed(seed: int) -> None:
    _generator.manual_seed(int(seed))


def seed() -> None:
    _generator.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return _generator.initial_seed()


def get_rng_state(device: _Device = "singa") -> torch.Tensor:
    _check(device)
    return _generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = "singa") -> None:
    _check(device)
    _generator.set_state(new_state.cpu())  # a checkpoint loaded onto the device takes its RNG state along


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
