"""The out= and in-place forms of csrc/aten/ops/out_forms.cpp."""

import pytest
import torch
from support import assert_like_cpu, randn
from torch.utils._pytree import tree_leaves, tree_map

CALLS = {
    "sum": lambda x, **out: torch.sum(x, 1, **out),
    "prod": lambda x, **out: torch.prod(x, 0, keepdim=True, **out),
    "max": lambda x, **out: torch.max(x, 1, **out),
    "argmin": lambda x, **out: torch.argmin(x, 0, **out),
    "std": lambda x, **out: torch.std(x, 1, **out),
    "cumsum": lambda x, **out: torch.cumsum(x, 1, **out),
    "topk": lambda x, **out: torch.topk(x, 2, **out),
    "cat": lambda x, **out: torch.cat([x, x * 2], 1, **out),
    "gather": lambda x, **out: torch.gather(x, 1, x.argsort(1), **out),
    "addmm": lambda x, **out: torch.addmm(x[0, :4], x, x.t(), **out),
    "remainder": lambda x, **out: torch.remainder(x, x[0], **out),
    "floor division": lambda x, **out: torch.div(x, x[0], rounding_mode="floor", **out),
}
OUTS = {
    "empty": lambda result: result.new_empty(0),
    "with gaps": lambda result: result.new_zeros(*result.shape, 2)[..., 1],
}


@pytest.mark.parametrize("make_out", OUTS.values(), ids=OUTS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_results_go_to_out(call, make_out, strict):
    def program(device):
        x = randn(4, 5, device=device)
        out = tree_map(make_out, call(x))
        returned = call(x, out=out if isinstance(out, torch.Tensor) else tuple(out))
        assert all(a is b for a, b in zip(tree_leaves(returned), tree_leaves(out), strict=True))
        return [(tensor, tensor.stride()) for tensor in tree_leaves(out)]

    assert_like_cpu(program)


def test_in_place_forms(strict):
    assert_like_cpu(lambda device: (x := randn(4, 4, device=device)).clone().t().cumsum_(0).tril_().addmm_(x, x))


def test_an_out_of_another_dtype_sets_the_dtype_of_a_sum():
    assert_like_cpu(
        lambda device: torch.sum(randn(9, 5, device=device) * 5, 0, out=torch.empty(5, dtype=torch.long, device=device))
    )
