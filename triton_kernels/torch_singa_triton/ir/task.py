"""A task is one step of a plan: an op, with its operands and its program. csrc/graph/ir/ops.h defines each op."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch_singa_triton.ir.attributes import Attributes

_A = TypeVar("_A", bound=Attributes)

# Triton's name and the size in bytes of each dtype. A bool is stored as a byte.
DTYPES = {
    "bool": ("u8", 1),
    "uint8": ("u8", 1),
    "int8": ("i8", 1),
    "int16": ("i16", 2),
    "int32": ("i32", 4),
    "int64": ("i64", 8),
    "float16": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "float32": ("fp32", 4),
    "float64": ("fp64", 8),
}
ANCHOR_RESULT = -1  # an epilogue's load with this index reads the tile of the product, and no input


class View(NamedTuple):
    """Strides count elements. The operand's pointer is that of its first element."""

    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    indirect: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def extent(self) -> int:
        """The elements from its first to just past its last, apart from the offsets of an indirect view."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))


@dataclass(frozen=True)
class Instruction:
    kind: str  # load, gather, scalar, cast, apply or store
    dtype: str
    index: int = 0  # of an input, an output or a scalar
    arguments: tuple[int, ...] = ()  # earlier instructions
    function: str = ""  # the C++ text of a formula in csrc/graph/math/formulas.h; or a store's sum, max, min or squares


@dataclass(frozen=True)
class Task:
    op: str  # as `explain` names it
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    program: tuple[Instruction, ...] = ()
    attributes: Attributes | None = None
    epilogue_inputs: int = 0  # how many of the last inputs are the epilogue's
    aliases: tuple[int, ...] = ()  # for each input, the output that shares its memory, or -1
    keeps_result: bool = True  # false if only the epilogue reads the product, which then need not be stored
    sizes_vary: bool = False  # the plan has been made for sizes that change from step to step
    misaligned: frozenset[int] = frozenset()  # the operands whose addresses are no multiples of 16

    def attributes_as(self, expected: type[_A]) -> _A:
        if not isinstance(self.attributes, expected):
            raise TypeError(f"{self.op} has the attributes {self.attributes}, and not {expected.__name__}")
        return self.attributes

    @property
    def tf32(self) -> bool:
        """Whether float32 factors may be rounded to TF32."""
        return getattr(self.attributes, "tf32", False)

    @property
    def wide(self) -> bool:
        """Whether an offset or a count may not fit 32 bits, with room for a block that overhangs."""
        return any(max(view.extent, view.numel) >= 2**30 for view in self.inputs + self.outputs)


class Target(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block can have
    is_lenient: bool = False  # whether somewhat slower candidates are wanted too


A100 = Target(80, 108, 163 << 10)
H100 = Target(90, 132, 227 << 10)
