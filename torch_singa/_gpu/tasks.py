"""Reads a task from the words that csrc/cuda/triton.cpp writes."""

import itertools
from collections.abc import Iterable

from torch_singa._extension import native
from torch_singa_triton.task import DTYPES, Instruction, Task, View

# In the order of their enums in csrc/graph/.
_DTYPES = list(DTYPES)
_KINDS = ["load", "gather", "scalar", "cast", "apply", "store"]
_FOLDS = ["", "sum", "max", "min", "squares"]


def read(given: Iterable[int]) -> tuple[Task, frozenset[int]]:
    """The task, and the operands whose addresses are not aligned."""
    words = iter(given)

    def numbers() -> tuple[int, ...]:
        return tuple(itertools.islice(words, next(words)))

    def view() -> View:
        dtype, indirect = _DTYPES[next(words)], bool(next(words))
        return View(dtype, numbers(), numbers(), indirect)

    def instruction() -> Instruction:
        kind, dtype, index, function = _KINDS[next(words)], _DTYPES[next(words)], next(words), next(words)
        text = native.formula_text(function) if kind == "apply" else _FOLDS[function] if kind == "store" else ""
        return Instruction(kind, dtype, index, numbers(), text)

    op, epilogue_inputs, keeps_result, tf32 = itertools.islice(words, 4)
    attributes, overwriters = numbers(), numbers()
    inputs, outputs = (tuple(view() for _ in range(next(words))) for _ in range(2))
    program = tuple(instruction() for _ in range(next(words)))
    rest = attributes, epilogue_inputs, overwriters, bool(keeps_result), bool(tf32)
    return Task(native.op_name(op), inputs, outputs, program, *rest), frozenset(words)
