"""A model whose training every device rounds alike, and a DDP loop for it with each of DDP's features."""

import contextlib
import io
import math
from dataclasses import dataclass

import torch
from support import to_host
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_singa_distributed as singa

SHAPES = [(300, 250), (7,), (2, 3, 4, 5), (1,), (40, 33)]
FREEZABLE = (0, 4)
STEPS = 7


class Pull(nn.Module):
    """Its gradient is `parameter - target`. With rates that are powers of two, every device rounds alike."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, targets):
        return sum((w - t).square().sum() for w, t in zip(self.weights, targets, strict=True) if t is not None) / 2


@dataclass
class Run:
    accumulate: bool = False
    unused: bool = False
    frozen: tuple[int, ...] = ()  # the steps in which the FREEZABLE weights are frozen
    as_view: bool = False
    static: bool = False
    scaled: bool = False
    compiled: str | None = None
    resume_at: int | None = None

    def batches(self, rank, step):
        generator = torch.Generator().manual_seed(100 * rank + step)
        batches = [[torch.randn(s, generator=generator) for s in SHAPES] for _ in range(1 + self.accumulate)]
        for targets in batches:
            if self.unused and (step in (3, 4) or rank == 0):
                targets[2] = None
            if self.scaled and (rank, step) == (1, 4):
                targets[4][3, 3] = math.inf
        return batches

    def gradients(self, rank, step, weights):
        """What one rank's backward passes give, with None for a weight that it has not used."""
        used = [[t for t in targets if t is not None] for targets in zip(*self.batches(rank, step), strict=True)]
        return [sum(w - t for t in targets) if targets else None for w, targets in zip(weights, used, strict=True)]


RUNS = [
    Run(),
    Run(unused=True, as_view=True, accumulate=True, scaled=True),
    Run(static=True, scaled=True, resume_at=5),
    Run(frozen=(3, 4), resume_at=4),
    Run(resume_at=1, compiled="singa"),
]


def optimizer_for(parameters, mode):
    return torch.optim.SGD(parameters, lr=0.25, momentum=0 if ",momentum" in mode else 0.5)


def train(rank, device, mode, run):
    def build():
        options = {
            "find_unused_parameters": run.unused or bool(run.frozen),
            "gradient_as_bucket_view": run.as_view,
            "static_graph": run.static,
        }
        # Dynamo takes no smaller bucket than 1 MiB.
        model = DDP(Pull().to(device), bucket_cap_mb=1 if run.compiled else 0.001, **options)
        return model, optimizer_for(model.parameters(), mode)

    def freeze(step):
        for index in FREEZABLE:
            model.module.weights[index].requires_grad_(step not in run.frozen)

    model, optimizer = build()
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16, growth_interval=2, enabled=run.scaled)
    for step in range(STEPS):
        if step == run.resume_at:
            torch.save([model.state_dict(), optimizer.state_dict(), singa.state_dict(model)], file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            model, optimizer = build()
            freeze(step)
            model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1]), singa.load_state_dict(model, saved[2])
        freeze(step)
        forward = torch.compile(model, backend=run.compiled) if run.compiled else model.forward
        optimizer.zero_grad()
        batches = run.batches(rank, step)
        for targets in batches:
            with contextlib.nullcontext() if targets is batches[-1] else model.no_sync():
                scaler.scale(forward([t if t is None else t.to(device) for t in targets])).backward()
        scaler.step(optimizer)
        scaler.update()
    assert singa.traffic(model)["steps"] == STEPS
    return to_host(list(model.parameters()))


def train_each(rank, device, mode, runs):
    """The runs share a process group, which takes longer to start than they do."""
    return [train(rank, device, mode, run) for run in runs]
