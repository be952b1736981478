"""Finds the end of each backward pass in which DDP would average gradients, for what bypasses its reducer."""

import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from torch_singa_distributed import _loss_scale
from torch_singa_distributed._method import REDUCER_ARGUMENTS, unfrozen

# Callbacks run in the order in which they are queued. A static graph's first buckets are reduced in the first round,
# and the device flushes two rounds later.
CALLBACK_ROUNDS = 4


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


class Table(Protocol):
    backward_passes: "Steps"

    def push(self) -> None: ...
    def drop_gradients(self) -> None: ...
    def traffic(self) -> dict[str, int]: ...


TABLES: weakref.WeakKeyDictionary[nn.Module, Table] = weakref.WeakKeyDictionary()  # of the sharded modules


class Steps:
    """Of one DDP model with its sharded tables, or of a table that is in no DDP model."""

    def __init__(self, tables: list[Table], end_step: Callable[[], None] = lambda: None) -> None:
        self._references, self._end_step = list(map(weakref.ref, tables)), end_step
        self._accumulates = False  # the last forward pass was under no_sync
        self._expects_backward = False
        self._is_queued = self._has_gradients = False
        self._uses_singa = False

    def tables(self) -> list[Table]:
        return [table for reference in self._references if (table := reference()) is not None]

    def follow(self, model: DistributedDataParallel) -> None:
        parameters = REDUCER_ARGUMENTS[model].parameters
        self._uses_singa = model.device_type == "singa"
        with unfrozen(parameters):
            for parameter in parameters:
                weakref.finalize(model, parameter.register_post_accumulate_grad_hook(self._note_parameter).remove)

    def before_forward(self) -> None:
        for table in self.tables():
            table.backward_passes = self
        if self._is_queued and not in_backward():  # the last backward pass raised
            self._is_queued = self._has_gradients = False
            for table in self.tables():
                table.drop_gradients()

    def after_forward(self, output: object, syncs: bool) -> None:
        self._accumulates, self._expects_backward = not syncs, syncs
        # A parameter's hook may run in the inner backward pass of a reentrant checkpoint, which ends too early.
        for tensor in _find_tensors(output) if syncs else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._queue)

    def _note_parameter(self, _parameter: object) -> None:
        if self._expects_backward:
            self.note_gradient()

    def note_gradient(self) -> None:
        """`torch.autograd.grad` accumulates no gradient, and so ends no step."""
        self._has_gradients = True
        self._queue()

    def _queue(self, _gradients: object = None) -> None:
        if not self._is_queued:
            self._is_queued = True
            _loss_scale.after_backward(self._finish, CALLBACK_ROUNDS + 1)

    def _finish(self) -> None:
        ends_step = self._has_gradients and not self._accumulates
        if ends_step and self._uses_singa:
            torch.get_device_module("singa").synchronize()  # a bad label must raise before the step counts
        for table in self.tables() if ends_step else ():
            table.push()
        self._is_queued = self._has_gradients = False
        if ends_step and self._expects_backward:
            self._expects_backward = False
            self._end_step()
