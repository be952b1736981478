"""Times single ops on singa and on PyTorch's CPU kernels, in turns, after checking their results."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_singa  # noqa: F401


class Case(NamedTuple):
    function: Callable[..., torch.Tensor]
    sizes: list[tuple[int, ...]]
    backward: bool = False


def convolution(channels: int, side: int, kernel: int, groups: int = 1) -> Case:
    def function(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, weight, padding=kernel // 2, groups=groups)

    return Case(function, [(16, channels, side, side), (channels, channels // groups, kernel, kernel)], True)


CASES = {
    "mm 2048": Case(torch.mm, [(2048, 2048)] * 2),
    "linear 512x768x3072": Case(F.linear, [(512, 768), (3072, 768)]),
    "mm 1x4096x4096": Case(torch.mm, [(1, 4096), (4096, 4096)]),
    "conv 1x1, 256 at 28": convolution(256, 28, 1),
    "conv 3x3, 64 at 56": convolution(64, 56, 3),
    "conv 3x3, 256 at 14": convolution(256, 14, 3),
    "conv 3x3, 512 at 7": convolution(512, 7, 3),
    "depthwise 3x3, 144 at 40": convolution(144, 40, 3, 144),
    "causal attention 1024": Case(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), [(2, 8, 1024, 64)] * 3, True
    ),
    "log_softmax 50257": Case(lambda x: x.log_softmax(-1), [(256, 50257)], True),
}


def prepare(case: Case, device: str) -> Callable[[], list[torch.Tensor]]:
    """Images are channels-last on both devices, which is the faster layout on the CPU."""
    torch.manual_seed(0)
    hosts = [torch.randn(sizes) for sizes in case.sizes]
    if len(hosts) == 2 and hosts[0].dim() == 4:
        hosts = [host.contiguous(memory_format=torch.channels_last) for host in hosts]
    arguments = [host.to(device).requires_grad_(case.backward) for host in hosts]

    def run() -> list[torch.Tensor]:
        result = case.function(*arguments)
        results = [result, *(torch.autograd.grad(result, arguments, result.detach()) if case.backward else [])]
        torch.get_device_module(device).synchronize()
        return results

    return run


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="run the cases whose names contain this")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    print(f"{'case':44}{'cpu ms':>9}{'singa ms':>10}{'speed':>8}  quartiles, on {torch.get_num_threads()} threads")
    for name, case in CASES.items():
        if arguments.filter not in name:
            continue
        theirs, ours = prepare(case, "cpu"), prepare(case, "singa")
        for actual, expected in zip(ours(), theirs(), strict=True):
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        rounds = [(seconds(theirs), seconds(ours)) for _ in range(arguments.rounds)]
        cpu, singa = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        low, median, high = statistics.quantiles(a / b for a, b in rounds)
        label = name + (", with backward" if case.backward else "")
        print(f"{label:44}{cpu:9.1f}{singa:10.1f}{median:7.2f}x  {low:.2f} to {high:.2f}", flush=True)


if __name__ == "__main__":
    main()
