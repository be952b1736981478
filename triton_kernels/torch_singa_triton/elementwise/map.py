"""Fused elementwise programs. A block takes consecutive elements, or a square tile if an operand is transposed."""

from collections.abc import Sequence

import triton

from torch_singa_triton.codegen import axes
from torch_singa_triton.codegen.axes import Axis
from torch_singa_triton.codegen.program import write_program
from torch_singa_triton.codegen.source import Source
from torch_singa_triton.codegen.tile import Sides, Tile
from torch_singa_triton.ir.task import Target, Task
from torch_singa_triton.launch.launches import Launches, Pointer

# Both sides of a transposing tile then touch whole sectors of memory.
_TRANSPOSE_SIDE = 32
# A smaller matrix would leave most of a tile empty, and a linear tile finds all of it in the cache.
_LEAST_TRANSPOSED = 256


def lower(task: Task, target: Target) -> list[Launches]:
    launches = Launches(task)
    add_map(launches, task, launches.operands(), target)
    return [launches]


def add_map(launches: Launches, task: Task, pointers: Sequence[Pointer], target: Target) -> None:
    """`pointers` are those of the task's inputs and then its outputs."""
    source = Source()
    merged = axes.merged_axes(task.inputs + task.outputs, task.outputs[0])
    across = _transposed_axis(merged)
    if across:
        tile, blocks = _square_tile(source, task, pointers, merged, across)
    else:
        tile, blocks = _linear_tile(source, task, pointers, merged)
    write_program(tile, task, task.program)
    launches.add(source.function("map", "operands"), (blocks,), source.operands, warps=axes.WARPS)


def _transposed_axis(merged: Sequence[Axis]) -> int:
    """An axis along which some operand is contiguous although it is not along the first; else zero."""
    for position, axis in enumerate(merged[1:], 1):
        crosses = any(first > 1 and own == 1 for first, own in zip(merged[0].strides, axis.strides, strict=True))
        if crosses and merged[0].size * axis.size >= _LEAST_TRANSPOSED:
            return position
    return 0


def _linear_tile(source: Source, task: Task, pointers: Sequence[Pointer], merged: Sequence[Axis]) -> tuple[Tile, int]:
    length, count = axes.tile_elements(task), axes.count_of(merged)
    coordinates = axes.write_side(source, "columns", f"{axes.program_id(task, 0)} * {length}", length, merged)
    tile = Tile(source, pointers, {"columns": count}, coordinates)
    source.add(f"mask = columns < {tile.count('columns')}")
    return tile, triton.cdiv(count, length)


def _square_tile(
    source: Source, task: Task, pointers: Sequence[Pointer], merged: Sequence[Axis], across: int
) -> tuple[Tile, int]:
    # With one axis to a side, Triton sees along which each operand is contiguous, whatever the sizes.
    sides, others = {"columns": merged[0], "rows": merged[across]}, [*merged[1:across], *merged[across + 1 :]]
    counts = {side: axis.size for side, axis in sides.items()}
    shape = axes.tile_shape(axes.tile_elements(task), counts["rows"], counts["columns"], _TRANSPOSE_SIDE)
    coordinates, blocks = [], axes.count_of(others)
    source.add(f"block = {axes.program_id(task, 0)}")
    for side, axis in sides.items():
        source.add(
            f"{side}_blocks = ({source.argument(f'{side}_count', axis.size)} + {shape[side] - 1}) // {shape[side]}"
        )
        coordinates += axes.write_side(source, side, f"block % {side}_blocks * {shape[side]}", shape[side], [axis])
        source.add(f"block = block // {side}_blocks")
        blocks *= triton.cdiv(axis.size, shape[side])
    coordinates += axes.write_coordinates(source, "block", Sides(), others)
    tile = Tile(source, pointers, counts, coordinates)
    source.add(f"mask = (rows < {tile.count('rows')}) & (columns < {tile.count('columns')})")
    return tile, blocks
