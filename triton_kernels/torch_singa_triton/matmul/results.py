"""How a product's tiles become its result: the sum over a split depth (split-K), the bias and the epilogue."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_singa_triton.elementwise.epilogue import Epilogue
from torch_singa_triton.ir.task import Target
from torch_singa_triton.launch.launches import Argument, Count, Launches, Pointer
from torch_singa_triton.matmul.indices import widened
from torch_singa_triton.matmul.tiling import ceil_div

# One step of _add_splits, as its splits, rows and columns. A small result has many splits, and needs many blocks.
_LARGE_RESULT_TILE, _SMALL_RESULT_TILE = (4, 8, 64), (32, 1, 64)
_LEAST_LARGE_RESULT = 1 << 17


@triton.jit
def store(
    result: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, band: tl.tuple, operands: tl.tuple
) -> None:
    """The `finish` of a product that has no epilogue."""
    tl.store(operands[0] + (rows * operands[1] + columns), result, mask)


@triton.jit
def finish_in_slices(
    result: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    band: tl.tensor,
    first: tl.tensor,
    group_columns: tl.tuple,
    bias: tl.tensor,
    operands: tl.tuple,
    finish: tl.constexpr,
    slices: tl.constexpr,
) -> None:
    """Adds the bias and calls `finish`, on `slices` ranges of columns in turn, which needs fewer registers.

    The tile starts at column `first` of its group. `group_columns` has that group's first column and their count.
    """
    height: tl.constexpr = result.shape[0]
    width: tl.constexpr = result.shape[1]
    if slices > 1:
        low, high = tl.split(tl.permute(tl.reshape(result, (height, 2, width // 2)), (0, 2, 1)))
        finish_in_slices(low, rows, has_row, band, first, group_columns, bias, operands, finish, slices // 2)
        first += width // 2
        finish_in_slices(high, rows, has_row, band, first, group_columns, bias, operands, finish, slices // 2)
    else:
        within = first + tl.arange(0, width)[None, :]
        columns, has_column = within + group_columns[0], within < group_columns[1]
        if bias is not None:
            result += tl.load(bias + columns, has_column)
        finish(result, rows, columns, has_row & has_column, (band, has_column), operands)


@triton.jit
def _add_splits(
    parts: tl.tensor,
    splits: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    bias: tl.tensor,
    operands: tl.tuple,
    finish: tl.constexpr,
    tile: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    index = widened(tl.program_id(0), wide)
    column_tiles = (column_count + tile[2] - 1) // tile[2]
    rows = index // column_tiles * tile[1] + tl.arange(0, tile[1])[:, None]
    columns = index % column_tiles * tile[2] + tl.arange(0, tile[2])[None, :]
    mask = (rows < row_count) & (columns < column_count)
    sums = tl.full((tile[0], tile[1], tile[2]), 0, tl.float32)
    for first in range(0, splits, tile[0]):
        split = first + tl.arange(0, tile[0])[:, None, None]
        offsets = (split * row_count + rows[None, :, :]) * column_count + columns[None, :, :]
        sums += tl.load(parts + offsets, mask[None, :, :] & (split < splits), 0.0)
    result = tl.sum(sums, 0)
    if bias is not None:
        result += tl.load(bias + columns, columns < column_count)
    finish(result, rows, columns, mask, (index // column_tiles, columns < column_count), operands)


class Result(NamedTuple):
    """The task's first output, as a contiguous matrix."""

    rows: int
    columns: int
    takes_epilogue: bool = True


def fork(launches: Launches) -> Launches:
    """A copy, to which one candidate adds its own launches."""
    return Launches(launches.task, list(launches.launches), list(launches.scratch_bytes))


def bias_of(launches: Launches) -> Pointer | None:
    return launches.input(2) if len(launches.task.inputs) - launches.task.epilogue_inputs > 2 else None


def launch_split(
    launches: Launches,
    target: Target,
    result: Result,
    splits: int,
    kernel: Any,
    tiles: int,
    bands: int,
    *arguments: Argument,
    **constants: Any,
) -> Launches:
    """A candidate that goes on with a product's kernel, whose last arguments are `splits`, the bias and `operands`.

    With several splits, each writes its own rows of scratch memory, and a second launch adds them and finishes.
    """
    launches, wide, bias = fork(launches), launches.task.wide, bias_of(launches)
    tile = _SMALL_RESULT_TILE if result.rows * result.columns < _LEAST_LARGE_RESULT else _LARGE_RESULT_TILE
    bands = bands if splits == 1 else ceil_div(result.rows, tile[1])
    epilogue = Epilogue(launches, bands) if result.takes_epilogue else None
    finish, operands = (
        (epilogue.finish, epilogue.operands) if epilogue else (store, (launches.output(0), result.columns))
    )
    if splits == 1:
        launches.add(kernel, (tiles,), *arguments, splits, bias, operands, finish=finish, wide=wide, **constants)
    else:
        parts = launches.scratch("float32", splits * result.rows * result.columns)
        last = Count(splits), None, (parts, result.columns)
        launches.add(kernel, (tiles * splits,), *arguments, *last, finish=store, wide=wide, **constants)
        adding = parts, Count(splits), Count(result.rows), result.columns, bias, operands
        grid = (bands * ceil_div(result.columns, tile[2]),)
        launches.add(_add_splits, grid, *adding, finish=finish, tile=tile, wide=wide)
    if epilogue:
        epilogue.add_bands(target)
    return launches
