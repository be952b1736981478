"""Chooses the tiles of a matrix product, and how many blocks share a tile's depth.

A rough count of clock cycles ranks them. It only has to put the best among the few that the engine times.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch_singa_triton.ir.task import DTYPES, Target, Task

VECTOR_BYTES = 16  # the widest load
_LEAST_DEPTH = 16  # of tl.dot
_WARP = 32
_SLICED_SUMS = 16  # the sums that a thread finishes at a time. An epilogue needs several registers for each.
_LEAST_SLICE = 32  # columns, which fill a cache line
_MOST_CANDIDATES = 4
_LEAST_TIMED_CYCLES = 30_000  # some 20 us. Shorter products do not repay compiling more kernels.
_STAND_IN_FACTOR = 1.5  # how much slower a kernel may be, if that saves compiling one for a new size
_LEAST_STAGES = 3  # with fewer, a smaller tile does better
_MOST_RESIDENT = 4  # blocks on a multiprocessor
_RESIDENT_SUMS = 32 << 10  # half of a multiprocessor's registers
_LOAD_BYTES_PER_CYCLE, _STORE_BYTES_PER_CYCLE = 64, 16  # a multiprocessor's share of L2, and of memory
_LOAD_CYCLES, _LAUNCH_CYCLES = 800, 4000
_HALVING = 7 / 8  # a tile is made half as deep if that leaves this share of the padded depth, or less
_MOST_SCALAR_LOADS = 32  # by one thread in one step. Each holds registers for its address.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth


# For 16-bit factors. A depth of 128 bytes is the widest swizzle of shared memory, so tf32 takes half of these.
_TENSOR_CORE_TILES = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 3),
    Tile(256, 64, 64, 8, 4),
    Tile(128, 64, 64, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(128, 32, 64, 4, 4),
    Tile(128, 16, 64, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 32, 128, 2, 4),
)
# With two warps Triton takes mma, which reads tf32 in either order. For wgmma it would transpose 4 bytes at a time.
_TRANSPOSING_TILES = (
    Tile(128, 64, 32, 2, 4),
    Tile(64, 128, 32, 2, 4),
    Tile(64, 64, 64, 2, 3),
    Tile(32, 64, 64, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 32, 128, 2, 4),
)
# Triton unrolls these over the whole depth, so a deeper tile runs out of registers.
_FMA_TILES = (
    Tile(128, 128, 16, 8, 3),
    Tile(128, 64, 16, 4, 3),
    Tile(64, 128, 16, 4, 3),
    Tile(64, 64, 16, 4, 3),
    Tile(128, 32, 16, 4, 4),
    Tile(128, 16, 16, 4, 4),
    Tile(32, 32, 32, 4, 4),
    Tile(16, 64, 32, 4, 4),
)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def padded(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    dtype: str
    precision: str  # tl.dot's, which only float32 heeds

    @classmethod
    def of(cls, task: Task, batch: int, rows: int, columns: int, depth: int) -> "Product":
        dtype = task.inputs[0].dtype
        return cls(batch, rows, columns, depth, dtype, "tf32" if task.tf32 and dtype == "float32" else "ieee")

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype][1]

    @property
    def uses_tensor_cores(self) -> bool:
        return self.dtype != "float32" or self.precision == "tf32"

    @property
    def multiplications(self) -> int:
        return self.batch * self.rows * self.columns * self.depth

    def wants_contiguous_depth(self, target: Target) -> bool:
        """True where wgmma takes tf32 factors, since it can transpose only 16-bit ones."""
        return self.precision == "tf32" and target.capability == 90

    def slices(self, tile: Tile) -> int:
        """How many ranges of columns are finished in turn. Only tensor cores leave each thread a part of them all."""
        wanted = tile.rows * tile.columns // (_SLICED_SUMS * _WARP * tile.warps)
        return max(1, min(wanted, tile.columns // _LEAST_SLICE)) if self.uses_tensor_cores else 1

    def tile_count(self, tile: Tile) -> int:
        return self.batch * ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


class Tiling(NamedTuple):
    tile: Tile
    splits: int


def dot_tiles(product: Product, target: Target, *vectors: tuple[int, int]) -> list[Tile]:
    """The tiles that fit the target. `vectors` has the width of each factor's loads, across the depth and along it."""
    vectorized = all(max(widths) > 1 for widths in vectors)
    family: tuple[Tile, ...] = _TENSOR_CORE_TILES if product.uses_tensor_cores else _FMA_TILES
    if vectorized and product.wants_contiguous_depth(target) and any(along == 1 for _, along in vectors):
        family = _TRANSPOSING_TILES
    # Without wgmma the factors pass through registers, and the largest tile leaves none to spare.
    has_spare_registers = vectorized and target.capability == 90
    tiles = []
    for tile in family:
        depth = tile.depth // 2 if product.precision == "tf32" else tile.depth
        while depth > _LEAST_DEPTH and padded(product.depth, depth // 2) <= _HALVING * padded(product.depth, depth):
            depth //= 2
        while not vectorized and (tile.rows + tile.columns) * depth > _MOST_SCALAR_LOADS * _WARP * tile.warps:
            depth //= 2
        tile = tile._replace(depth=max(depth, _LEAST_DEPTH))
        stages = min(tile.stages, target.shared_bytes // _step_bytes(product, tile))
        # The finished tile may pass through shared memory on its way out.
        fits = stages >= _LEAST_STAGES and tile.rows * tile.columns * DTYPES["float32"][1] <= target.shared_bytes
        if fits and (has_spare_registers or tile.rows * tile.columns < _RESIDENT_SUMS):
            tiles.append(tile._replace(stages=stages))
    return tiles


def tilings(product: Product, target: Target, tiles: Iterable[Tile]) -> list[Tiling]:
    """Each tile with its best number of splits, the most promising first. A small product gets only that one."""

    def cycles(tiling: Tiling) -> float:
        return _cycles(product, target, tiling)

    def best_split(tile: Tile) -> Tiling:
        steps = ceil_div(product.depth, tile.depth)
        filling = (n * target.multiprocessors // product.tile_count(tile) for n in range(_MOST_RESIDENT + 1))
        counts = {ceil_div(steps, ceil_div(steps, max(count, 1))) for count in filling}
        return min((Tiling(tile, count) for count in sorted(counts)), key=cycles)

    ranked = sorted(map(best_split, tiles), key=cycles)
    if target.is_lenient:
        # A kernel is compiled for one split or for several, so each tile is offered both ways.
        others = [Tiling(tile, 1 if splits > 1 else 2) for tile, splits in ranked]
        most = _STAND_IN_FACTOR * cycles(ranked[0]) + _LEAST_TIMED_CYCLES
        return [tiling for tiling in sorted(ranked + others, key=cycles) if cycles(tiling) <= most]
    return ranked[: _MOST_CANDIDATES if cycles(ranked[0]) >= _LEAST_TIMED_CYCLES else 1]


def _step_bytes(product: Product, tile: Tile) -> int:
    return (tile.rows + tile.columns) * tile.depth * product.item_bytes


def _multiplications_per_cycle(product: Product, target: Target) -> int:
    """By one multiprocessor, from the peak rates of the H100 and the A100."""
    rate = 2048 // product.item_bytes if product.uses_tensor_cores else 64
    return 2 * rate if target.capability >= 90 else rate


def _cycles(product: Product, target: Target, tiling: Tiling) -> float:
    tile, splits = tiling
    sums, step_bytes = tile.rows * tile.columns, _step_bytes(product, tile)
    steps = ceil_div(product.depth, tile.depth * splits)
    blocks = ceil_div(product.tile_count(tile) * splits, target.multiprocessors)
    resident = max(1, min(_MOST_RESIDENT, _RESIDENT_SUMS // sums, target.shared_bytes // (step_bytes * tile.stages)))
    # Blocks of two warps keep the four schedulers busy only when all that can be resident are.
    multiplied = sums * tile.depth * (blocks if tile.warps > 2 else padded(blocks, _MOST_RESIDENT))
    step = multiplied / _multiplications_per_cycle(product, target) + blocks * step_bytes / _LOAD_BYTES_PER_CYCLE
    waiting = ceil_div(blocks, resident) * _LOAD_CYCLES * (1 + steps / max(1, tile.stages - 1))
    storing = blocks * sums * DTYPES["float32"][1] / _STORE_BYTES_PER_CYCLE
    adding = _LAUNCH_CYCLES + storing if splits > 1 else 0
    # One block's stores hide behind the steps of those beside it.
    return max(steps * step, waiting) + storing / min(resident, blocks) + adding
