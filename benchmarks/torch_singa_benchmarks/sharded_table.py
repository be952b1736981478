"""The share of a sharded table that each of four ranks holds, and how far its training is from one process's.

A rank's share is the growth of its resident peak while it makes the table and trains it with SGD.
"""

import tempfile

import torch
import torch.distributed as dist
from torch import Tensor, nn

import torch_singa_distributed
from torch_singa_benchmarks.resident import resident_mib

RANKS, SEEDS = 4, 3
ROWS, WIDTH = 1 << 22, 64  # 1 GiB
USED_ROWS = 4096  # spread over the table; the one process has only these
STEPS, BATCH, RATE = 50, 256, 0.1


def _loss(vectors: Tensor) -> Tensor:
    return vectors.sin().sum() / len(vectors)


def train(rows: int) -> float:
    """Returns the largest difference from one process's rows."""
    table = torch_singa_distributed.ShardedEmbedding(rows, WIDTH, lr=RATE)
    used = torch.arange(USED_ROWS) * (rows // USED_ROWS)
    alone = nn.Embedding.from_pretrained(table(used).detach(), freeze=False)
    optimizer = torch.optim.SGD(alone.parameters(), RATE)
    for batch in torch.randint(USED_ROWS, (STEPS, RANKS, BATCH)):
        torch.autograd.backward(_loss(table(used[batch[dist.get_rank()]])))
        optimizer.zero_grad()
        torch.autograd.backward(_loss(alone(batch.flatten())))
        optimizer.step()
    return (table(used) - alone.weight).abs().max().item()


def run_rank(rank: int, seed: int, store: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    dist.init_process_group("singa", store, rank=rank, world_size=RANKS)
    train(USED_ROWS)  # loads the code, which is no part of the table
    before = resident_mib()
    difference = train(ROWS)
    figures = torch.tensor([(resident_mib(peak=True) - before) * 2**20 / (ROWS * WIDTH * 4), difference])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"seed {seed}: a rank holds at most {figures[0]:.3f} of the table; rows differ by {figures[1]:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # the ranks are forked, and would each import it

    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(
                run_rank, (seed, f"file://{folder}/store"), RANKS, start_method="fork"
            )
