"""Kernels whose threads each reduce a part of the input, and then share the merging of the parts."""

import pytest
import torch
import torch.nn.functional as F
from op_cases import MOST_THREADS
from support import assert_like_cpu, thread_count, with_settings

THREADS = [2, 7, MOST_THREADS]


@pytest.fixture(autouse=True)
def guard_bytes():
    with with_settings(guard_bytes=True):
        yield


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("sizes", [(2500, 509), (1100, 1030), (2500, 37, 13), (4000, 101, 3)], ids=str)
def test_reductions_with_few_tiles_of_output(sizes, dtype, threads, strict):
    """Small integers add up exactly in any order. The gaps keep the output's two dimensions apart."""
    host = torch.randint(-100, 100, (*sizes[:-1], sizes[-1] + 1)).to(dtype)

    def program(device):
        x = host.to(device)[..., 1:]
        return x.sum(0), x.amax(0), x.amin(0), x.sum((0, -1))

    with thread_count(threads):
        assert_like_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("threads", THREADS)
def test_the_gradient_of_many_depthwise_filters(threads, strict):
    channels = 203
    image, weight = torch.randint(-9, 9, (4, channels, 40, 40)).float(), torch.ones(channels, 1, 5, 5)

    def program(device):
        filters = weight.to(device).requires_grad_()
        return torch.autograd.grad(F.conv2d(image.to(device), filters, groups=channels).sum(), filters)

    with thread_count(threads):
        assert_like_cpu(program, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("sizes", [(4099, 2051), (257, 30_011), (30_011, 259)], ids=str)
def test_sums_of_a_matrix_beyond_the_caches(sizes, threads, strict):
    host = torch.randint(-100, 100, sizes).float()

    def program(device):
        x = host.to(device)
        return [matrix.sum(dim).cpu() for matrix in (x, x.T, x[1:, 3:]) for dim in (0, 1)]

    with thread_count(threads):
        assert_like_cpu(program, rtol=0, atol=0)
