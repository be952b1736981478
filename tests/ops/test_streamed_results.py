"""Results that are large enough to bypass the caches, with rows that begin and end inside cache lines."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, randn, with_settings

PROGRAMS = {
    "copy": lambda x: x.clone(),
    "chain": lambda x: (x * 2 + 1).relu(),
    "transpose": lambda x: x.t().contiguous(),
    "cat": lambda x: torch.cat([x[:, 1:], x * 2], 1),
    "with_a_sum": lambda x: (y := x.abs(), y.sum(1)),
    "every_other": lambda x: x[:, ::2] + x[:, :1027],
    "eye": lambda x: torch.eye(*x.shape, device=x.device),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], x[0], x[1]),
    "max_pool": lambda x: F.max_pool2d(x.flatten()[: 2**22].view(4, 16, 256, 256), 3, 2, 1, return_indices=True),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_like_the_cpu(program, strict):
    with with_settings(guard_bytes=True):
        assert_like_cpu(lambda device: program(randn(2051, 2053, device=device)))


def test_max_pool_fetches_no_further_ahead_than_the_image_is_large(strict):
    assert_like_cpu(lambda device: F.max_pool2d(randn(64, 64, 8, 8, device=device), 2, 2**24))
