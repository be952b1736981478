"""Picks what the sparse modes send, for GPU tensors. The method and the results are csrc/codec/select.cpp's."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
_SAMPLE_HITS, _LEAST_STRIDE, _MARGIN = 128, 16, 4


@triton.jit
def collect(
    gradients: tl.tensor,
    residuals: tl.tensor,
    velocities: tl.tensor,
    cut: tl.tensor,
    found: tl.tensor,
    positions: tl.tensor,
    count: tl.int64,
    unscale: tl.float32,
    momentum: tl.float32,
    updates: tl.constexpr,
    has_velocity: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Appends, in any order, the positions whose magnitude's bits are at least the cut."""
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = index < count
    residual = tl.load(residuals + index, inside, other=0.0)
    if updates:
        step = tl.load(gradients + index, inside, other=0.0) * unscale
        if has_velocity:
            step += momentum * tl.load(velocities + index, inside, other=0.0)
            tl.store(velocities + index, step, inside)
        residual += step
        tl.store(residuals + index, residual, inside)
    hit = (residual.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >= tl.load(cut)
    ones = hit.to(tl.int32)
    first = tl.atomic_add(found, tl.sum(ones).to(tl.int64))
    tl.store(positions + first + tl.cumsum(ones, 0) - 1, index, hit)


def _magnitudes(values: Tensor) -> Tensor:
    return values.view(torch.int32) & 0x7FFFFFFF


def select(
    gradient: Tensor,
    residual: Tensor,
    velocity: Tensor | None,
    unscale: float,
    momentum: float,
    least: float,
    most: int,
) -> tuple[Tensor, Tensor]:
    """As `torch_singa_distributed._select.select`."""
    count = len(gradient)
    floor = _magnitudes(gradient.new_full((1,), least)).clamp(min=1)
    positions = gradient.new_empty(count, dtype=torch.int64)

    def above(cut: Tensor, updates: bool) -> Tensor:
        found = positions.new_zeros(1)
        tensors = (gradient, residual, residual if velocity is None else velocity, cut, found, positions)
        collect[(triton.cdiv(count, BLOCK),)](*tensors, count, unscale, momentum, updates, velocity is not None, BLOCK)
        return positions[: int(found)]

    stride = max(_LEAST_STRIDE, most // _SAMPLE_HITS) | 1  # odd, to stay off any one column of a matrix
    rank = int(most / stride + _MARGIN * math.sqrt(most / stride)) + 1
    cut = floor
    if most < count and rank < count // stride:
        sample = residual[::stride] + gradient[::stride] * unscale
        if velocity is not None:
            sample += momentum * velocity[::stride]
        cut = floor.maximum(_magnitudes(sample).kthvalue(len(sample) + 1 - rank).values)
    chosen = above(cut, updates=True)
    if cut is not floor and len(chosen) < most:
        chosen = above(floor, updates=False)
    chosen = chosen.sort().values
    if len(chosen) > most:
        chosen = chosen[_magnitudes(residual[chosen]).argsort(descending=True, stable=True)[:most].sort().values]
    values = residual[chosen]
    for kept in (residual,) if velocity is None else (residual, velocity):
        kept.index_fill_(0, chosen, 0)
    return chosen, values
