"""`torch.cuda` answers for singa. PyTorch itself, Triton and this project still get the real answers."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_singa import _device, _engine
from torch_singa._call_site import is_framework

# The CPU engine has bfloat16, and scripts look for that in the capability of Ampere.
_CPU_CAPABILITY = (8, 0)
# Dynamo calls functions from here on behalf of the code that it traces.
_TRACERS = "torch._dynamo.variables.torch"


@dataclasses.dataclass(frozen=True)
class _Properties(_device._Properties):
    major: int
    minor: int


def _capability(device: _device._Device = None) -> tuple[int, int]:
    index = _device._check(device)
    return divmod(_engine.gpus[index][1], 10) if _engine.gpus else _CPU_CAPABILITY


def _properties(device: _device._Device = None) -> _Properties:
    major, minor = _capability(device)
    return _Properties(**vars(_device.get_device_properties(device)), major=major, minor=minor)


def _memory_summary(device: _device._Device = None, abbreviated: bool = False) -> str:
    counters = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    return "\n".join(f"{name}: {getattr(_device, name)(device) / 2**20:.1f} MiB" for name in counters)


def _refuse_graphs(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError("singa has no CUDA graphs, and reuses its plans by itself. Turn the script's graphs off.")


def _do_nothing(*_: object, **__: object) -> None:
    pass


_STAND_INS: dict[str, Callable[..., Any]] = {name: getattr(_device, name) for name in _device.__all__} | {
    "get_device_capability": _capability,
    "get_device_properties": _properties,
    "memory_summary": _memory_summary,
    "memory_cached": _device.memory_reserved,
    "max_memory_cached": _device.max_memory_reserved,
    "reset_max_memory_allocated": _device.reset_peak_memory_stats,
    "reset_max_memory_cached": _device.reset_peak_memory_stats,
    "is_current_stream_capturing": lambda: False,
    "ipc_collect": _do_nothing,
    "device_of": lambda obj: contextlib.nullcontext(),
    **dict.fromkeys(["CUDAGraph", "graph", "make_graphed_callables"], _refuse_graphs),
}
_NVTX: dict[str, Callable[..., Any]] = dict.fromkeys(
    ["range_push", "range_pop", "range_start", "range_end", "mark"], _do_nothing
)


def _is_for_script() -> bool:
    """Asked by a function about its own caller."""
    caller = sys._getframe(2)
    return not is_framework(caller) or caller.f_globals["__name__"] == _TRACERS


def _redirect_function(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*arguments: Any, **options: Any) -> Any:
        return (stand_in if _is_for_script() else real)(*arguments, **options)

    return call


def _redirect_class(real: Any, stand_in: Callable[..., Any]) -> None:
    """The class itself stays, because PyTorch derives from it and tests for it."""
    new = real.__new__

    def make(cls: type, *arguments: Any, **options: Any) -> Any:
        if cls is real and _is_for_script():
            return stand_in(*arguments, **options)
        return new(cls) if new is object.__new__ else new(cls, *arguments, **options)

    real.__new__ = staticmethod(make)


def _accepting_device_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
    """The functions of `torch.accelerator` take their device only by position."""
    if not function.__module__.startswith("torch.accelerator"):
        return function
    return lambda *arguments, **options: function(*arguments, *options.values())


def install() -> None:
    for name, stand_in in _STAND_INS.items():
        real = getattr(torch.cuda, name, None)
        if isinstance(real, type):
            _redirect_class(real, stand_in)
        elif real is not None:
            function = _redirect_function(real, _accepting_device_keyword(stand_in))
            for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
                if vars(module).get(name) is real:
                    vars(module)[name] = function
    if not _engine.gpus:  # a build of PyTorch without CUDA has no NVTX
        vars(torch.cuda.nvtx).update(_NVTX)
    if torch.distributed.is_available():
        has_nccl = _redirect_function(torch.distributed.is_nccl_available, lambda: True)
        vars(torch.distributed)["is_nccl_available"] = has_nccl
