"""The methods of tensors and storages that have CUDA in their names, and the old types such as `cuda.FloatTensor`."""

import sys
from typing import Any

import torch
from torch import Tensor

from torch_singa._call_site import is_framework, is_library

_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_BASE: Any = torch._C.TensorBase


def _named(device: torch.device | str | int | None) -> torch.device:
    named = torch.device("singa", device) if isinstance(device, int) else torch.device(device or "singa")
    if named.type not in ("singa", "cuda"):
        raise RuntimeError(f"Invalid device, must be cuda device, and is {named}")
    return named


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return tensor.to(_named(device), non_blocking=non_blocking, **options)


def _storage_cuda(storage: torch.UntypedStorage, device: Any = None, non_blocking: bool = False) -> Any:
    return storage.to(device=_named(device), non_blocking=non_blocking)


def _is_cuda(tensor: Tensor) -> bool:
    """A library that is told so would hand the tensor to a CUDA kernel, so only the program's own code is."""
    if _BASE.is_cuda.__get__(tensor):
        return True
    caller = sys._getframe(1)
    return not is_library(caller) and not is_framework(caller) and tensor.device.type == "singa"


def _type(tensor: Tensor, dtype: Any = None, *arguments: Any, **options: Any) -> Any:
    if isinstance(dtype, str):
        dtype = dtype.replace("torch.cuda.", "torch.singa.")
    return _BASE.type(tensor, dtype, *arguments, **options)


class _TensorType(type):
    """`Tensor.type` goes by the name of such a class."""

    dtype: torch.dtype
    on_host: Any

    def __call__(cls, *arguments: Any, device: Any = None) -> Tensor:
        if len(arguments) == 1 and isinstance(arguments[0], Tensor):
            return arguments[0].to(_named(device), cls.dtype)
        return cls.on_host(*arguments).to(_named(device))

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.device.type == "singa" and value.dtype == cls.dtype


def install() -> None:
    for name, method in {"cuda": _cuda, "is_cuda": property(_is_cuda), "type": _type}.items():
        setattr(Tensor, name, method)
    torch.UntypedStorage.cuda = _storage_cuda  # type: ignore[method-assign,assignment]
    for name in (f"{kind}Tensor" for kind in _TYPES):
        on_host = getattr(torch, name)
        vars(torch.cuda)[name] = _TensorType(f"torch.singa.{name}", (), {"dtype": on_host.dtype, "on_host": on_host})
