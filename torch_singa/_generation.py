"""Lets transformers' `generate` record the next token while this one is computed, as it does on CUDA and MPS.

With a static cache, it can ask one step late whether to stop, and then undo that step. Its own check copies the answer
asynchronously and waits for an event. Our copies never wait for an event, so `_Later` stands in for both.
"""

import collections
from types import ModuleType
from typing import Any

import torch

from torch_singa import _engine, _settings
from torch_singa._extension import native


class _Later:
    """A tensor that is read when it is needed, without waiting for the work that has been recorded after it."""

    def copy_(self, tensor: torch.Tensor, non_blocking: bool) -> None:
        self._tensor = tensor.clone()

    def clone(self) -> torch.Tensor:
        return native.read_from_window(self._tensor)

    def __bool__(self) -> bool:
        return bool(self.clone())

    def record(self) -> None:
        native.end_window()

    def synchronize(self) -> None:
        pass


def _gains(cache: Any) -> bool:
    """A cache that grows has overlap already, and would be copied when it is cut back."""
    overlaps = "overlap" not in _settings.current().disable and torch.get_num_threads() > 1 and not _engine.gpus
    return overlaps and bool(getattr(cache, "is_compileable", False)) and type(cache).__name__ != "DynamicCache"


def adapt_generation(module: ModuleType) -> None:
    deferred: Any = getattr(module, "DeferredStopCheck", None)
    if deferred is None:  # an older release
        return
    is_supported, initialize = deferred.is_supported, deferred.__init__

    def is_supported_here(device: torch.device, cache: Any, *rest: Any, **options: Any) -> Any:
        gains = device.type == "singa" and _gains(cache)
        return is_supported(torch.device("mps") if gains else device, cache, *rest, **options)

    def initialize_here(self: Any, input_ids: torch.Tensor, *rest: Any, **options: Any) -> None:
        initialize(self, input_ids, *rest, **options)
        if input_ids.device.type == "singa":
            self.slots = collections.deque(tuple(_Later() for _ in slot) for slot in self.slots)

    deferred.is_supported, deferred.__init__ = staticmethod(is_supported_here), initialize_here
