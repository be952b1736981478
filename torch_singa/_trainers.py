"""Adapts transformers' Trainer and Accelerate, which have closed lists of devices to use and to checkpoint."""

import functools
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torch_singa import _device


def warn_of_move(model: nn.Module, device: torch.device, remedy: str) -> None:
    if device.type != "singa" and is_on_singa(model):
        warnings.warn(f"The Trainer moves this model from singa to {device}. To keep it there, {remedy}.", stacklevel=1)


def is_on_singa(model: nn.Module) -> bool:
    return any(parameter.device.type == "singa" for parameter in model.parameters())


def adapt_training_arguments(module: ModuleType) -> None:
    """Accelerate chooses singa, and puts the model there. These arguments would send the batches somewhere else."""
    set_up = vars(module.TrainingArguments)["_setup_devices"]

    def choose_device(arguments: Any) -> torch.device:
        device = set_up.__get__(arguments, type(arguments))
        state = arguments.distributed_state
        if arguments.use_cpu or state is None or state.device.type != "singa":
            return device
        arguments._n_gpu = min(arguments._n_gpu, 1)  # with more, the model would be wrapped for CUDA's GPUs
        return state.device

    cached = functools.cached_property(choose_device)
    cached.__set_name__(module.TrainingArguments, "_setup_devices")
    module.TrainingArguments._setup_devices = cached
    # Accelerate chooses singa before any other device, so it is singa's bfloat16 that `bf16=True` needs.
    vars(module)["is_torch_bf16_gpu_available"] = _device.is_bf16_supported


def adapt_accelerate_state(module: ModuleType) -> None:
    """Under a launcher it finds no backend for singa in its list, and would let each rank train by itself."""
    prepare_backend, set_device = module.PartialState._prepare_backend, module.PartialState.set_device
    kinds = module.DistributedType

    @functools.wraps(prepare_backend)
    def prepare(state: Any, cpu: bool = False, *arguments: Any, **options: Any) -> tuple[str, Any]:
        backend, kind = prepare_backend(state, cpu, *arguments, **options)
        wants_singa = not cpu and os.environ.get("ACCELERATE_TORCH_DEVICE", "singa").startswith("singa")
        if wants_singa and kind == kinds.NO and int(os.environ.get("LOCAL_RANK", -1)) != -1:
            return "singa" if backend in (None, "nccl") else backend, kinds.MULTI_GPU
        return backend, kind

    @functools.wraps(set_device)
    def choose_device(state: Any) -> None:
        if state.device is None and state.distributed_type == kinds.MULTI_GPU:
            _device.set_device(state.local_process_index % _device.device_count())
            state.device = torch.device("singa", _device.current_device())
        set_device(state)

    module.PartialState._prepare_backend, module.PartialState.set_device = prepare, choose_device


def _rng_file(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"singa_rng_state_{trainer.args.process_index}.pth")


def adapt_trainer(module: ModuleType) -> None:
    save_rng_state = module.Trainer._save_rng_state
    load_rng_state = module.Trainer._load_rng_state
    move_model = module.Trainer._move_model_to_device

    @functools.wraps(save_rng_state)
    def save(trainer: Any, output_dir: str) -> None:
        save_rng_state(trainer, output_dir)
        if trainer.args.device.type == "singa":
            torch.save(_device.get_rng_state(), _rng_file(trainer, output_dir))

    @functools.wraps(load_rng_state)
    def load(trainer: Any, checkpoint: str | None) -> None:
        load_rng_state(trainer, checkpoint)
        if checkpoint is None or trainer.args.device.type != "singa":
            return
        file = _rng_file(trainer, checkpoint)
        if file.exists():
            _device.set_rng_state(torch.load(file, weights_only=True))
        else:
            warnings.warn(f"There is no {file}, so dropout will differ from a run that was not stopped.", stacklevel=1)

    @functools.wraps(move_model)
    def move(trainer: Any, model: nn.Module, device: torch.device) -> None:
        warn_of_move(model, torch.device(device), "set ACCELERATE_TORCH_DEVICE=singa and leave use_cpu off")
        move_model(trainer, model, device)

    module.Trainer._save_rng_state = save
    module.Trainer._load_rng_state = load
    module.Trainer._move_model_to_device = move
