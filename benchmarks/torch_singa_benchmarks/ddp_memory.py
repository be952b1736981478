"""A rank's resident peak while ResNet-50 trains under DDP with two ranks, less what the imports took."""

import tempfile

import torch
import torch.distributed as dist
import torchvision
from torch.nn.parallel import DistributedDataParallel

from torch_singa_benchmarks.resident import resident_mib

BATCH, STEPS = 16, 3


def run_rank(rank: int, device: str, store: str) -> None:
    before = resident_mib()
    if device == "singa":
        import torch_singa  # noqa: F401
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("singa" if device == "singa" else "gloo", store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = DistributedDataParallel(torchvision.models.resnet50().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        images, labels = torch.randn(BATCH, 3, 224, 224).to(device), torch.randint(10, (BATCH,)).to(device)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        last = loss.item()
    print(f"{device:6} rank {rank}: {resident_mib(peak=True) - before:5.0f} MiB, last loss {last:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    for device in ("cpu", "singa"):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (device, f"file://{folder}/store"), 2)
