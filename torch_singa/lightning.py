"""Lightning has a closed list of devices. `Trainer(strategy=SingaStrategy())` trains on singa."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from torch_singa import _device

__all__ = ["SingaStrategy"]

_DEVICE = torch.device("singa", 0)


class _Accelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        _device.set_device(device)

    def teardown(self) -> None:
        _device.synchronize()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return dict(_device.memory_stats())

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices not in (1, "1", [0], -1):
            raise ValueError(f"There is one singa device, and devices={devices!r} asks for others.")
        return 1

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [_DEVICE]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "singa"


class SingaStrategy(SingleDeviceStrategy):
    def __init__(self) -> None:
        super().__init__(_DEVICE, _Accelerator())

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # Lightning takes any device that it does not know for CUDA, and would then cast nothing.
        if type(plugin) is MixedPrecision and plugin.device != "singa":
            scaler = torch.amp.GradScaler("singa") if plugin.precision == "16-mixed" else None
            plugin = MixedPrecision(plugin.precision, "singa", scaler)  # type: ignore[arg-type]
        self._precision_plugin = plugin
