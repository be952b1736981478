"""`Trainer(strategy=SingaStrategy())` trains on one singa device, as `Trainer(accelerator="singa")` does."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from torch_singa import _lightning

__all__ = ["SingaStrategy"]


class _OneDevice(_lightning.Accelerator, Accelerator):
    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        if devices not in (1, "1", [0], -1):
            raise ValueError(f"SingaStrategy has one device, and devices={devices!r} asks for others.")
        return [0]

    @staticmethod
    def auto_device_count() -> int:
        return 1


class SingaStrategy(SingleDeviceStrategy):
    def __init__(self) -> None:
        super().__init__(torch.device("singa", 0), _OneDevice())

    @property
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = _lightning.precision_on_singa(plugin, MixedPrecision)
