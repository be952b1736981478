"""What a task is lowered to: launches whose arguments are all known, except for addresses and scalars."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch_singa_triton.ir.task import DTYPES, Task


@dataclass(frozen=True)
class Pointer:
    operand: int  # the task's inputs, then its outputs, then the scratch buffers
    dtype: str
    offset: int = 0  # in bytes

    def __add__(self, elements: int) -> "Pointer":
        return Pointer(self.operand, self.dtype, self.offset + elements * DTYPES[self.dtype][1])


@dataclass(frozen=True)
class Scalar:
    """The task's scalar of this number, as float32, float64 or int64. It changes from one run to the next."""

    index: int
    dtype: str


@dataclass(frozen=True)
class Blank:
    """Something else that the engine fills in for each launch; see Lowered::Gap in csrc/cuda/triton.h."""

    source: str
    kind: str  # Triton's name for its type
    index: int = 0


# A kernel stores nothing if the two have a bit in common; see csrc/cuda/kernels/check.h.
FAILED_CHECKS, GUARDING_CHECKS = Blank("failed_checks", "*i64"), Blank("guarding_checks", "i64")
# The first row and the number of rows of a recurrence's step, and of the step before.
STEP, STEP_BEFORE = (tuple(Blank("step", "i64", first + field) for field in range(2)) for first in (0, 2))


class Count(int):
    """An integer of which the compiler is told nothing, because no load's width depends on it."""


# Any other int is passed at run time, so that other sizes need no other kernel. It is compiled in if it is one, and is
# known to be a multiple of 16 if it is. It has 32 bits if it fits them. None is compiled in.
Argument: TypeAlias = "Pointer | Scalar | Blank | int | tuple[Argument, ...] | None"


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Argument, ...]  # the kernel's first parameters
    constants: dict[str, Any]  # the rest, which are tl.constexpr
    warps: int
    stages: int
    # If it is not zero, the launch is made for each step of a recurrence, and its grid is repeated for each group of
    # this many members of the batch.
    members_in_row: int = 0
    most_registers: int | None = None  # without a limit, ptxas may spill a few to fit more blocks


@dataclass
class Launches:
    """The launches that together run one task. They run in order, on one stream."""

    task: Task
    launches: list[Launch] = field(default_factory=list)
    scratch_bytes: list[int] = field(default_factory=list)
    vendor_result: Pointer | None = None  # where PyTorch's own kernel puts the product, before the first launch

    def input(self, index: int) -> Pointer:
        return Pointer(index, self.task.inputs[index].dtype)

    def output(self, index: int) -> Pointer:
        return Pointer(len(self.task.inputs) + index, self.task.outputs[index].dtype)

    def operands(self) -> list[Pointer]:
        """The task's inputs, and then its outputs."""
        return [Pointer(index, view.dtype) for index, view in enumerate(self.task.inputs + self.task.outputs)]

    def scratch(self, dtype: str, count: int) -> Pointer:
        """Uninitialized memory, which lives until the last of these launches ends."""
        self.scratch_bytes.append(count * DTYPES[dtype][1])
        return Pointer(len(self.task.inputs) + len(self.task.outputs) + len(self.scratch_bytes) - 1, dtype)

    def add(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Argument,
        warps: int = 4,
        stages: int = 3,
        members_in_row: int = 0,
        most_registers: int | None = None,
        **constants: Any,
    ) -> None:
        if not 0 < grid[0] < 2**31 or not all(0 < size < 2**16 for size in grid[1:]):
            raise ValueError(f"{kernel.__name__} cannot be launched on a grid of {grid}")
        self.launches.append(Launch(kernel, grid, arguments, constants, warps, stages, members_in_row, most_registers))
