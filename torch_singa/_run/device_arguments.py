"""The functions that compare a device's or a backend's name as text, and so miss that "cuda" is now singa."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

# Just before PyTorch's own deserializer for CUDA, whose number is 20.
_DESERIALIZER_PRIORITY = 19


def _device_name(name: Any) -> Any:
    return re.sub(r"^cuda(?=:|$)", "singa", name) if isinstance(name, str) else name


def _backend_name(name: Any) -> Any:
    """The singa group serves the CPU's tensors too, so it replaces a list such as "cpu:gloo,cuda:nccl" whole."""
    return "singa" if isinstance(name, str) and re.search(r"nccl|cuda:", name, re.IGNORECASE) else name


def _map_location(given: Any) -> Any:
    """A checkpoint that this process has saved is tagged "singa:N", and the script's table expects "cuda:N"."""
    return {_device_name(tag): place for tag, place in given.items()} | given if isinstance(given, dict) else given


def _convert(owners: list[Any], name: str, parameter: str, convert: Callable[[Any], Any]) -> None:
    """Makes the function pass one of its arguments, or its default, through `convert`."""
    function = getattr(owners[0], name)
    parameters = inspect.signature(function).parameters
    position, default = list(parameters).index(parameter), parameters[parameter].default

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if position < len(arguments):
            arguments = (*arguments[:position], convert(arguments[position]), *arguments[position + 1 :])
        elif parameter in options or default is not inspect.Parameter.empty:
            options[parameter] = convert(options.get(parameter, default))
        return function(*arguments, **options)

    for owner in owners:
        setattr(owner, name, call)


def _restore_storage(storage: Any, location: str) -> Any:
    if _device_name(location) == location:
        return None
    return torch.serialization.default_restore_location(storage, str(torch.device(location)))


def install() -> None:
    _convert([torch.amp.autocast_mode], "_cast", "device_type", _device_name)  # for custom_fwd
    _convert([torch.amp.GradScaler], "__init__", "device", _device_name)
    _convert([torch.random], "fork_rng", "device_type", _device_name)
    _convert([torch.serialization], "_get_restore_location", "map_location", _map_location)
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda storage: None, _restore_storage)
    if torch.distributed.is_available():
        from torch.distributed import device_mesh, distributed_c10d

        for name in ("init_process_group", "new_group"):
            _convert([distributed_c10d, torch.distributed], name, "backend", _backend_name)
        _convert([device_mesh, torch.distributed], "init_device_mesh", "device_type", _device_name)
        _convert([device_mesh.DeviceMesh], "__init__", "device_type", _device_name)
