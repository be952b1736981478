"""What the device does around each `optimizer.step()`."""

import weakref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_singa._extension import native

_failures_seen: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


def _has_failed(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.device.type != "singa" or value.layout != torch.strided:
        return False
    return native.has_failed(value.data_ptr())


def _forget_failed_state(optimizer: Optimizer, *_: object) -> None:
    """State that a failed step made has no value, and would make every later step fail too."""
    if torch.compiler.is_compiling() or (failures := native.failure_count()) == _failures_seen.get(optimizer, 0):
        return
    _failures_seen[optimizer] = failures
    for parameter, state in list(optimizer.state.items()):
        if isinstance(state, dict) and any(map(_has_failed, state.values())):
            del optimizer.state[parameter]


def _end_of_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        native.end_of_step()


def install_hooks() -> None:
    register_optimizer_step_pre_hook(_forget_failed_state)
    register_optimizer_step_post_hook(_end_of_step)
