"""Time and memory for each op of a program, at a usual length and at ten and a hundred times that.

The tensors are tiny, so what is measured is recording, planning and launching. Each run has a process of its own.
"""

import multiprocessing
import time
from collections.abc import Callable

import torch
from torch import Tensor

import torch_singa  # noqa: F401
from torch_singa_benchmarks.resident import resident_mib

LENGTHS = [1_000, 10_000, 100_000]  # in ops, roughly


def chain(x: Tensor, ops: int) -> Tensor:
    for _ in range(ops // 2):
        x = (x + 1).sin()
    return x


def fan(x: Tensor, ops: int) -> Tensor:
    return torch.stack([x * number for number in range(ops // 2)]).sum(0)


def slices(x: Tensor, ops: int) -> Tensor:
    table = x.new_zeros(ops // 2, *x.shape)
    for row in range(1, len(table)):
        table[row] = table[row - 1] + x
    return table


def unrolled_backward(x: Tensor, ops: int) -> Tensor:
    weight = x.requires_grad_()
    for _ in range(ops // 6):
        x = (x @ weight).tanh()
    return torch.autograd.grad(x.sum(), weight)[0]


def many_parameters(x: Tensor, ops: int) -> Tensor:
    weights = [x.clone().requires_grad_() for _ in range(ops // 8)]
    torch.autograd.backward([(weight * x).sum() for weight in weights])
    torch.optim.SGD(weights, momentum=0.9).step()
    return weights[0]


def cost(program: Callable[[Tensor, int], Tensor], ops: int) -> str:
    x = torch.eye(8, device="singa")
    program(x, 100).cpu()
    torch.singa.reset_stats()  # type: ignore[attr-defined]
    before, start = resident_mib(), time.perf_counter()
    program(x, ops).cpu()
    seconds, mib = time.perf_counter() - start, resident_mib(peak=True) - before
    count = torch.singa.stats()["ops_recorded"]  # type: ignore[attr-defined]
    return f"{seconds / count * 1e6:.0f} µs, {mib / count * 1024:.1f} KiB"


if __name__ == "__main__":
    import torch._dynamo  # which the first optimizer would import

    print("| program | " + " | ".join(f"{ops:,} ops" for ops in LENGTHS) + " |\n| --- |" + " --: |" * len(LENGTHS))
    for program in (chain, fan, slices, unrolled_backward, many_parameters):
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            print(f"| {program.__name__} |", " | ".join(pool.apply(cost, (program, ops)) for ops in LENGTHS), "|")
