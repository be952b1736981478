"""The factor by which a GradScaler has scaled the backward pass that is running."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_scale: Tensor | None = None


def current(device: torch.device) -> Tensor | None:
    return None if _scale is None else _scale.to(device)


def after_backward(callback: Callable[[], None], rounds: int = 1) -> None:
    """A callback that another has queued is in the next round, and runs after all that were queued before."""
    queued = callback if rounds == 1 else lambda: after_backward(callback, rounds - 1)
    torch.autograd.Variable._execution_engine.queue_callback(queued)


def _set(scale: Tensor | None) -> None:
    global _scale
    _scale = scale


def forget() -> None:
    _set(None)


def _enter(scale: Tensor, _gradient: Tensor) -> None:
    _set(scale)
    # A static graph's first buckets are reduced in a callback too, so this waits for the second round.
    after_backward(forget, rounds=2)


@functools.cache
def install() -> None:
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    @torch._disable_dynamo
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        for loss in tree_leaves(scaled) if scaler.is_enabled() else ():
            if isinstance(loss, Tensor) and loss.requires_grad:
                factor = original(scaler, torch.ones((), dtype=torch.float32, device=loss.device))
                loss.register_hook(functools.partial(_enter, factor))
        return scaled

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign,assignment]
