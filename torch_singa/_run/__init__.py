"""What `python -m torch_singa run` changes in each of the script's processes, so that singa stands in for CUDA."""

import torch

from torch_singa import _launcher
from torch_singa._extension import native
from torch_singa._run import autocast, cuda_module, device_arguments, summary, tensor_methods


def install() -> None:
    native.stand_in_for_cuda()
    for part in (cuda_module, tensor_methods, device_arguments, autocast, summary):
        part.install()
    if _launcher.sets_default_device():
        torch.set_default_device("singa")
