"""Hands tensors to other libraries with no copy: to NumPy, through DLPack, and through the CUDA array interface.

The work is done by PyTorch's own methods, on a CPU or CUDA tensor that lies on the same memory.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from torch_singa import _engine
from torch_singa._extension import native

_ON_HOST = (dlpack.DLDeviceType.kDLCPU, 0)


def _is_ours(tensor: Tensor) -> bool:
    """Wrappers, such as those of `torch.func` and of tracing, have no memory of their own."""
    return (
        not tensor.is_cpu
        and tensor.device.type == "singa"
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
    )


def _shared(tensor: Tensor) -> Tensor:
    return native.share_memory(tensor).requires_grad_(tensor.requires_grad)


def _share_with_numpy() -> None:
    to_numpy = Tensor.numpy

    @functools.wraps(to_numpy)
    def numpy(tensor: Tensor, *, force: bool = False) -> Any:
        return to_numpy(tensor if force or not _is_ours(tensor) else _shared(tensor), force=force)

    Tensor.numpy = numpy  # type: ignore[method-assign,assignment]


def _share_through_dlpack() -> None:
    export, device_of, to_capsule = Tensor.__dlpack__, Tensor.__dlpack_device__, dlpack.to_dlpack

    @functools.wraps(export)
    def dlpack_of(tensor: Tensor, **options: Any) -> Any:
        if not _is_ours(tensor):
            return export(tensor, **options)
        if not _engine.gpus:
            return export(_shared(tensor), **options)
        if options.get("dl_device") == _ON_HOST and options.get("copy") is not False:
            options["stream"] = None
            return export(tensor.cpu(), **options)
        # PyTorch's method needs its own CUDA runtime, to order streams. Ours has finished, so any stream may go on.
        if tensor.requires_grad or tensor.is_conj():
            raise BufferError("Can't export a tensor that requires a gradient or is conjugated; use tensor.detach()")
        if options.get("dl_device") not in (None, device(tensor)):
            raise BufferError(f"Can't export a tensor on {tensor.device} to the device {options['dl_device']}")
        shared = _shared(tensor.clone() if options.get("copy") else tensor)
        is_versioned = (options.get("max_version") or (0, 0))[0] >= 1
        return torch._C._to_dlpack_versioned(shared) if is_versioned else to_capsule(shared)

    @functools.wraps(device_of)
    def device(tensor: Tensor) -> Any:
        if not _is_ours(tensor):
            return device_of(tensor)
        return (dlpack.DLDeviceType.kDLCUDA, tensor.device.index) if _engine.gpus else _ON_HOST

    @functools.wraps(to_capsule)
    def to_dlpack(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        is_ours = isinstance(tensor, Tensor) and _is_ours(tensor)
        return to_capsule(native.share_memory(tensor) if is_ours else tensor, *arguments, **options)

    Tensor.__dlpack__, Tensor.__dlpack_device__ = dlpack_of, device  # type: ignore[method-assign,assignment]
    vars(torch)["to_dlpack"] = vars(dlpack)["to_dlpack"] = to_dlpack


def _share_through_cuda_array_interface() -> None:
    describe = vars(Tensor)["__cuda_array_interface__"].fget

    @functools.wraps(describe)
    def interface(tensor: Tensor) -> Any:
        if not _is_ours(tensor):
            return describe(tensor)
        description = describe(shared := _shared(tensor))
        # The protocol does not say when the consumer has finished, so the memory is shared while the storage lives.
        vars(tensor.untyped_storage())["_singa_shared"] = shared
        return description

    Tensor.__cuda_array_interface__ = property(interface)  # type: ignore[method-assign,assignment]


def install() -> None:
    _share_through_dlpack()
    if _engine.gpus:
        _share_through_cuda_array_interface()
    else:
        _share_with_numpy()
