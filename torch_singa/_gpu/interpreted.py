"""Runs the Triton kernels that the emulated driver is asked to launch."""

import ctypes
import itertools
import traceback
from typing import Any

from torch_singa._gpu.library import Binary
from torch_singa_triton.launch import interpreter
from torch_singa_triton.launch.launches import Launch

_launches: dict[int, Launch] = {}
_numbers = itertools.count()


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int, ctypes.POINTER(ctypes.c_uint32), ctypes.c_void_p, ctypes.c_size_t)
def _run(number: int, grid: Any, parameters: int, size: int) -> bool:
    try:
        interpreter.run(_launches[number], tuple(grid[:3]), ctypes.string_at(parameters, size))
    except Exception:
        traceback.print_exc()
        return False
    return True


def connect(emulator: ctypes.CDLL) -> None:
    ctypes.c_void_p.in_dll(emulator, "singa_interpret").value = ctypes.cast(_run, ctypes.c_void_p).value


def build(launch: Launch, *_: object) -> Binary:
    """In place of compiling. The emulated driver knows a kernel by its number."""
    number = next(_numbers)
    _launches[number] = launch
    return Binary(f"interpreted {number}".encode(), launch.kernel.__name__, 0)
