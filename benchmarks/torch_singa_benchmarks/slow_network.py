"""Times a DDP step in each mode over a slow link, beside Gloo, PyTorch's own compression hooks, and no network at all.

Two network namespaces stand for two hosts, so this needs root and iproute2. The runners take turns within the same two
processes, and each round has its own seed. Bytes are those that rank 0's interface sent.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from torch_singa_benchmarks.hosts import run_on_hosts, sent_bytes

PEERS = ["gloo", "fp16_compress_hook", "PowerSGD"]
ALONE = "no_network"  # the model without DDP
MODES = ["fp32", "fp16", "bf16", "int8", "topk:0.01,warmup=0", "partial:8"]
WIDTH, LAYERS, BATCH = 2048, 6, 4  # 25M parameters, and little to compute
WARM_STEPS = 3  # DDP rebuilds its buckets, and PowerSGD starts, in these


def _wrapped(network: nn.Module, runner: str) -> DistributedDataParallel:
    group = dist.new_group(backend="gloo") if runner in PEERS else dist.new_group(pg_options=runner)
    model = DistributedDataParallel(network, process_group=group)
    if runner == "fp16_compress_hook":
        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    if runner == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=4, start_powerSGD_iter=2)
        # Its callbacks start all-reduces, which the ranks could order differently if two buckets were under way.
        model.register_comm_hook(state, _one_bucket_at_a_time)
    return model


def _step_of(runner: str, device: str) -> Callable[[], None]:
    torch.manual_seed(0)
    device = "cpu" if runner in PEERS else device
    layers = [module for _ in range(LAYERS) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model: nn.Module = nn.Sequential(*layers).to(device)
    if runner != ALONE:
        model = _wrapped(model, runner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        loss = model(torch.randn(BATCH, WIDTH).to(device)).square().mean()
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


def run_rank(options: argparse.Namespace) -> None:
    if options.device == "singa":
        import torch_singa  # noqa: F401
    dist.init_process_group("singa")
    steps = {runner: _step_of(runner, options.device) for runner in options.runners}
    seconds: dict[str, list[float]] = {runner: [] for runner in steps}
    sent = dict.fromkeys(steps, 0)
    for seed in range(options.rounds):
        for runner, step in steps.items():
            torch.manual_seed(2 * seed + dist.get_rank())
            dist.barrier()
            before, start = sent_bytes(), time.perf_counter()
            for _ in range(options.steps):
                step()
            dist.barrier()
            seconds[runner].append((time.perf_counter() - start) / options.steps)
            sent[runner] += sent_bytes() - before
    if dist.get_rank() == 0:
        first = options.runners[0]
        print(f"| runner | ms | against {first} | MB sent in a step |\n| --- | --: | --: | --: |")
        for runner, times in seconds.items():
            ratios = sorted(base / own for base, own in zip(seconds[first], times, strict=True))
            print(
                f"| {runner} | {statistics.mean(times) * 1e3:.0f}"
                f" | {statistics.mean(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                f" | {sent[runner] / options.rounds / options.steps / 1e6:.1f} |"
            )
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runners", nargs="*", default=PEERS + MODES, help=f"modes, {', '.join(PEERS)} or {ALONE}")
    parser.add_argument("--device", choices=["cpu", "singa"], default="cpu", help="for the singa group's models")
    parser.add_argument("--rate", default="1gbit", help="as tc writes it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in each runner's turn")
    options = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(options)
        return 0
    return run_on_hosts(__spec__.name, 2, options.rate)


if __name__ == "__main__":
    sys.exit(main())
