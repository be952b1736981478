"""Matrix products, of factors with any strides.

A block sums one tile over the depth, or over one split of it when tiles are too few to fill the GPU. A second kernel
then adds the splits in a fixed order. A large product first copies a factor that it could only load slowly.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from torch_singa_triton.ir.task import Target, Task
from torch_singa_triton.launch.launches import Count, Launches
from torch_singa_triton.matmul import persistent
from torch_singa_triton.matmul.factors import (
    EITHER_DIMENSION,
    Factor,
    fast_dimensions,
    repack,
    repays_repacking,
    roundings,
    wants_rounded_copy,
)
from torch_singa_triton.matmul.indices import known_multiple, locate_tile, steps_of_split, widened
from torch_singa_triton.matmul.results import Result, finish_in_slices, launch_split
from torch_singa_triton.matmul.tf32 import rounded
from torch_singa_triton.matmul.tiling import Product, Tile, ceil_div, dot_tiles, padded, power_of_two_from, tilings

_MOST_THIN_ROWS = 4  # without tensor cores, so few are not worth padding to tl.dot's 16
_THIN_SUMS = 4096  # 32 for each thread
_THIN_SIDES = 4, 64  # of the long factor, if it is contiguous along the depth and if not
# With so many uses of each element, copying a factor takes about twice as long as the product at its best.
_LEAST_TENSOR_CORE_USES, _LEAST_FMA_USES = 256, 32
_MOST_FLIPPED_ROWS = 128  # beyond this, a copy of the right factor is cheap beside the product


@triton.jit
def _load(factor: tl.tuple, item: tl.tensor, lines: tl.tensor, depths: tl.tensor, vectors: tl.constexpr) -> tl.tensor:
    pointer, sizes, strides = factor
    pointer += item * known_multiple(strides[0], vectors[0] * vectors[1])
    offsets = lines * known_multiple(strides[1], vectors[1]) + depths * known_multiple(strides[2], vectors[0])
    mask = (lines < known_multiple(sizes[0], vectors[0])) & (depths < known_multiple(sizes[1], vectors[1]))
    return tl.load(pointer + offsets, mask, 0.0)


@triton.jit
def _multiply(
    left: tl.tuple,
    right: tl.tuple,
    sizes: tl.tuple,
    splits: tl.tensor,
    bias: tl.tensor,
    operands: tl.tuple,
    finish: tl.constexpr,
    tile: tl.constexpr,
    slices: tl.constexpr,
    left_vectors: tl.constexpr,
    right_vectors: tl.constexpr,
    method: tl.constexpr,
    rounds: tl.constexpr,
    overhangs: tl.constexpr,
    flipped: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """`method` is tl.dot's precision, or "thin" for a sum in registers. If `flipped`, the result is the transpose.

    If a factor `overhangs`, its loads reach past the depth, and what they bring from there is replaced by zeros.
    """
    batch, row_count, column_count, depth = sizes
    row_tiles, column_tiles = (row_count + tile[0] - 1) // tile[0], (column_count + tile[1] - 1) // tile[1]
    matrix, row_tile, column_tile = locate_tile(widened(tl.program_id(0), wide), row_tiles, column_tiles)
    item = matrix % batch
    rows = row_tile * tile[0] + tl.arange(0, tile[0])
    columns = column_tile * tile[1] + tl.arange(0, tile[1])
    first, last = steps_of_split(matrix // batch, splits, depth, tile[2])
    within_step = widened(tl.arange(0, tile[2]), wide)
    if method == "thin":
        sums = tl.full((tile[0], tile[1], tile[2]), 0, tl.float32)
        for step in range(first, last):
            # Loaded in two dimensions, the factors would pass through shared memory.
            depths = (step * tile[2] + within_step)[None, None, :]
            a = _load(left, item, rows[:, None, None], depths, left_vectors)
            b = _load(right, item, columns[None, :, None], depths, right_vectors)
            a, b = tl.broadcast(a.to(tl.float32), b.to(tl.float32))
            sums = tl.fma(a, b, sums)
        result = tl.sum(sums, 2)
    else:
        result = tl.full((tile[0], tile[1]), 0, tl.float32)
        whole = tl.minimum(last, depth // tile[2]) if overhangs else last
        for step in range(first, whole):
            depths = step * tile[2] + within_step
            a = _load(left, item, rows[:, None], depths[None, :], left_vectors)
            b = _load(right, item, columns[None, :], depths[:, None], right_vectors)
            result = tl.dot(rounded(a, rounds[0]), rounded(b, rounds[1]), result, input_precision=method)
        if overhangs:  # noqa: SIM102
            if (first <= whole) & (whole < last):
                depths = whole * tile[2] + within_step
                a = _load(left, item, rows[:, None], depths[None, :], left_vectors)
                b = _load(right, item, columns[None, :], depths[:, None], right_vectors)
                a = tl.where(depths[None, :] < depth, a, 0.0).to(a.dtype)
                b = tl.where(depths[:, None] < depth, b, 0.0).to(b.dtype)
                result = tl.dot(rounded(a, rounds[0]), rounded(b, rounds[1]), result, input_precision=method)
    first_column, band = column_tile * tile[1], matrix * row_tiles + row_tile
    if flipped:
        result, rows, first_column = tl.trans(result), columns, row_tile * tile[0]
        band = matrix * column_tiles + column_tile
    height, width = sizes[1 + flipped], sizes[2 - flipped]
    rows = rows[:, None]
    rows, has_row = matrix * height + rows, rows < height
    finish_in_slices(result, rows, has_row, band, first_column, (0, width), bias, operands, finish, slices)


def lower(task: Task, target: Target) -> Iterator[Launches]:
    launches = Launches(task)
    a, b = ((view.sizes, view.strides) for view in task.inputs[:2])
    (batch, rows, depth), left_strides = (1, *a[0])[-3:], (0, *a[1])[-3:]
    columns, (item_stride, depth_stride, column_stride) = b[0][-1], (0, *b[1])[-3:]
    left = Factor.of(launches.input(0), (batch, rows, depth), left_strides)
    right = Factor.of(launches.input(1), (batch, columns, depth), (item_stride, column_stride, depth_stride))
    return multiply(launches, target, left, right, Result(batch * rows, columns))


def multiply(launches: Launches, target: Target, left: Factor, right: Factor, result: Result) -> Iterator[Launches]:
    """Candidates that each start with `launches`. The factors are [batch, rows, depth] and [batch, columns, depth]."""
    product = Product.of(launches.task, left.sizes[0], left.sizes[1], right.sizes[1], left.sizes[2])
    thin = min(product.rows, product.columns) <= (1 if product.uses_tensor_cores else _MOST_THIN_ROWS)
    flipped = not thin and _suits_flipping(product, right)
    if flipped:
        left, right, product = right, left, product._replace(rows=product.columns, columns=product.rows)
    overhangs = False
    if thin:
        tiles = [_thin_tile(product, left, right)]
    else:
        left, right = (_in_whole_vectors(launches.task, factor) for factor in (left, right))
        overhangs = max(left.sizes[-1], right.sizes[-1]) > product.depth
        wanted = [fast_dimensions(product, target, is_right) for is_right in (False, True)]
        stuck = any(factor.strides[-1] != 1 and not _repays(product, factor) for factor in (left, right))
        if stuck and product.wants_contiguous_depth(target):
            wanted = [EITHER_DIMENSION] * 2  # transposing one factor alone gains nothing
        left, right = _made_fast(launches, product, left, wanted[0]), _made_fast(launches, product, right, wanted[1])
        if wants_rounded_copy(product, target, right) and wanted[1] == (-1,) and _repays(product, right):
            right = repack(launches, right, -1, padded(right.sizes[-1], right.full_vector))
        tiles = dot_tiles(product, target, left.vectors(), right.vectors())

    # The kernel knows the widths of its loads from the vectors. Only the result's width matters to its stores.
    sizes = [size if place == 2 - flipped else Count(size) for place, size in enumerate(product[1:4], 1)]
    factors = [(each.pointer, tuple(map(Count, each.sizes[1:])), each.strides) for each in (left, right)]
    for tile, splits in tilings(product, target, tiles):
        yield launch_split(
            launches,
            target,
            result,
            splits,
            _multiply,
            product.tile_count(tile),
            product.batch * (ceil_div(product.columns, tile.columns) if flipped else ceil_div(product.rows, tile.rows)),
            *factors,
            (product.batch, *sizes),
            tile=tile.shape,
            slices=1 if thin else product.slices(tile),
            left_vectors=left.vectors(),
            right_vectors=right.vectors(),
            method="thin" if thin else product.precision,
            rounds=roundings(product, left, right),
            overhangs=overhangs,
            flipped=flipped,
            warps=tile.warps,
            stages=tile.stages,
        )
    if not thin and not flipped:
        yield from persistent.candidates(launches, target, product, left, right, result)


def _in_whole_vectors(task: Task, factor: Factor) -> Factor:
    """If its lines begin on a vector's boundary, each is read to the end of its last vector, which cannot fault."""
    for dimension in EITHER_DIMENSION:
        sizes = list(factor.sizes)
        sizes[dimension] = padded(sizes[dimension], factor.full_vector)
        longer = factor._replace(sizes=tuple(sizes))
        if longer.vector(dimension) == factor.full_vector and factor.pointer.operand not in task.misaligned:
            return longer
    return factor


def _suits_flipping(product: Product, right: Factor) -> bool:
    """True for a short batch times nn.Linear's weight. As the left factor, that weight needs no repacking."""
    short = product.rows <= min(_MOST_FLIPPED_ROWS, product.columns // 2)
    return short and not product.uses_tensor_cores and right.strides[-1] == 1


def _repays(product: Product, factor: Factor) -> bool:
    return repays_repacking(product, factor, _LEAST_TENSOR_CORE_USES if product.uses_tensor_cores else _LEAST_FMA_USES)


def _made_fast(launches: Launches, product: Product, factor: Factor, dimensions: tuple[int, ...]) -> Factor:
    if any(factor.vector(d) == factor.full_vector for d in dimensions) or not _repays(product, factor):
        return factor
    dimension = next((d for d in dimensions if factor.strides[d] == 1), dimensions[0])
    return repack(launches, factor, dimension, padded(factor.sizes[dimension], factor.full_vector))


def _thin_tile(product: Product, left: Factor, right: Factor) -> Tile:
    few, many = sorted((product.rows, product.columns))
    long_factor = right if product.rows == few else left
    along_depth, across_depth = _THIN_SIDES
    few, shortest = power_of_two_from(few), along_depth if long_factor.strides[-1] == 1 else across_depth
    sums = _THIN_SUMS * min(few, 2)
    depth = min(power_of_two_from(product.depth), sums // (few * min(shortest, power_of_two_from(many))))
    many = min(power_of_two_from(many), sums // (few * depth), across_depth * along_depth)
    return Tile(few, many, depth, 4, 1) if long_factor is right else Tile(many, few, depth, 4, 1)
