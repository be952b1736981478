"""The kernels for layers with few channels or a small weight, on seeded random geometry, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, thread_count, with_settings


def with_gradients(function, operands, device, dtype):
    leaves = [x.to(device, dtype).requires_grad_() for x in operands]
    result = function(*leaves)
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return [x.cpu().double() for x in (result, *torch.autograd.grad(result, leaves, grad))]


def check(function, sizes, threads):
    operands = [torch.randn(size) for size in sizes]
    with thread_count(threads), with_settings(guard_bytes=True):
        actual = with_gradients(function, operands, "singa", torch.float32)
    for found, expected in zip(actual, with_gradients(function, operands, "cpu", torch.float64), strict=True):
        assert_same(found, expected, rtol=0, atol=4e-6 * expected.abs().max().item())


@pytest.mark.parametrize("seed", range(60))
def test_convolutions(seed, strict):
    draw = random.Random(seed)
    channels, filters = draw.choice([1, 2, 3, 4, 9, 20, 35]), draw.choice([1, 7, 16, 20, 32, 50, 70])
    kernel, stride, padding, dilation = (
        (draw.randint(least, most), draw.randint(least, most)) for least, most in [(1, 5), (1, 3), (0, 3), (1, 2)]
    )
    sides = [(k - 1) * d + draw.choice([1, 2, 9, 60]) for k, d in zip(kernel, dilation, strict=True)]
    groups = channels if seed % 6 == 0 else 1
    filters = channels if groups > 1 else filters
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    image, weight = (draw.choice([1, 3]), channels, *sides), (filters, channels // groups, *kernel)
    check(lambda x, w, b: F.conv2d(x.sin(), w, b, **options) * 2, [image, weight, (filters,)], 1 + seed % 3)
    image = (image[0], filters, sides[0] + 6, sides[1] + 6)
    check(lambda x, w, b: F.conv_transpose2d(x, w, b, **options) * 2, [image, weight, (channels,)], 1 + seed % 3)


def test_a_row_that_is_longer_than_a_band(strict):
    check(lambda x, w: F.conv1d(x, w, padding=4), [(2, 2, 3000), (24, 2, 9)], 2)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("inputs", "outputs"), [(8, 8), (16, 96), (100, 9), (35, 50), (128, 300)])
def test_weight_gradients_of_many_rows(inputs, outputs, threads, strict):
    check(F.linear, [(5003, inputs), (outputs, inputs)], threads)
    check(F.conv2d, [(3, inputs, 21, 23), (outputs, inputs, 1, 1)], threads)
