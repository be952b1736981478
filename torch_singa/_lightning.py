"""Adds `accelerator="singa"` to Lightning's Trainer and to Fabric, under either of their packages' names."""

import functools
import re
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torch_singa import _device, _engine, _launcher, _trainers


class Accelerator:
    """It is mixed into each package's own base class."""

    def setup_device(self, device: torch.device) -> None:
        _device.set_device(device)

    def teardown(self) -> None:
        _device.synchronize()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return dict(_device.memory_stats())

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """The indices, from a count, from -1 for all, or from a list, which may be text such as "0,1"."""
        text = ",".join(map(str, [*devices, ""])) if isinstance(devices, list | tuple) else str(devices).strip()
        if text == "-1":
            indices = list(range(_device.device_count()))
        elif re.fullmatch(r"[1-9]\d{0,2}", text):
            indices = list(range(int(text)))
        elif re.fullmatch(r"(\d+ *, *)+\d*", text):
            indices = [int(word) for word in re.findall(r"\d+", text)]
        else:
            raise ValueError(f"devices is {devices!r}; it must be a count, -1 for all, or a list of indices.")
        if _engine.gpus and max(indices) >= len(_engine.gpus):
            raise ValueError(f"devices is {devices!r}, and the last device is singa:{len(_engine.gpus) - 1}.")
        return indices

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        """With the CPU engine, any number of processes share the one device."""
        return [torch.device("singa", index if _engine.gpus else _device.current_device()) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return _device.device_count()

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "singa"


def precision_on_singa(plugin: Any, mixed_precision: Any) -> Any:
    """Lightning takes any device that it does not know for CUDA, and would then cast nothing."""
    if type(plugin) is not mixed_precision or plugin.device == "singa" or _launcher.is_under_run():
        return plugin
    return mixed_precision(plugin.precision, "singa")


def adapt_connector(module: ModuleType) -> None:
    """The registry takes the name. The connector would still give the strategy the CPU, and autocast for CUDA."""
    is_fabric = hasattr(module, "ACCELERATOR_REGISTRY")
    registry = module.ACCELERATOR_REGISTRY if is_fabric else module.AcceleratorRegistry
    connector = module._Connector if is_fabric else module._AcceleratorConnector
    choose_strategy, choose_precision = connector._choose_strategy, connector._check_and_init_precision

    @functools.wraps(choose_strategy)
    def strategy(self: Any) -> Any:
        chosen = choose_strategy(self)
        if isinstance(self.accelerator, Accelerator) and type(chosen) is module.SingleDeviceStrategy:
            return module.SingleDeviceStrategy(self._parallel_devices[0])
        return chosen

    @functools.wraps(choose_precision)
    def precision(self: Any) -> Any:
        if not isinstance(self.accelerator, Accelerator):
            return choose_precision(self)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*GradScaler is enabled, but CUDA is not available")
            return precision_on_singa(choose_precision(self), module.MixedPrecision)

    connector._choose_strategy, connector._check_and_init_precision = strategy, precision
    # It is kept in the module, where pickle finds it for the strategies that spawn.
    accelerator = type("SingaAccelerator", (Accelerator, module.Accelerator), {"__module__": module.__name__})
    vars(module)[accelerator.__name__] = accelerator
    for name in ("singa", "cuda") if _launcher.is_under_run() else ("singa",):
        registry.register(name, accelerator, description=accelerator.__name__, override=True)


def adapt_ddp(module: ModuleType) -> None:
    """Given device ids, the strategy makes a CUDA stream. DDP gets them afterwards, so that it still moves inputs."""
    is_fabric = "fabric" in module.__name__
    ids_name = "_determine_ddp_device_ids" if is_fabric else "determine_ddp_device_ids"
    wrap_name = "setup_module" if is_fabric else "_setup_model"
    device_ids, wrap = getattr(module.DDPStrategy, ids_name), getattr(module.DDPStrategy, wrap_name)

    @functools.wraps(wrap)
    def wrapped(strategy: Any, *arguments: Any, **options: Any) -> nn.Module:
        model = wrap(strategy, *arguments, **options)
        if strategy.root_device.type == "singa":
            model.device_ids = [strategy.root_device.index or 0]
        return model

    setattr(module.DDPStrategy, ids_name, lambda self: None if self.root_device.type == "singa" else device_ids(self))
    setattr(module.DDPStrategy, wrap_name, wrapped)


def adapt_strategy(module: ModuleType) -> None:
    """Lightning has chosen its device before it sees the model."""
    connect = module.Strategy.connect

    @functools.wraps(connect)
    def checked_connect(strategy: Any, model: nn.Module) -> None:
        if _trainers.is_on_singa(model):  # first, because some strategies have no device yet
            _trainers.warn_of_move(model, strategy.root_device, 'pass accelerator="singa"')
        connect(strategy, model)

    module.Strategy.connect = checked_connect


def adapt_seed(module: ModuleType) -> None:
    """Its `isolate_rng` keeps the sanity check and the search for a learning rate from changing the run."""
    collect_states = module._collect_rng_states
    set_states = module._set_rng_states

    def collect(*arguments: Any, **options: Any) -> dict[str, Any]:
        return collect_states(*arguments, **options) | {"torch.singa": _device.get_rng_state()}

    def restore(states: dict[str, Any]) -> None:
        set_states(states)
        _device.set_rng_state(states["torch.singa"])

    vars(module).update(_collect_rng_states=collect, _set_rng_states=restore)
