"""Times a DDP step in each mode over a link of 1 Gbit/s, beside Gloo and PyTorch's own compression hooks.

Two network namespaces stand for two hosts, so this needs root and iproute2. Each has one rank, started by torchrun.
The runners take turns within the same two processes. Bytes are those that rank 0's interface sent.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

PEERS = ["gloo", "fp16_compress_hook", "PowerSGD"]
MODES = ["fp32", "fp16", "bf16", "topk:0.01,warmup=0", "partial:8"]
WIDTH, LAYERS, BATCH = 2048, 6, 4  # 25M parameters, and little to compute
WARM_STEPS = 3  # DDP rebuilds its buckets, and PowerSGD starts, in these
DEVICE, ADDRESSES = "wire", ["10.0.0.1", "10.0.0.2"]  # seen only inside the namespaces


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"This benchmark needs root and iproute2. `{command}` failed: {getattr(error, 'stderr', error)}")


@contextlib.contextmanager
def two_hosts(rate: str) -> Iterator[list[str]]:
    names = [f"singa-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add {DEVICE} netns {names[0]} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            _run(f"ip -n {name} link set {DEVICE} up")
            _run(f"ip -n {name} link set lo up")
            _run(f"tc -n {name} qdisc add dev {DEVICE} root tbf rate {rate} burst 256kb latency 50ms")
        yield names


def _step_of(runner: str, device: str) -> Callable[[], None]:
    torch.manual_seed(0)
    group = dist.new_group(backend="gloo") if runner in PEERS else dist.new_group(pg_options=runner)
    device = "cpu" if runner in PEERS else device
    layers = [module for _ in range(LAYERS) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device), process_group=group)
    if runner == "fp16_compress_hook":
        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    if runner == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=4, start_powerSGD_iter=2)
        # Its callbacks start all-reduces, which the ranks could order differently if two buckets were under way.
        model.register_comm_hook(state, _one_bucket_at_a_time)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank())

    def step() -> None:
        optimizer.zero_grad()
        loss = model(torch.randn(BATCH, WIDTH, generator=data).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        torch.get_device_module(device).synchronize()

    for _ in range(WARM_STEPS):
        step()
    return step


def _one_bucket_at_a_time(
    state: powerSGD_hook.PowerSGDState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    future = powerSGD_hook.powerSGD_hook(state, bucket)
    future.wait()
    return future


def _sent_bytes() -> int:
    return int(Path(f"/sys/class/net/{DEVICE}/statistics/tx_bytes").read_text())


def run_rank(options: argparse.Namespace) -> None:
    if options.device == "singa":
        import torch_singa  # noqa: F401
    dist.init_process_group("singa")
    steps = {runner: _step_of(runner, options.device) for runner in PEERS + MODES}
    seconds: dict[str, list[float]] = {runner: [] for runner in steps}
    sent = dict.fromkeys(steps, 0)
    for _ in range(options.rounds):
        for runner, step in steps.items():
            dist.barrier()
            before, start = _sent_bytes(), time.perf_counter()
            for _ in range(options.steps):
                step()
            dist.barrier()
            seconds[runner].append((time.perf_counter() - start) / options.steps)
            sent[runner] += _sent_bytes() - before
    if dist.get_rank() == 0:
        print("| runner | ms | against Gloo | MB sent in a step |\n| --- | --: | --: | --: |")
        for runner, times in seconds.items():
            ratios = sorted(base / own for base, own in zip(seconds["gloo"], times, strict=True))
            print(
                f"| {runner} | {statistics.median(times) * 1e3:.0f}"
                f" | {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                f" | {sent[runner] / options.rounds / options.steps / 1e6:.1f} |"
            )
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "singa"], default="cpu", help="for the singa group's models")
    parser.add_argument("--rate", default="1gbit", help="as tc writes it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in each runner's turn")
    options = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(options)
        return 0
    variables = os.environ | {"GLOO_SOCKET_IFNAME": DEVICE, "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={ADDRESSES[0]}"]
    with two_hosts(options.rate) as names:
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *torchrun, f"--node-rank={rank}", "-m", __spec__.name, *sys.argv[1:]],
                env=variables,
            )
            for rank, name in enumerate(names)
        ]
        return max(abs(rank.wait()) for rank in ranks)


if __name__ == "__main__":
    sys.exit(main())
