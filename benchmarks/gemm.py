"""Times square float32 matrix products on singa and on the CPU, in turns, on the same threads."""

import argparse
import statistics
import time

import torch

import torch_singa  # noqa: F401


def seconds(a: torch.Tensor, b: torch.Tensor) -> float:
    start = time.perf_counter()
    torch.mm(a, b)[0, 0].item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[2048])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        host = torch.randn(size, size), torch.randn(size, size)
        device = host[0].to("singa"), host[1].to("singa")
        torch.testing.assert_close(torch.mm(*device).cpu(), torch.mm(*host), rtol=1e-4, atol=1e-5 * size**0.5)
        rounds = [(seconds(*host), seconds(*device)) for _ in range(arguments.rounds)]
        theirs, ours = (2e-9 * size**3 / statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = sorted(cpu / singa for cpu, singa in rounds)
        print(
            f"{size}^3 on {torch.get_num_threads()} threads: torch.mm {theirs:.0f} GFLOP/s, singa {ours:.0f} GFLOP/s,"
            f" {statistics.median(ratios):.2f}x (from {ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
