"""Rounding to narrow types and back, and products of bytes."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_singa.onnx._ops.dtypes import cast, dtype_of, widened
from torch_singa.onnx._ops.table import checked_axis, op

_EXACT_DEPTH = 256  # float32 holds any sum of this many products of two bytes


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole tensor, for each slice or for each block, in a shape that broadcasts."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = checked_axis(axis, x.dim())
    if block_size:
        return parameter.index_select(axis, torch.arange(x.shape[axis], device=x.device) // block_size)
    return parameter.reshape(x.shape[axis], *[1] * (x.dim() - 1 - axis))


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else torch.uint8 if zero is None else zero.dtype
    real = dtype_of(precision) if precision else scale.dtype if scale.is_floating_point() else torch.float64
    steps = widened(x.to(real) / _spread(scale.to(real), x, axis, block_size))
    steps = steps if dtype.is_floating_point else steps.round()
    if zero is not None:
        steps = steps + _spread(zero.float(), x, axis, block_size)
    if dtype.is_floating_point:
        return cast(steps, to=dtype, saturate=saturate)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@op("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size)).to(dtype_of(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, most = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(most == least, 1, (most - least) / 255)
    zero = (-least / scale).clamp(0, 255).round().to(torch.uint8)
    return quantize(x, scale, zero), scale, zero


@op("MatMulInteger")
def multiply_bytes(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    """The zero point of `b` is taken out afterwards, so that the kernel reads a weight's own bytes."""
    if b.dim() == 1:
        return multiply_bytes(a, b[:, None], a_zero, b_zero)[..., 0]
    left = a.float()
    if a_zero is not None:
        left = left - (a_zero[:, None] if a_zero.dim() == 1 and a.dim() > 1 else a_zero)
    with torch.autocast(a.device.type, enabled=False):
        pairs = zip(left.split(_EXACT_DEPTH, -1), b.split(_EXACT_DEPTH, -2), strict=True)
        first, *rest = [(rows @ columns.float()).int() for rows, columns in pairs]
    product = sum(rest, first)
    return product if b_zero is None else product - left.int().sum(-1, keepdim=True).int() * b_zero.int()


def _unpacked(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


@op("com.microsoft.MatMulNBits")
def multiply_blocks(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: Literal[4, 8] = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` allows a runtime to quantize `x` too, which this never does."""
    if groups is not None:
        raise NotImplementedError("MatMulNBits with g_idx is not supported.")
    blocks = -(-k // block_size)
    scales, codes = scales.reshape(n, blocks), codes.reshape(n, blocks, block_size * bits // 8)
    if zeros is None:
        zeros = scales.new_full((), 2 ** (bits - 1)).expand(n, blocks)
    elif zeros.dtype == torch.uint8:
        zeros = _unpacked(zeros.reshape(n, -1), bits)[:, :blocks]
    zeros = zeros.reshape(n, blocks)
    rows = x.reshape(-1, k)
    rows = F.pad(rows, (0, -k % block_size)) if k % block_size else rows
    if (
        bits == 4
        and x.device.type == "singa"
        and not (torch.is_grad_enabled() and (x.requires_grad or scales.requires_grad))
    ):
        product = torch.ops.aten._weight_int4pack_mm_with_scales_and_zeros(rows, codes, block_size, scales.T, zeros.T)
    else:
        weight = (_unpacked(codes, bits).to(x.dtype) - zeros[..., None].to(x.dtype)) * scales[..., None]
        product = rows @ weight.flatten(1).T
    product = product.reshape(*x.shape[:-1], n)
    return product if bias is None else product + bias
