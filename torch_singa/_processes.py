"""What the device does about other processes: forks, its own end, shared memory, and tensors that are sent."""

import atexit

# This module takes a lock at a fork, which a flush may need. Later hooks run first, so ours must be added after it.
import concurrent.futures.thread  # noqa: F401
import functools
import os
from multiprocessing import reduction
from typing import Any

import torch
from torch.multiprocessing import reductions

from torch_singa._extension import native


def _refuse_shared_memory() -> None:
    """PyTorch takes every accelerator's memory for shared already, as CUDA's is."""
    storage_type = torch.UntypedStorage
    original_share, original_is_shared = storage_type.share_memory_, storage_type.is_shared

    @functools.wraps(original_share)
    def share_memory_(storage: torch.UntypedStorage, *arguments: Any, **options: Any) -> Any:
        if storage.device.type == "singa":
            raise RuntimeError(
                "share_memory_: singa tensors cannot be shared between processes. Share a copy on the CPU, or use"
                " torch.distributed."
            )
        return original_share(storage, *arguments, **options)

    @functools.wraps(original_is_shared)
    def is_shared(storage: torch.UntypedStorage) -> bool:
        return storage.device.type != "singa" and original_is_shared(storage)

    storage_type.share_memory_ = share_memory_  # type: ignore[method-assign]
    storage_type.is_shared = is_shared  # type: ignore[method-assign,assignment]


def _rebuild_storage(host: torch.UntypedStorage) -> Any:
    return host.to(device=torch.device("singa"))


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """Another process gets a copy, by way of the CPU's shared memory. Unpickling it there imports this package."""
    if storage.device.type != "singa":
        return reductions.reduce_storage(storage)
    return _rebuild_storage, (storage.cpu(),)


def install_hooks() -> None:
    os.register_at_fork(before=native.before_fork, after_in_parent=native.after_fork, after_in_child=native.after_fork)
    atexit.register(native.stop_background)
    _refuse_shared_memory()
    reduction.register(torch.UntypedStorage, _reduce_storage)
