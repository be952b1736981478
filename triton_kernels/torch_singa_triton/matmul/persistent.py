"""The Hopper form of a matrix product. The tensor memory accelerator (TMA) loads the factors, and gives zeros outside.

There is one block for each multiprocessor, which takes tile after tile, so that the loads for one tile are under way
while the last is being stored.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from torch_singa_triton.ir.task import Target
from torch_singa_triton.launch.launches import Count, Launches
from torch_singa_triton.matmul.factors import Factor
from torch_singa_triton.matmul.indices import locate_tile
from torch_singa_triton.matmul.results import Result, finish_in_slices, launch_split
from torch_singa_triton.matmul.tiling import Product, Tile, ceil_div

# Three stages leave shared memory for the tile that is on its way out.
_TILES = Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4)
_LEAST_STEPS = 4  # along the depth. With fewer, the stores take the time.


@triton.jit
def _described(
    factor: tl.tuple, lines: tl.tensor, depth: tl.tensor, side: tl.constexpr, step: tl.constexpr, across: tl.constexpr
) -> tl.tensor_descriptor:
    """`across` says that the factor is contiguous along its lines, and not along the depth."""
    if across:
        return tl.make_tensor_descriptor(factor[0], [depth, lines], [factor[1], 1], [step, side])
    else:
        return tl.make_tensor_descriptor(factor[0], [lines, depth], [factor[1], 1], [side, step])


@triton.jit
def multiply_persistently(
    left: tl.tuple,
    right: tl.tuple,
    sizes: tl.tuple,
    splits: tl.tensor,
    bias: tl.tensor,
    operands: tl.tuple,
    finish: tl.constexpr,
    tile: tl.constexpr,
    slices: tl.constexpr,
    across: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    row_count, column_count, depth = sizes
    left_tiles = _described(left, row_count, depth, tile[0], tile[2], across[0])
    right_tiles = _described(right, column_count, depth, tile[1], tile[2], across[1])
    row_tiles, column_tiles = tl.cdiv(row_count, tile[0]), tl.cdiv(column_count, tile[1])
    for index in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        _, row_tile, column_tile = locate_tile(index, row_tiles, column_tiles)
        row, column = row_tile * tile[0], column_tile * tile[1]
        result = tl.full((tile[0], tile[1]), 0, tl.float32)
        for step in range(tl.cdiv(depth, tile[2])):
            start = step * tile[2]
            a = left_tiles.load([start, row]).T if across[0] else left_tiles.load([row, start])
            b = right_tiles.load([start, column]) if across[1] else right_tiles.load([column, start]).T
            result = tl.dot(a, b, result)
        rows = row + tl.arange(0, tile[0])[:, None]
        finish_in_slices(
            result, rows, rows < row_count, row_tile, column, (0, column_count), bias, operands, finish, slices
        )


def _pitch(launches: Launches, factor: Factor) -> int:
    """The stride between its contiguous lines, or zero if TMA cannot load it."""
    unit, pitch = sorted(factor.strides[1:])
    is_aligned = pitch % factor.full_vector == 0 and factor.pointer.operand not in launches.task.misaligned
    return pitch if unit == 1 and is_aligned else 0


def candidates(
    launches: Launches, target: Target, product: Product, left: Factor, right: Factor, result: Result
) -> Iterator[Launches]:
    if target.capability != 90 or product.item_bytes != 2 or product.batch > 1 or launches.task.wide:
        return
    factors = [(factor.pointer, _pitch(launches, factor)) for factor in (left, right)]
    if not all(pitch for _, pitch in factors):
        return
    for tile in _TILES:
        if product.tile_count(tile) < target.multiprocessors or product.depth < _LEAST_STEPS * tile.depth:
            continue
        yield launch_split(
            launches,
            target,
            result,
            1,
            multiply_persistently,
            target.multiprocessors,
            ceil_div(product.rows, tile.rows),
            *factors,
            (Count(product.rows), product.columns, Count(product.depth)),
            tile=tile.shape,
            slices=product.slices(tile),
            across=tuple(factor.strides[-1] != 1 for factor in (left, right)),
            warps=tile.warps,
            stages=tile.stages,
        )
