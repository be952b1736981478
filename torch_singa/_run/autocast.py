"""`autocast("cuda")` is singa's, and the script's `autocast("cpu")` covers singa's tensors as well as the CPU's."""

import functools
import sys
from typing import Any, Self

import torch

from torch_singa._call_site import is_framework


class _OnBothDevices(torch.autocast):
    """An object is given this class once it has been set up for the CPU."""

    def __enter__(self) -> Self:
        # A region that turns the CPU's autocast off when it is off already leaves that of "cuda" alone.
        applies = self._enabled or torch.is_autocast_enabled("cpu")
        self._on_singa = torch.autocast("singa", self.fast_dtype, self._enabled) if applies else None
        super().__enter__()
        if self._on_singa:
            self._on_singa.__enter__()
        return self

    def __exit__(self, *exception: Any) -> Any:
        if self._on_singa:
            self._on_singa.__exit__(*exception)
        return super().__exit__(*exception)


def install() -> None:
    set_up = torch.autocast.__init__

    @functools.wraps(set_up)
    def init(context: torch.autocast, device_type: str, *arguments: Any, **options: Any) -> None:
        set_up(context, "singa" if device_type == "cuda" else device_type, *arguments, **options)
        if device_type != "cpu":
            return
        # PyTorch's own regions, such as those of activation checkpointing, restore each device's state by itself.
        is_scripts = type(context) is torch.autocast and not is_framework(sys._getframe(1))
        if is_scripts or type(context) is torch.cpu.amp.autocast:
            context.__class__ = _OnBothDevices

    torch.autocast.__init__ = init  # type: ignore[method-assign,assignment]
