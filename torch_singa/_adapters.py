"""Adds "singa" to other libraries' closed lists of devices, whether they are imported before this package or after."""

import abc
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import torch

from torch_singa import _generation, _lightning, _timing, _trainers
from torch_singa._higher_order import adapt_flex_attention


def _adapt_safetensors(module: ModuleType) -> None:
    """A bare index means the process's accelerator. The class cannot be changed or derived from, so it is replaced."""
    original = module.safe_open

    def open_file(_: type, filename: Any, framework: Any, device: Any = "cpu", *rest: Any, **options: Any) -> Any:
        # Under `run`, PyTorch reads "cuda" as singa.
        if str(device).partition(":")[0] in ("singa", "cuda") and torch.device(device).type == "singa":
            device = torch.device(device).index or 0
        return original(filename, framework, device, *rest, **options)

    stand_in = abc.ABCMeta("safe_open", (), {"__new__": open_file, "__doc__": original.__doc__})
    stand_in.register(original)  # for isinstance
    for holder in filter(None, [module, sys.modules.get("safetensors.torch")]):
        vars(holder)["safe_open"] = stand_in


def _adapt_hub_kernels(module: ModuleType) -> None:
    """transformers asks it for kernels at each `train()`. Past its check, it keeps the layers that it has none for."""
    names = getattr(getattr(module, "kernelize", None), "__globals__", {})  # the module may be a user's own
    if check := names.get("_validate_device_type"):
        names["_validate_device_type"] = lambda device_type: None if device_type == "singa" else check(device_type)


def _adapt_torchao(module: ModuleType) -> None:
    """Its product prints the activations to learn whether they are fake, which would flush in every layer."""
    multiply = module.safe_int_mm

    @functools.wraps(multiply)
    def safe_int_mm(input: torch.Tensor, mat2: torch.Tensor) -> torch.Tensor:
        return torch._int_mm(input, mat2) if input.device.type == "singa" else multiply(input, mat2)

    vars(module)["safe_int_mm"] = safe_int_mm


_ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "safetensors": _adapt_safetensors,
    "kernels": _adapt_hub_kernels,
    "torchao.kernel.intmm": _adapt_torchao,
    "torch.nn.attention.flex_attention": adapt_flex_attention,
    "torch.utils.benchmark.utils.timer": _timing.adapt_timer,
    "transformers.generation.utils": _generation.adapt_generation,
    "transformers.training_args": _trainers.adapt_training_arguments,
    "transformers.trainer": _trainers.adapt_trainer,
    "accelerate.state": _trainers.adapt_accelerate_state,
}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _ADAPTERS[f"{_package}.trainer.connectors.accelerator_connector"] = _lightning.adapt_connector
    _ADAPTERS[f"{_package}.strategies.ddp"] = _lightning.adapt_ddp
    _ADAPTERS[f"{_package}.strategies.strategy"] = _lightning.adapt_strategy
    _ADAPTERS[f"{_package}.utilities.seed"] = _lightning.adapt_seed
for _package in ("lightning.fabric", "lightning_fabric"):
    _ADAPTERS[f"{_package}.connector"] = _lightning.adapt_connector
    _ADAPTERS[f"{_package}.strategies.ddp"] = _lightning.adapt_ddp


def _adapt(name: str, module: ModuleType) -> None:
    """The adapters use private names. A release that has dropped one must still import."""
    try:
        _ADAPTERS[name](module)
    except (AttributeError, KeyError) as error:
        warnings.warn(f"torch_singa cannot add its device to this release of {name}: {error!r}", stacklevel=1)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(self.name, module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    for name in _ADAPTERS:
        if module := sys.modules.get(name):
            _adapt(name, module)
    sys.meta_path.insert(0, _Finder())
