"""What Gloo's backend lacks: a wait with no timeout, and a way to close its connections."""

import contextlib
from datetime import timedelta
from typing import Any

import torch

Backend = Any  # torch's stubs leave out the methods of Gloo and NCCL

FOR_EVER = timedelta(days=3650)
_UNUSED_TAG = 2**31 - 1


def disconnect(gloo: Backend) -> None:
    """Gloo has no abort, but closes all of a backend's connections when a receive times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
