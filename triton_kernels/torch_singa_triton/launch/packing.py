"""How a launch's arguments lie in the block of parameters that the driver is given."""

import struct
from typing import Any, NamedTuple

from torch_singa_triton.ir.task import DTYPES
from torch_singa_triton.launch.launches import Argument, Blank, Count, Launch, Pointer, Scalar

_FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
# Triton adds two pointers to every kernel, for scratch memory. The first is where it writes TMA's descriptors.
_TRAILING = "QQ"


class Parameter(NamedTuple):
    path: tuple[int, ...]
    value: Any
    kind: str  # Triton's name for its type
    offset: int

    @property
    def format(self) -> str:
        return _FORMATS.get(self.kind, "Q")


def kind_of(value: Pointer | Scalar | Blank | int | None) -> str:
    if isinstance(value, Pointer):
        return "*" + DTYPES[value.dtype][0]
    if isinstance(value, Scalar):
        return DTYPES[value.dtype][0]
    if isinstance(value, Blank):
        return value.kind
    if value is None or (value == 1 and not isinstance(value, Count)):
        return "constexpr"
    return "i32" if -(2**31) <= value < 2**31 else "i64"


def parameters(launch: Launch) -> list[Parameter]:
    found: list[Parameter] = []

    def add(path: tuple[int, ...], value: Argument, end: int) -> int:
        if isinstance(value, tuple):
            for position, item in enumerate(value):
                end = add((*path, position), item, end)
        elif (kind := kind_of(value)) != "constexpr":
            size = 4 if kind in ("i32", "fp32") else 8
            found.append(Parameter(path, value, kind, end + -end % size))
            end = found[-1].offset + size
        return end

    add((), launch.arguments, 0)
    return found


def layout(listed: list[Parameter]) -> str:
    """The whole block, as a format of the struct module."""
    return "".join(parameter.format for parameter in listed) + _TRAILING


def block(listed: list[Parameter]) -> bytes:
    """The block of parameters, with zeros where the engine puts the addresses and scalars of each run."""
    values = [parameter.value if isinstance(parameter.value, int) else 0 for parameter in listed]
    return struct.pack(layout(listed), *values, 0, 0)
