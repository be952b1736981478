"""The validation loss of a small language model in each mode, and the bytes that its training sends.

Network namespaces stand for the hosts, so this needs root and iproute2. Bytes are those of all their interfaces, from
DDP's first broadcast to the last average. Figures are means of the seeds, and ratios are against the first mode.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_singa  # noqa: F401
import torch_singa_distributed
from torch_singa_benchmarks import small_language_model as task
from torch_singa_benchmarks.hosts import run_on_hosts, sent_bytes


def train(mode: str, seed: int, options: argparse.Namespace) -> tuple[float, float]:
    """The validation loss, and the mean bytes that a rank sent."""
    training, validation = task.load_text(options.text)
    group = dist.new_group(pg_options=mode)
    torch.manual_seed(seed)
    network = task.LanguageModel().to("singa")
    data = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
    before = sent_bytes()
    dist.barrier()
    model = DistributedDataParallel(network, process_group=group)
    optimizer, schedule = task.optimizer_for(model, options.lr, options.steps)
    for _ in range(options.steps):
        optimizer.zero_grad()
        model(task.draw_batch(training, data, options.batch)).backward()
        optimizer.step()
        schedule.step()
    torch_singa_distributed.average_parameters(model)
    dist.barrier()
    sent = torch.tensor(sent_bytes() - before)
    dist.all_reduce(sent)
    return task.validation_loss(network, validation), sent.item() / dist.get_world_size()


def run_rank(options: argparse.Namespace) -> None:
    dist.init_process_group("singa")
    first = None
    for mode in options.modes:
        losses, sizes = zip(*(train(mode, seed, options) for seed in options.seeds), strict=True)
        loss, sent = statistics.mean(losses), statistics.mean(sizes)
        first = first or (loss, sent)
        if dist.get_rank() == 0:
            print(
                f"{options.ranks} ranks  {mode:48} loss {loss:.4f} ({min(losses):.4f} to {max(losses):.4f}),"
                f" {loss / first[0] - 1:+.1%}; {sent / 1e6:.2f} MB a rank, {first[1] / sent:.0f}x fewer",
                flush=True,
            )
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=["fp32", "diloco"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--lr", type=float, default=4e-3, help="the peak of AdamW's rate")
    parser.add_argument("--batch", type=int, default=48, help="on each rank")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--text", type=Path, help="a file to train on, in place of Python's language reference")
    options = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(options)
        return 0
    return run_on_hosts(__spec__.name, options.ranks)


if __name__ == "__main__":
    sys.exit(main())
