"""NCCL matches the ranks' calls by their order alone. A stand-in for it notes each call, and sends it over Gloo."""

import contextlib
import itertools
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from torch_singa_distributed import _link


class InOrder:
    """Like NCCL, it pairs each rank's n-th call with the other's."""

    def __init__(self, link):
        self.gloo, self.peer = link.connect("in order"), 1 - link.rank
        self.numbers, self.calls, self.threads = itertools.count(), [], set()

    def alltoall(self, received, sent):
        time.sleep(torch.rand((), generator=torch.Generator().manual_seed(time.time_ns())).item() / 500)
        number, works = next(self.numbers), []
        self.calls.append((sent[self.peer].nbytes, received[self.peer].nbytes))
        self.threads.add(threading.current_thread().name)
        if received[self.peer].numel():
            works.append(self.gloo.recv([received[self.peer]], self.peer, number))
        if sent[self.peer].numel():
            works.append(self.gloo.send([sent[self.peer].contiguous()], self.peer, number))
        for work in works:
            work.wait()
        return _link.completed(torch.empty(0))


def training_rank(rank):
    link = _link.LINKS[dist.group.WORLD]
    link.nccl = InOrder(link)
    _link._travels_over_nccl = lambda tensor: True
    link._side_stream = lambda tensors: contextlib.nullcontext()
    widths = range(40, 130, 10)  # so that each bucket has a size of its own
    model = nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths)))
    replica = DDP(model.to("singa"), bucket_cap_mb=0.001)
    optimizer = torch.optim.SGD(replica.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        replica(torch.full((2, widths[0]), rank + 1.0, device="singa")).square().mean().backward()
        optimizer.step()
    return link.nccl.calls, link.nccl.threads, nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.parametrize("mode", ["fp16", "int8"])
def test_the_ranks_call_nccl_in_one_order(mode):
    (calls, threads, weights), (other_calls, _, other_weights) = run_ranks(training_rank, 2, mode=mode, seconds=20)
    assert len(calls) > 20 and calls == [(received, sent) for sent, received in other_calls]
    assert not any(name.startswith("singa-exchange") for name in threads)
    assert weights == other_weights
