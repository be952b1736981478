"""Lowers a task to launches, with the `lower` function of its op's module."""

import importlib
from collections.abc import Iterable

from torch_singa_triton.ir.task import Target, Task
from torch_singa_triton.launch.launches import Launches

# A module is imported when its op first runs, so that a program pays only for the kernels that it uses.
_MODULES = {
    "map": "elementwise.map",
    "reduce": "reduction.reduce",
    "softmax": "reduction.softmax",
    "matmul": "matmul.matmul",
    "conv": "conv.conv",
    "conv_input_grad": "conv.conv",
    "conv_weight_grad": "conv.conv",
    "attention": "attention.attention",
    "attention_grad": "attention.attention",
    "recurrent": "recurrent.recurrent",
    "recurrent_grad": "recurrent.recurrent",
}


def _lower(task: Task, target: Target) -> Iterable[Launches]:
    module = importlib.import_module(f"torch_singa_triton.{_MODULES[task.op]}")
    lowered: Iterable[Launches] = module.lower(task, target)
    return lowered


def candidates(task: Task, target: Target) -> list[Launches]:
    """Each candidate runs the whole task. The first is the default, and the others are worth timing against it."""
    return list(_lower(task, target))


def stand_ins(task: Task, target: Target) -> Iterable[Launches]:
    """The candidates, and then slower ones that are still better than compiling a kernel for each new size."""
    return _lower(task, target._replace(is_lenient=True))
