"""Test accuracy on scikit-learn's digits in each mode, as the mean of several seeds.

With `--pause`, each rank sleeps in a random quarter of its steps, as a slow and uneven machine would.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_singa_distributed

MODES = ["fp32", "fp16", "bf16", "int8", "topk", "threshold", "partial", "diloco", "async"]
TRAINING, BATCH, EPOCHS = 1408, 64, 15  # 330 steps; the ranks share each batch
PAUSED_SHARE = 0.25


def train(mode: str, seed: int, pause: float) -> tuple[float, float, float]:
    """The accuracy, the share of the dense bytes that was sent, and the slowest rank's steps a second."""
    pixels, classes = load_digits(return_X_y=True)
    torch.manual_seed(seed)
    order = torch.randperm(len(classes))
    images, labels = torch.tensor(pixels, dtype=torch.float32)[order] / 16, torch.tensor(classes)[order]
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(network, process_group=dist.new_group(pg_options=mode))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0 if "momentum" in mode else 0.9)
    luck = random.Random(seed * dist.get_world_size() + dist.get_rank())
    dist.barrier()
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for batch in torch.randperm(TRAINING).split(BATCH):
            if pause and luck.random() < PAUSED_SHARE:
                time.sleep(pause)
            mine = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images[mine]), labels[mine]))
            optimizer.step()
    traffic = torch_singa_distributed.traffic(model)
    torch_singa_distributed.average_parameters(model)
    speed = traffic["steps"] / (time.perf_counter() - start)
    right = network(images[TRAINING:]).argmax(1) == labels[TRAINING:]
    return right.float().mean().item(), traffic["sent_bytes"] / traffic["dense_bytes"], speed


def run_rank(rank: int, size: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("singa", store, rank=rank, world_size=size)
    for mode in options.modes:
        runs = [train(mode, seed, options.pause) for seed in range(options.seeds)]
        accuracy, sent, speed = map(statistics.mean, zip(*runs, strict=True))
        if rank == 0:
            figures = f"{accuracy:7.1%} right {sent:7.1%} of the bytes {speed:7.1f} steps a second"
            print(f"{size} ranks  {mode:32}{figures}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=MODES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--pause", type=float, default=0, help="in seconds")
    options = parser.parse_args()
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (size, f"file://{folder}/store", options), size)
