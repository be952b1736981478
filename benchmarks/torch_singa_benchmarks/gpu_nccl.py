"""Trains under DDP in each mode, on `cuda` tensors over NCCL, and compares the weights with a run over Gloo.

NCCL refuses two ranks on one GPU, so with a single GPU the group has one rank, and nothing travels.
With SINGA_ENGINE=interpreter both runs are on the CPU, which tries this script itself.
"""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torch_singa_distributed  # noqa: F401

MODES = ["fp32", "fp16", "bf16", "int8", "topk:0.1,warmup=1", "threshold:0.001,warmup=1", "partial:2"]
MODES += ["diloco:2,bits=8", "async:0"]
MOST_RANKS = 4
STEPS = 4
# Of the weights' change. Rounding decides whether an element at the edge of a selection is sent now or later.
TOLERANCE = 0.02


def _change_of_weights(mode: str, device: str) -> Tensor:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 10))
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    replica = DistributedDataParallel(model.to(device), process_group=dist.new_group(pg_options=mode))
    optimizer = torch.optim.SGD(replica.parameters(), lr=0.05)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        optimizer.zero_grad()
        replica(torch.randn(16, 300).to(device)).square().mean().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu() - before


def _rank(rank: int, size: int, device: str, folder: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("singa", f"file://{folder}/store", world_size=size, rank=rank)
    wrong = []
    for mode in MODES:
        expected = _change_of_weights(mode, "cpu")
        error = ((_change_of_weights(mode, device) - expected).norm() / expected.norm()).item()
        print(f"{mode} on rank {rank}: the weights' change is off by {error:.1e}", flush=True)
        if not error <= TOLERANCE:
            wrong.append(mode)
    dist.destroy_process_group()
    if wrong:
        raise AssertionError(f"On {device}, rank {rank} does not train as on the CPU in: {'; '.join(wrong)}")


def main() -> None:
    on_gpu = os.environ.get("SINGA_ENGINE") != "interpreter"
    size = min(MOST_RANKS, torch.cuda.device_count()) if on_gpu else 2
    if size == 0:
        raise SystemExit("NCCL needs an NVIDIA GPU, and torch finds none.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, "cuda" if on_gpu else "cpu", folder), size)
    print(f"{len(MODES)} modes agree on {size} ranks" if size > 1 else f"{len(MODES)} modes agree, but on one rank")


if __name__ == "__main__":
    main()
