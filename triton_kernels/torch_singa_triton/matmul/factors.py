"""The factors of a matrix product, and the copy that repacks one which could only be loaded slowly."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from torch_singa_triton.ir.task import DTYPES, Target
from torch_singa_triton.launch.launches import Launches, Pointer
from torch_singa_triton.matmul.indices import known_multiple, widened
from torch_singa_triton.matmul.tf32 import rounded
from torch_singa_triton.matmul.tiling import VECTOR_BYTES, Product, ceil_div

EITHER_DIMENSION = -1, -2
_LEAST_REPACKED_MULTIPLICATIONS = 1 << 26  # a smaller product takes no longer than the copy's launch
_MOST_REPACKED_BYTES = 1 << 30  # it bounds the memory that speed may cost, and keeps offsets in 32 bits
_COPIED_ELEMENTS, _COPIED_SIDES = 4096, (4, 16, 64)  # few shapes of a tile, so few kernels


@triton.jit
def _copy(
    source: tl.tensor,
    copy: tl.tensor,
    outer: tl.tuple,
    across: tl.tuple,
    along: tl.tuple,
    tile: tl.constexpr,
    vector: tl.constexpr,
    rounds: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """`across` and each of `outer` describe a dimension: its size, the source's stride and the copy's stride."""
    length, stride, padded_length = along
    index = widened(tl.program_id(0), wide)
    row_tiles, column_tiles = (across[0] + tile[0] - 1) // tile[0], (padded_length + tile[1] - 1) // tile[1]
    columns = index % column_tiles * tile[1] + tl.arange(0, tile[1])[None, :]
    rows = index // column_tiles % row_tiles * tile[0] + tl.arange(0, tile[0])[:, None]
    index = index // column_tiles // row_tiles
    for d in tl.static_range(len(outer)):
        source += index % outer[d][0] * outer[d][1]
        copy += index % outer[d][0] * known_multiple(outer[d][2], vector)
        index //= outer[d][0]
    values = tl.load(source + rows * across[1] + columns * stride, (rows < across[0]) & (columns < length), 0.0)
    mask = (rows < across[0]) & (columns < known_multiple(padded_length, vector))
    tl.store(copy + rows * known_multiple(across[2], vector) + columns, rounded(values, rounds), mask)


class Factor(NamedTuple):
    """An operand of a product. Its last two dimensions are the result's rows or columns, and (part of) the depth."""

    pointer: Pointer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    is_rounded: bool = False  # to TF32

    @classmethod
    def of(cls, pointer: Pointer, sizes: Sequence[int], strides: Sequence[int]) -> "Factor":
        return cls(pointer, tuple(sizes), tuple(s if size > 1 else 0 for size, s in zip(sizes, strides, strict=True)))

    @property
    def full_vector(self) -> int:
        return VECTOR_BYTES // DTYPES[self.pointer.dtype][1]

    def vector(self, dimension: int) -> int:
        """How many elements along the dimension one aligned load can take."""
        others = list(self.strides)
        if others.pop(dimension) != 1:
            return 1
        return math.gcd(self.full_vector, self.sizes[dimension], *others)

    def vectors(self) -> tuple[int, int]:
        return self.vector(-2), self.vector(-1)


def fast_dimensions(product: Product, target: Target, is_right: bool) -> tuple[int, ...]:
    """The dimensions of a Factor along which tl.dot wants it contiguous, the better one first."""
    if product.wants_contiguous_depth(target):
        return (-1,)
    if is_right and not product.uses_tensor_cores:
        return (-2,)  # shared memory is then not swizzled, and the threads of a warp would read from one bank
    return EITHER_DIMENSION


def roundings(product: Product, *factors: Factor) -> tuple[bool, ...]:
    """Which of the factors the product's kernel must round."""
    return tuple(product.precision == "tf32" and not factor.is_rounded for factor in factors)


def wants_rounded_copy(product: Product, target: Target, right: Factor) -> bool:
    """wgmma reads its right factor from shared memory, so rounding it on the way would stall the loads."""
    return product.wants_contiguous_depth(target) and not right.is_rounded


def repays_repacking(product: Product, factor: Factor, least_uses: int) -> bool:
    outer = zip(factor.sizes[:-2], factor.strides, strict=False)
    elements = math.prod(size for size, stride in outer if stride) * math.prod(factor.sizes[-2:])
    worthwhile = product.multiplications >= max(_LEAST_REPACKED_MULTIPLICATIONS, elements * least_uses)
    return worthwhile and elements * product.item_bytes <= _MOST_REPACKED_BYTES


def repack(launches: Launches, factor: Factor, dimension: int, length: int) -> Factor:
    """A dense copy with that dimension innermost, and padded with zeros to `length`. A stride of zero stays zero."""
    dimension %= len(factor.sizes)
    sizes, strides = list(factor.sizes), [0] * len(factor.sizes)
    sizes[dimension], strides[dimension], count = length, 1, length
    others: list[tuple[int, int, int]] = []
    for d in sorted(range(len(sizes)), key=factor.strides.__getitem__):
        if d == dimension or factor.strides[d] == 0:
            continue
        if others and others[-1][0] * others[-1][1] == factor.strides[d]:
            others[-1] = (others[-1][0] * sizes[d], *others[-1][1:])
        else:
            others.append((sizes[d], factor.strides[d], count))
        strides[d] = count
        count *= sizes[d]
    across, *outer = others or [(1, 0, 0)]
    width = next((side for side in _COPIED_SIDES if side >= length), _COPIED_SIDES[-1])
    height = next((side for side in _COPIED_SIDES if side >= across[0]), _COPIED_ELEMENTS // width)
    blocks = ceil_div(length, width) * ceil_div(across[0], height) * math.prod(size for size, _, _ in outer)
    copy = launches.scratch(factor.pointer.dtype, count)
    along = factor.sizes[dimension], factor.strides[dimension], length
    arguments, vector = (factor.pointer, copy, tuple(outer), across, along), math.gcd(length, factor.full_vector)
    rounds = launches.task.tf32 and factor.pointer.dtype == "float32"
    tile, wide = (height, width), launches.task.wide
    launches.add(_copy, (blocks,), *arguments, warps=8, tile=tile, vector=vector, rounds=rounds, wide=wide)
    return Factor(copy, tuple(sizes), tuple(strides), rounds)
