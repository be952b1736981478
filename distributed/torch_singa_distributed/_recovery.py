"""Takes a DDP model back to before a backward pass that failed on the singa device.

Eager PyTorch raises at a bad label before backward begins, so the rank can put another batch in that one's place.
On singa the error comes at a flush in backward, when DDP and the mode have already counted the step. No collective has
started, so the other ranks are still waiting for its first bucket.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.utils._python_dispatch import TorchDispatchMode

from torch_singa_distributed import _loss_scale
from torch_singa_distributed._method import REDUCER_ARGUMENTS, Method, unfrozen
from torch_singa_distributed._steps import CALLBACK_ROUNDS, in_backward


class _ClearFailedBuckets(TorchDispatchMode):
    """A new bucket that got a failed gradient raises until it is overwritten whole, and DDP only writes parts of it.

    DDP shows Python its buckets only as the arguments of `zeros_like`.
    """

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Tensor:
        bucket = arguments[0]
        if bucket is None:  # a sparse gradient's, before its first step
            return torch.empty(0)
        if not bucket.is_sparse and torch.get_device_module("singa")._has_failed(bucket):
            bucket.zero_()
        return bucket


def _is_mid_backward(model: DistributedDataParallel) -> bool:
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


class Recovery:
    """Follows one model's backward passes. Like its `Method`, it must not hold the model."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._device = torch.get_device_module("singa")
        self._traffic = method.traffic()
        self._is_first_static_step = False
        self._progress: tuple[int, int] | None = None  # the device's, when the unfinished backward pass began
        self._thread = 0
        self._has_finished = False
        self._keeps_buckets = False
        self._is_out_of_step = False

    def before_forward(self, model: DistributedDataParallel) -> None:
        if self._is_out_of_step:
            raise RuntimeError(
                "A backward pass of this DDP model failed after it had begun to send gradients, so this rank is out of"
                " step with the others. Resume all ranks from a checkpoint."
            )
        if self._keeps_buckets and self._has_finished:
            model.reducer._check_reducer_finalized()
            model.reducer._reset_state()
        self._has_finished = False
        self._traffic = self._method.traffic()
        self._is_first_static_step = model.static_graph and not model._static_graph_delay_allreduce_enqueued

    def after_forward(self, output: object) -> None:
        for tensor in _find_tensors(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._begin)

    def _begin(self, _gradients: object) -> None:
        if self._progress is None:
            self._progress = self._device._progress()
            self._thread = threading.get_ident()
            _loss_scale.after_backward(self._finish, CALLBACK_ROUNDS)

    def _finish(self) -> None:
        self._progress = None
        self._has_finished = True

    def undo_failed_backward(self, model: DistributedDataParallel) -> None:
        if self._progress is None or self._thread != threading.get_ident():
            return
        failures_before, started_before = self._progress
        failures, started = self._device._progress()
        self._progress = None
        if failures == failures_before:
            return  # the exception was not the device's, and is DDP's to judge
        if started > started_before and self._method.link.size > 1:
            self._is_out_of_step = True
            return
        self._method.undo_step(self._traffic)
        _loss_scale.forget()
        model.require_forward_param_sync = False  # the buffers have been broadcast for this step
        if self._is_first_static_step:
            self._replace_reducer(model)
            return
        with _ClearFailedBuckets():
            model.reducer._get_zeros_like_grad_buckets()
        # DDP rebuilds its buckets once, with a broadcast, in the forward pass after it has seen the gradients' order.
        # A reset forgets that order, but also that they were rebuilt, and must then be repeated after each step.
        if not model._has_rebuilt_buckets or _is_mid_backward(model):
            model.reducer._reset_state()
            self._keeps_buckets = model._has_rebuilt_buckets

    def _replace_reducer(self, model: DistributedDataParallel) -> None:
        """A reducer learns a static graph in its first backward pass, and cannot be made to do so again."""
        model.reducer._remove_autograd_hooks()
        arguments = REDUCER_ARGUMENTS[model]
        with torch.inference_mode(False), unfrozen(arguments.parameters):  # an evaluation may come first
            model._ddp_init_helper(*arguments, True)
        model.static_graph = False
        model._set_static_graph()
        hooks, model._comm_hooks = model._comm_hooks, []
        for hook, state in hooks:
            model.register_comm_hook(state, hook)
        self._method.is_hooked = None


RECOVERIES: weakref.WeakKeyDictionary[DistributedDataParallel, Recovery] = weakref.WeakKeyDictionary()


def undo_failed_backwards() -> None:
    """For all models at once, because the next backward pass of any would hide what the failed one had sent."""
    if not in_backward():  # activation checkpointing runs forward inside backward
        for model, recovery in list(RECOVERIES.items()):
            recovery.undo_failed_backward(model)
