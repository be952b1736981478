"""Test accuracy on scikit-learn's digits in each mode, with 2 and 4 ranks, as the mean of several seeds."""

import argparse
import statistics
import tempfile

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_singa_distributed

MODES = ["fp32", "fp16", "bf16", "topk", "threshold", "partial"]
TRAINING, BATCH, EPOCHS = 1408, 64, 15  # 330 steps; the ranks share each batch


def train(mode: str, seed: int) -> tuple[float, float]:
    """The accuracy, and the share of the dense bytes that was sent."""
    pixels, classes = load_digits(return_X_y=True)
    torch.manual_seed(seed)
    order = torch.randperm(len(classes))
    images, labels = torch.tensor(pixels, dtype=torch.float32)[order] / 16, torch.tensor(classes)[order]
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(network, process_group=dist.new_group(pg_options=mode))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0 if "momentum" in mode else 0.9)
    for _ in range(EPOCHS):
        for batch in torch.randperm(TRAINING).split(BATCH):
            mine = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[mine]), labels[mine]))
            optimizer.step()
    traffic = torch_singa_distributed.traffic(model)
    torch_singa_distributed.average_parameters(model)
    right = network(images[TRAINING:]).argmax(1) == labels[TRAINING:]
    return right.float().mean().item(), traffic["sent_bytes"] / traffic["dense_bytes"]


def run_rank(rank: int, size: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("singa", store, rank=rank, world_size=size)
    for mode in options.modes:
        accuracy, sent = map(statistics.mean, zip(*(train(mode, seed) for seed in range(options.seeds)), strict=True))
        if rank == 0:
            print(f"{size} ranks  {mode:32}{accuracy:7.1%} right {sent:7.1%} of the bytes", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=MODES)
    parser.add_argument("--seeds", type=int, default=3)
    for size in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (size, f"file://{folder}/store", parser.parse_args()), size)
