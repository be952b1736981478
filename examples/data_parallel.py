"""Trains on handwritten digits with DDP, in any mode:

SINGA_COMM=topk:0.01 torchrun --nproc-per-node 2 examples/data_parallel.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torch_singa  # noqa: F401
import torch_singa_distributed

HELD_OUT = 300


def train(epochs: int = 10) -> tuple[float, float]:
    """The accuracy on held-out digits, and the share of the dense bytes that this rank sent."""
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(classes)
    training = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    sampler: DistributedSampler[int] = DistributedSampler(training)
    network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).to("singa")
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(training, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to("singa")), y.to("singa")).backward()
            optimizer.step()

    traffic = torch_singa_distributed.traffic(model)
    torch_singa_distributed.average_parameters(model)  # in `partial`, the replicas differ until this
    right = network(images[:HELD_OUT].to("singa")).argmax(1).cpu() == labels[:HELD_OUT]
    return right.float().mean().item(), traffic["sent_bytes"] / traffic["dense_bytes"]


if __name__ == "__main__":
    dist.init_process_group("singa")
    accuracy, sent = train()
    if dist.get_rank() == 0:
        print(f"accuracy: {accuracy:.1%}, with {sent:.0%} of the dense bytes")
    dist.destroy_process_group()
