"""The gradients of a tensor's slices are added to those slices alone."""

import pytest
import torch
from support import assert_like_cpu, assert_same, randn, to_host

from torch_singa._explain import trace_flushes

SLICINGS = {
    "steps": lambda y: [y[:, t] for t in range(y.shape[1])],
    "overlapping": lambda y: [y[:, t : t + 3] for t in range(4)],
    "mixed_with_the_whole": lambda y: [y[0], y, y[..., ::2], y.mT[1], y.diagonal(), y[:, 1]],
}


def gradient(slicing, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(sum(piece.sin().sum() for piece in slicing(x.exp())), x)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("slicing", SLICINGS.values(), ids=SLICINGS)
def test_the_bits_are_those_of_whole_sums(slicing, dtype):
    for length in (7, 9, 12):
        x = randn(3, length, 8, dtype=dtype)
        found = to_host(gradient(slicing, x))
        with torch.singa.config(disable="slice_sums"):
            assert_same(found, gradient(slicing, x), rtol=0, atol=0)
    assert_like_cpu(lambda device: gradient(slicing, randn(3, 7, 8, device=device)))


def test_the_work_grows_with_the_length_and_not_its_square():
    def moved(length):
        x = randn(16, length, 64)
        trace = trace_flushes(lambda: gradient(SLICINGS["steps"], x))
        return sum(kernel["moved_bytes"] for flush in trace.flushes for kernel in flush["kernels"])

    assert moved(64) < 4.5 * moved(16)


def test_a_plan_for_zeros_does_not_serve_another_filling():
    def program(device):
        x, results = randn(4, 4, device=device), []
        for filling in (0.0, 0.0, 2.0, 0.0):
            padded = torch.full_like(x, filling)
            padded[1] = x[0]
            total = (x.exp() + padded).sin()
            del padded
            results.append(total.cpu())
        return results

    assert_like_cpu(program)


def test_a_sum_that_is_read_later_is_not_overwritten():
    def program(device):
        x = randn(4, 4, device=device)
        padded, before = torch.zeros_like(x), x.exp()
        padded[1] = x[0]
        return (before + padded).sin() @ before

    assert_like_cpu(program)
