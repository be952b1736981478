"""Chooses the engine, and registers the device with it."""

import ctypes
import functools
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from torch_singa import _extension, _settings
from torch_singa._extension import native
from torch_singa._gpu import self_check

if TYPE_CHECKING:
    from torch_singa._gpu.kernels import Tuner

_DRIVER = "libcuda.so.1"
_EMULATOR, _OWN_KERNELS = (Path(__file__).with_name(name) for name in ("libsinga_emulator.so", "cuda_kernels.fatbin"))
_OLDEST_GPU = 80  # the first with bfloat16
# Below this many elements a kernel's time is that of its launch, and compiling one would never pay.
_GENERATE_FROM = 1 << 16

name = "cpu"
why_no_gpu = ""
gpus: list[tuple[str, int, int, int, int]] = []  # name, capability, multiprocessors, shared bytes, bytes


def _why_unusable(driver: str) -> str:
    """Why the GPU engine cannot run, or an empty string if it can. It also fills in `gpus`."""
    if reason := _extension.build_info["no_gpu_engine"]:
        return f"this build has no GPU engine, because {reason}"
    try:
        gpus[:] = native.find_gpus(driver)
    except RuntimeError as error:
        return str(error)
    if old := [gpu for gpu, capability, *_ in gpus if capability < _OLDEST_GPU]:
        return f"{old[0]} is older than Ampere; hide it with CUDA_VISIBLE_DEVICES"
    if driver == _DRIVER and os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET is set"
    return "" if importlib.util.find_spec("triton") else "Triton is not installed"


@functools.cache
def tuner() -> "Tuner":
    """It is made for the first kernel, when the GPU has been chosen."""
    from torch_singa._gpu import interpreted, kernels, library
    from torch_singa_triton.ir.task import Target

    target = Target(*native.chosen_gpu()[1:4])
    build: library.Build = interpreted.build if name == "interpreter" else library.compile_for_gpu
    device = torch.device("cuda", native.current_device()) if _is_shared_with_torch() else None
    return kernels.Tuner(library.Library(build, target), device)


def _lower(requests: list["native.Request"]) -> list["native.Lowered | None"]:
    return tuner().lower(requests)


def _is_shared_with_torch() -> bool:
    return name == "cuda" and torch.cuda.is_available()


def _start_interpreter() -> None:
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise ImportError("SINGA_ENGINE=interpreter needs TRITON_INTERPRET=1, or torch_singa imported before Triton")
    os.environ["TRITON_INTERPRET"] = "1"
    from torch_singa._gpu import interpreted

    interpreted.connect(ctypes.CDLL(str(_EMULATOR)))


def register() -> None:
    global name, why_no_gpu
    wanted, generate_from = _settings.engine(), _settings.generate_from()
    instruction_set = native.instruction_sets().index(_settings.instruction_set())
    driver = str(_EMULATOR) if wanted == "interpreter" else _DRIVER
    why_no_gpu = "SINGA_ENGINE is cpu" if wanted == "cpu" else _why_unusable(driver)
    if why_no_gpu and wanted in ("cuda", "interpreter"):
        raise ImportError(f"SINGA_ENGINE is {wanted}, but {why_no_gpu}")
    if not why_no_gpu and wanted == "auto" and (why_no_gpu := self_check.failure(gpus)):
        warnings.warn(f"singa runs on the CPU: {why_no_gpu}. SINGA_ENGINE=cpu skips the check.", stacklevel=1)
    if why_no_gpu:
        gpus.clear()
        return native.register_device(instruction_set, _settings.local_ranks())

    name = "interpreter" if wanted == "interpreter" else "cuda"
    if name == "interpreter":
        _start_interpreter()
    if generate_from is None:
        generate_from = _GENERATE_FROM if name == "cuda" else 0
    native.open_gpus(_OWN_KERNELS.read_bytes(), _lower, _is_shared_with_torch(), generate_from)
    # A launcher may show each rank all the GPUs, or only its own. The program can still name another one first.
    native.set_device(_settings.local_rank() % len(gpus))
