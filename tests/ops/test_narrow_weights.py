"""Products that read bytes or 16-bit floats through a widening cast, and the int8 ops that are made of them."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, randn

SHAPES = [(1, 64, 48), (1, 1, 1), (3, 1061, 203), (4, 70, 1), (5, 2100, 67), (70, 130, 203)]
CASTS = [
    (torch.int8, torch.float32),
    (torch.uint8, torch.float32),
    (torch.int8, torch.bfloat16),
    (torch.int8, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.float32),
]


def codes(*sizes, dtype=torch.int8):
    return torch.randint(-128, 128, sizes).to(dtype)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("narrow", "wide"), CASTS, ids=str)
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_a_product_reads_the_narrow_weight(rows, depth, columns, narrow, wide, is_transposed, strict):
    x = torch.randint(-2, 3, (rows, depth)).to(wide)  # so that every sum is exact
    weight = codes(columns, depth, dtype=narrow).t() if is_transposed else codes(depth, columns, dtype=narrow)
    left, right = x.to("singa"), weight.to("singa")
    report = torch.singa.explain(lambda: left @ right.to(wide), html=None)
    assert_same(report.result, (x.double() @ weight.double()).to(wide), rtol=0, atol=0)
    assert report.kernels_launched == 1


@pytest.mark.parametrize("through", [torch.bfloat16, torch.bool, torch.int8])
def test_a_cast_that_rounds_stays(through):
    assert_like_cpu(lambda d: randn(3, 40, device=d) @ (randn(40, 9, device=d) * 9).half().to(through).float())


def test_no_window_ends_between_a_cast_and_its_product():
    x, weights = randn(1, 512) / 99, [codes(512, 512).to("singa") for _ in range(40)]
    torch.singa.synchronize()
    torch.singa.reset_peak_memory_stats()
    before = torch.singa.memory_allocated()
    for weight in weights:
        x = F.linear(x, weight.float()).tanh()
    x.cpu()
    assert torch.singa.max_memory_allocated() - before < weights[0].nbytes


@pytest.mark.parametrize(("rows", "depth", "columns"), [*SHAPES, (2, 5000, 3)])
def test_int_mm_is_exact(rows, depth, columns, strict):
    a, b = codes(rows, depth), codes(columns, depth).t()
    a[0], b[:, 0] = -128, -128
    a[0, 0] = b[0, 0] = 1  # so that the largest sum is odd
    assert_same(torch._int_mm(a.to("singa"), b.to("singa")), (a.long() @ b.long()).int())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 9])
def test_weight_int8pack_mm(rows, dtype, strict):
    x, weight, scales = torch.randn(rows, 96).to(dtype), codes(40, 96), torch.rand(40).to(dtype)
    result = torch._weight_int8pack_mm(x.to("singa"), weight.to("singa"), scales.to("singa"))
    expected = F.linear(x.double(), weight.double()) * scales.double()
    assert_same(result, expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_static_cache_is_written_with_no_fallback(dtype, strict):
    def write(device):
        cache, states = randn(2, 3, 9, 8, device=device).to(dtype), randn(2, 2, 3, 8, device=device).to(dtype)
        positions = torch.tensor([7, 2]).to(device)
        copy = cache.index_copy(2, positions - 1, states.transpose(1, 2))
        assert cache.index_copy_(2, positions, states.transpose(1, 2)) is cache
        return cache, copy

    assert_like_cpu(write, rtol=0, atol=0)
