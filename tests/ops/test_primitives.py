"""Each row of csrc/graph/ir/ops.h has a recorder, and a case that checks its kernel."""

import torch
import torch.nn.functional as F
from op_cases import CASES, LARGE_CASES
from support import randn, with_settings
from torch.utils._pytree import tree_leaves

from torch_singa._extension import native


def run(case):
    arguments = [torch.randn(sizes).to("singa").requires_grad_() for sizes in case.sizes]
    results = tree_leaves(case.function(*arguments))
    if smooth := [result.sum() for result in results if result.requires_grad]:
        sum(smooth).backward()
    torch.singa.synchronize()


def run_those_with_tests_of_their_own():
    """See test_rng.py, test_quantized_products.py, test_split_rows.py and test_caches_of_keys.py."""
    torch.rand(3, device="singa").cpu()
    torch._grouped_mm(randn(8, 8), randn(2, 8, 8), torch.tensor([3, 8], dtype=torch.int32, device="singa")).cpu()
    codes, scales = randn(8, 2, 32).char(), randn(8, 2, 1)
    torch.singa.synchronize()
    F.linear(randn(1, 64), (codes.float() * scales).flatten(1)).cpu()
    with with_settings(any_size=True):
        weight, labels = randn(301, 8).requires_grad_(), torch.arange(23, device="singa")
        F.cross_entropy(F.linear(randn(23, 8), weight), labels).backward()
        torch.singa.synchronize()
    with torch.no_grad():
        torch.cat([randn(1, 4, 20, 64), randn(1, 4, 1, 64)], 2).cpu()


def test_every_primitive_is_reached_by_a_case(strict):
    def run_all():
        for case in CASES + LARGE_CASES:
            run(case)
        run_those_with_tests_of_their_own()

    flushes = torch.singa.explain(run_all, html=None).flushes
    reached = {part for flush in flushes for kernel in flush["kernels"] for part in kernel["name"].split("+")}
    assert set(native.primitive_names()) - reached == set()
