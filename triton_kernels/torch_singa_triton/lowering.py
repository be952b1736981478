"""The way from a task to its launches."""

import importlib

from torch_singa_triton.launches import Launches
from torch_singa_triton.task import Target, Task

_MODULES = {
    "map": "fused",
    "reduce": "fused",
    "softmax": "softmax",
    "matmul": "matmul",
    "conv": "convolution",
    "conv_input_grad": "convolution",
    "conv_weight_grad": "convolution",
    "attention": "attention",
    "attention_grad": "attention",
    "recurrent": "recurrent",
    "recurrent_grad": "recurrent",
}


def candidates(task: Task, target: Target) -> list[Launches]:
    """Ways to run the task. The first is the default, and the others are worth timing against it."""
    module = importlib.import_module(f"torch_singa_triton.{_MODULES[task.op]}")
    return list(module.lower(task, target))
