"""Trains on handwritten digits, and goes on from its last checkpoint after a restart, with any number of ranks:

SINGA_COMM=int8 torchrun --standalone --nproc-per-node 3 --max-restarts 3 examples/restartable.py checkpoint.pt

Kill a rank while it runs, or stop them all and start it again with another number. All hosts must see the file.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import torch_singa_distributed

HELD_OUT, BATCH = 300, 96  # the ranks share each batch, so that their number does not change the training
SAVE_EVERY = 50


def save(path: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    torch_singa_distributed.average_parameters(model)  # so that rank 0's replica serves for all
    states: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(torch_singa_distributed.state_dict(model), states)
    if dist.get_rank() == 0:
        unfinished = path.with_name(f"{path.name}.tmp")
        with unfinished.open("wb") as file:
            torch.save([step, model.state_dict(), optimizer.state_dict(), states], file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)  # a kill leaves the old checkpoint or the new one, and never half of either


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps that have been taken."""
    if not path.exists():
        return 0
    step, weights, optimizer_state, states = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer_state)
    torch_singa_distributed.load_state_dict(model, states)
    if dist.get_rank() == 0:
        print(f"resuming at step {step}; ranks: {len(states)} before, {dist.get_world_size()} now", flush=True)
    return int(step)


def train(path: Path, steps: int, group: dist.ProcessGroup | None = None) -> float:
    """The accuracy on held-out digits."""
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(classes)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(resume(path, model, optimizer) + 1, steps + 1):
        batch = torch.randint(HELD_OUT, len(labels), (BATCH,), generator=torch.Generator().manual_seed(step))
        mine = batch[dist.get_rank() :: dist.get_world_size()]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
        optimizer.step()
        if step % SAVE_EVERY == 0 or step == steps:
            save(path, step, model, optimizer)
    return (network(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    dist.init_process_group("singa")
    accuracy = train(options.checkpoint, options.steps)
    if dist.get_rank() == 0:
        print(f"accuracy: {accuracy:.1%}")
    dist.destroy_process_group()
