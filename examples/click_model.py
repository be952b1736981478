"""Predicts clicks with a table of 2 GiB, on ranks that may each allocate 1.5 GiB:

torchrun --nproc-per-node 4 examples/click_model.py

The clicks are made up. Each impression has a few ids, most of them rare, and each id has a hidden effect on the odds.
"""

import argparse
import resource
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

import torch_singa_distributed

WIDTH, FIELDS, BATCH = 32, 4, 512
MIB = 1 << 20


class ClickModel(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = torch_singa_distributed.ShardedEmbeddingBag(rows, WIDTH, mode="sum", lr=30)
        self.table.weight.to_local().mul_(0.01)  # each rank scales its own rows
        self.head = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.table(ids))[:, 0]


def impressions(rows: int, count: int) -> tuple[Tensor, Tensor]:
    """Ids whose popularity follows Zipf's law, scattered over the table, and whether each impression was clicked."""
    popularity = (rows ** torch.rand(count, FIELDS, dtype=torch.float64)).long()
    odds = (3 * popularity.sin()).sum(1)
    return popularity * 1_000_003 % rows, odds.sigmoid().bernoulli().float()


def train(rows: int, steps: int, checkpoint: Path | None = None) -> float:
    """The share of new impressions that are predicted right. Guessing gets half."""
    torch.manual_seed(0)
    network = ClickModel(rows)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # the table has its own
    if checkpoint and (checkpoint / ".metadata").exists():  # from any number of ranks
        dcp.load(state := network.state_dict(), checkpoint_id=checkpoint)
        network.load_state_dict(state)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        ids, clicks = impressions(rows, BATCH)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        optimizer.step()
    torch_singa_distributed.average_parameters(model)
    if checkpoint:
        dcp.save(network.state_dict(), checkpoint_id=checkpoint)
    ids, clicks = impressions(rows, 8 * BATCH)
    with torch.no_grad():
        return ((network(ids) > 0) == clicks).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table-mib", type=int, default=2048)
    parser.add_argument("--limit-mib", type=int, default=1536, help="for all the data of one rank's process")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="a folder to load the model from, and to save it to")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (options.limit_mib * MIB,) * 2)
    dist.init_process_group("singa")
    accuracy = train(options.table_mib * MIB // (4 * WIDTH), options.steps, options.checkpoint)
    if dist.get_rank() == 0:
        print(f"accuracy: {accuracy:.1%}, with a table of {options.table_mib} MiB and {options.limit_mib} MiB a rank")
    dist.destroy_process_group()
