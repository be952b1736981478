"""Strides that say more than a tensor's order in memory: zeros, and those along dimensions of size one."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, randn

FILLS = {
    "masked_fill_": lambda x, mask: x.masked_fill_(mask, -1),
    "masked_fill_ with a tensor": lambda x, mask: x.masked_fill_(mask, x.new_tensor(-1)),
    "mask subscript": lambda x, mask: x.index_put_((mask.expand(3, 4),), x.new_tensor(-1)),
    "index_fill_": lambda x, mask: x.index_fill_(1, mask.nonzero()[:, 0], -1),
    "threshold_": lambda x, _: F.threshold_(x, 0, -1),
}


@pytest.mark.filterwarnings("ignore:.*on expanded tensors is deprecated")
@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_ops_that_may_write_to_an_expanded_tensor(fill):
    def program(device):
        row = randn(1, 4, device=device)
        return fill(row.expand(3, 4), torch.arange(4, device=device) > 1), row

    assert_like_cpu(program)


OPS = {
    "product with a number": lambda x: x * 2,
    "subtraction from a number": lambda x: 1 - x,
    "comparison with a number": lambda x: x > 0,
    "where with a number": lambda x: torch.where(x > 0, x, 0),
    "sum with itself": lambda x: x + x,
    "sum with a bias": lambda x: x + x.new_ones(x.shape[1], 1, 1),
    "clamp": lambda x: x.clamp(0, 1),
    "relu": F.relu,
    "relu6": F.relu6,
    "group_norm": lambda x: F.group_norm(x, 1),
    "index": lambda x: x[torch.tensor([0], device=x.device)],
    "upsampling": lambda x: F.interpolate(x * 2, scale_factor=2),
}


@pytest.mark.parametrize("sizes", [(4, 6, 1, 1), (4, 1, 3, 3), (1, 6, 3, 3)], ids=str)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_channels_last_is_kept_where_the_cpu_keeps_it(op, sizes, strict):
    def program(device):
        result = op(randn(sizes, device=device).to(memory_format=torch.channels_last))
        return result, result.stride()

    assert_like_cpu(program)


def test_elementwise_results_have_the_cpus_strides(strict):
    choose = random.Random(0)

    def layout(sizes):
        """Broadcast, permuted, with gaps, or expanded."""
        own = [size if choose.random() < 0.7 else 1 for size in sizes[choose.choice([0, 0, 1, 2]) :]]
        strides, stride = [0] * len(own), 1
        for d in choose.sample(range(len(own)), len(own)):
            strides[d] = stride if choose.random() < 0.9 else 0
            stride *= own[d] * choose.choice([1, 1, 2])
        return own, strides

    for _ in range(1500):
        sizes = [choose.choice([1, 2, 3]) for _ in range(choose.randint(1, 5))]
        layouts = [layout(sizes) for _ in range(3)]
        if choose.random() < 0.2:
            layouts = layouts[:1] * 3

        def strides(device, layouts=layouts):
            a, b, c = (torch.empty_strided(*each, device=device) for each in layouts)
            return [result.stride() for result in (-a, a * 2, a > 0, a + b, a.addcmul(b, c))]

        assert strides("singa") == strides("cpu"), layouts
