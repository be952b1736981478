"""Products with grouped weights of 4 and 8 bits, and those on the processor's dot-product instructions."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, assert_same, with_settings

aten = torch.ops.aten
ROWS = [1, 5, 17, 50]


@pytest.fixture(autouse=True)
def guard_bytes(strict):
    with with_settings(guard_bytes=True):
        yield


def whole(low, high, *sizes):
    """Small whole numbers, so that every sum is exact."""
    return torch.randint(low, high, sizes).float()


def on_device(*tensors):
    return [tensor.to("singa") for tensor in tensors]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("narrow", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("groups", "size"), [(1, 37), (3, 24), (19, 32)])
def test_an_expansion_by_groups_keeps_its_rounding(groups, size, wide, narrow, has_zeros, rows):
    def weight_of(codes, scales, zeros):
        return ((codes.to(wide) - zeros.to(wide) if has_zeros else codes.to(wide)) * scales).flatten(1)

    parts = whole(0, 256, 67, groups, size).long().to(narrow), whole(1, 8, 67, groups, 1).to(wide)
    parts += (whole(0, 256, 67, groups, 1).long().to(narrow),)
    x, bias = whole(-2, 3, rows, groups * size).to(wide), whole(-9, 9, 67).to(wide)
    left, shift, *moved = on_device(x, bias, *parts)
    report = torch.singa.explain(lambda: F.linear(left, weight_of(*moved), shift), html=None)
    assert_same(report.result, F.linear(x.double(), weight_of(*parts).double(), bias.double()).to(wide), rtol=0, atol=0)
    assert report.flushes[0]["kernels"][-1]["name"].startswith("quantized_matmul")


def test_scales_that_change_before_the_product_are_not_read_late():
    def program(device):
        codes, scales = whole(-8, 8, 9, 2, 8).char().to(device), whole(1, 8, 9, 2, 1).to(device)
        weight = (codes.float() * scales).flatten(1)
        scales.zero_()
        product = whole(-2, 3, 3, 16).to(device) @ weight.T
        del weight
        return product

    assert_like_cpu(program)


@pytest.mark.parametrize("rows", [0, *ROWS])
@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("op", ["cuda", "cpu", "with_zeros"])
def test_the_int4_ops(op, size, rows):
    codes, x = whole(0, 16, 128, 640).byte(), whole(-2, 3, rows, 640)
    scales, zeros = whole(1, 4, 640 // size, 128), whole(0, 16, 640 // size, 128)
    scale, zero = (part.T.repeat_interleave(size, 1) for part in (scales, zeros))
    left, pairs = on_device(x, torch.stack([scales, zeros], 2))
    weight = (codes - 8.0) * scale + zero
    if op == "cuda":
        packed = aten._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to("singa"), 8)
        result = aten._weight_int4pack_mm(left, packed, size, pairs)
    elif op == "cpu":
        packed = aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1).to("singa")
        with torch.singa.config(strict=torch.backends.cpu.get_cpu_capability().startswith("AVX")):
            result = aten._weight_int4pack_mm_for_cpu(left, packed, size, pairs)
    else:
        packed, *parts = on_device((codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32), scales, zeros.char())
        result = aten._weight_int4pack_mm_with_scales_and_zeros(left, packed, size, *parts)
        weight = (codes - zero) * scale
    assert_same(result, x @ weight.T, rtol=0, atol=0)


def test_an_int4_weight_of_the_wrong_size_is_refused():
    x, packed, pairs = on_device(torch.ones(1, 64), torch.ones(8, 4, dtype=torch.int32), torch.ones(2, 8, 2))
    with pytest.raises(RuntimeError, match="256 codes, a group size of 32"):
        aten._weight_int4pack_mm(x, packed, 32, pairs)


@pytest.mark.parametrize("transposes", [(False, False), (False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(5, 4, 2), (19, 1061, 67), (55, 4400, 131), (130, 68, 200)])
def test_dot_product_instructions_are_exact(rows, depth, columns, dtype, transposes):
    limit = 128 if dtype == torch.int8 else 4
    a, b = (
        (whole(-limit, limit, *sizes[::-1]).T if is_transposed else whole(-limit, limit, *sizes)).to(dtype)
        for sizes, is_transposed in zip([(rows, depth), (depth, columns)], transposes, strict=True)
    )
    left, right = on_device(a, b)
    for _ in range(4):  # the last two read a packed weight
        result = (torch._int_mm if dtype == torch.int8 else torch.mm)(left, right).cpu()
        assert_same(result, (a.double() @ b.double()).to(result.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ranks", [(2, 3), (2, 2), (3, 2), (3, 3)], ids=str)
def test_grouped_products(ranks, dtype):
    def program(device):
        a, b = (whole(-2, 3, *[4, 64, 64][-rank:]).to(device, dtype).requires_grad_() for rank in ranks)
        ends = None if ranks == (3, 3) else torch.tensor([8, 8, 56, 64], dtype=torch.int32, device=device)
        product = torch._grouped_mm(a, b, ends)
        return product, product.stride(), torch.autograd.grad(product, (a, b), product.detach().sign())

    assert_like_cpu(program)


def test_groups_whose_ends_decrease_are_refused():
    a, b, ends = on_device(torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor([5, 3], dtype=torch.int32))
    with pytest.raises(RuntimeError, match="must not decrease"):
        torch._grouped_mm(a, b, ends).cpu()
