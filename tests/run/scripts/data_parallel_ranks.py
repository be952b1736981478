"""DistributedDataParallel under torchrun, as PyTorch's tutorial writes it."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

local_rank = int(os.environ["LOCAL_RANK"])
use_cuda = torch.cuda.is_available()
if use_cuda:
    torch.cuda.set_device(local_rank)
    dist.init_process_group(backend="nccl", device_id=torch.device("cuda", local_rank))
else:
    dist.init_process_group(backend="gloo")
device = local_rank if use_cuda else "cpu"
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)).to(device)
model = DDP(model, device_ids=[local_rank] if use_cuda else None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros((), device=device)
for x, y in zip(torch.randn(4, 8, 8), torch.randint(3, (4, 8)), strict=True):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x[rank::size]), y[rank::size].to(device))  # DDP moves its inputs
    loss.backward()
    optimizer.step()
    total += loss.detach() / size
dist.all_reduce(total)

if rank == 0:
    torch.save(model.module.state_dict(), sys.argv[1])
dist.barrier()
state = torch.load(sys.argv[1], map_location={"cuda:0": f"cuda:{local_rank}"})
assert state["0.weight"].device == total.device
dist.barrier()
if rank == size - 1:
    torch.save((total.device.type, [total.item(), state]), sys.argv[1])
dist.destroy_process_group()
