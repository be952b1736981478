"""Fused programs with outputs that are reduced.

One side of a tile runs through the kept axes and the other through the reduced ones. The columns have the innermost.
A block loops along the reduced side with a total for each element of the tile, sums in double or int64, and reduces the
tile at the end. Where that gives too few blocks, several split the loop and a second launch reduces their totals, so
the order of a sum depends only on the task and the GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton

from torch_singa_triton.codegen import axes
from torch_singa_triton.codegen.axes import Axis
from torch_singa_triton.codegen.program import Value, compute_type_of, narrowed, write_program
from torch_singa_triton.codegen.source import Source
from torch_singa_triton.codegen.tile import Sides, Tile
from torch_singa_triton.ir.task import DTYPES, Instruction, Target, Task, View
from torch_singa_triton.launch.launches import Count, Launches, Pointer

# Blocks on each multiprocessor, so that enough loads are in flight to hide the memory's latency.
_WANTED_BLOCKS = 8
# A second launch costs about as much as this many iterations of the loop.
_LEAST_ITERATIONS = 4
# A cache line of 16-bit floats. A wider tile would leave fewer blocks, and more totals for each.
_KEPT_COLUMNS = 64
_MOST_REGISTERS = 255  # all that a thread can have
# The second launch has little to do, so one kernel serves any number of splits.
_PARTIALS_SHAPE = {"rows": 4, "columns": 64}

_IDENTITIES = {"sum": "0", "max": "float('-inf')", "min": "float('inf')"}
_INTEGER_IDENTITIES = {"sum": "0", "max": str(-(2**63)), "min": str(2**63 - 1)}


class _Layout(NamedTuple):
    kept: str  # "rows" or "columns", as is `reduced`
    reduced: str
    axes: dict[str, list[Axis]]
    shape: dict[str, int]

    def count(self, side: str) -> int:
        return axes.count_of(self.axes[side])

    def tiles(self, side: str) -> int:
        return int(triton.cdiv(self.count(side), self.shape[side]))


def lower(task: Task, target: Target) -> list[Launches]:
    launches = Launches(task)
    add_reduction(launches, task, launches.operands(), target)
    return [launches]


def add_reduction(launches: Launches, task: Task, pointers: Sequence[Pointer], target: Target) -> None:
    """`pointers` are those of the task's inputs and then its outputs."""
    layout = _layout_of(task)
    wanted = _WANTED_BLOCKS * target.multiprocessors
    splits = min(wanted // layout.tiles(layout.kept), layout.tiles(layout.reduced) // _LEAST_ITERATIONS)
    if splits < 2:
        return _add_launch(launches, task, pointers, layout)
    stores = _reducing_stores(task)
    partials = [launches.scratch(_total_dtype(store), layout.count(layout.kept) * splits) for store in stores]
    _add_launch(launches, task, pointers, layout, splits, partials)
    second = _task_for_partials(task, layout.axes[layout.kept], splits)
    outputs = [pointers[len(task.inputs) + store.index] for store in stores]
    _add_launch(launches, second, partials + outputs, _layout_of(second)._replace(shape=_PARTIALS_SHAPE))


def _reducing_stores(task: Task) -> list[Instruction]:
    return [step for step in task.program if step.kind == "store" and step.function]


def _combination(store: Instruction) -> str:
    return "sum" if store.function == "squares" else store.function


def _total_dtype(store: Instruction) -> str:
    compute_type = compute_type_of(store.dtype)
    return "float64" if compute_type == "float32" and _combination(store) == "sum" else compute_type


def _distinct_bytes(view: View) -> int:
    return (view.numel if view.indirect else min(view.numel, view.extent)) * DTYPES[view.dtype][1]


def _layout_of(task: Task) -> _Layout:
    views, total = task.inputs + task.outputs, len(task.inputs) + _reducing_stores(task)[0].index
    merged = axes.merged_axes(views, max(views, key=_distinct_bytes))
    kept, reduced = (
        [axis for axis in merged if axis.strides[total]],
        [axis for axis in merged if not axis.strides[total]],
    )
    elements = axes.tile_elements(task)
    if merged[:1] == reduced[:1]:
        shape = axes.tile_shape(elements, axes.count_of(kept), axes.count_of(reduced), elements)
        return _Layout("rows", "columns", {"rows": kept, "columns": reduced}, shape)
    shape = axes.tile_shape(elements, axes.count_of(reduced), axes.count_of(kept), _KEPT_COLUMNS)
    return _Layout("columns", "rows", {"rows": reduced, "columns": kept}, shape)


def _task_for_partials(task: Task, kept: Sequence[Axis], splits: int) -> Task:
    """Reduces the blocks' partial totals. Those for one element of the output lie side by side."""
    sizes = (splits, *(axis.size for axis in kept))
    dense = (1, *(Count(splits * axes.count_of(kept[:position])) for position in range(len(kept))))
    inputs, outputs, program = [], [], []
    for position, store in enumerate(_reducing_stores(task)):
        inputs.append(View(_total_dtype(store), sizes, dense))
        outputs.append(View(store.dtype, sizes, (0, *(axis.strides[len(task.inputs) + store.index] for axis in kept))))
        program.append(Instruction("load", _total_dtype(store), position))
        program.append(Instruction("store", store.dtype, position, (2 * position,), _combination(store)))
    return Task("reduce", tuple(inputs), tuple(outputs), tuple(program))


def _add_launch(
    launches: Launches,
    task: Task,
    pointers: Sequence[Pointer],
    layout: _Layout,
    splits: int = 1,
    partials: Sequence[Pointer] = (),
) -> None:
    kept, reduced, shape = layout.kept, layout.reduced, layout.shape
    source = Source(looped=reduced)
    count = source.argument(f"{reduced}_count", layout.count(reduced))
    first, step = f"{axes.program_id(task, 1)} * {shape[reduced]}", f"tl.num_programs(1) * {shape[reduced]}"
    source.loop.append(f"for start in range({first}, {count}, {step}):")
    start = f"{axes.program_id(task, 0)} * {shape[kept]}"
    coordinates = axes.write_side(source, kept, start, shape[kept], layout.axes[kept])
    coordinates += axes.write_side(source, reduced, "start", shape[reduced], layout.axes[reduced])
    tile = Tile(source, pointers, {side: layout.count(side) for side in shape}, coordinates)
    source.add(f"mask = (rows < {tile.count('rows')}) & (columns < {tile.count('columns')})", tile.sides)
    for position, (store, value) in enumerate(write_program(tile, task, task.program)):
        total = _write_total(tile, layout, store, value)
        mask = tile.mask(Sides([kept]))
        if partials:
            partial = source.argument(f"partials{position}", partials[position])
            address = f"{partial} + {kept} * tl.num_programs(1) + tl.program_id(1)"
        else:
            address = tile.address(len(task.inputs) + store.index, Sides([kept]))
            total, mask = narrowed(total, _total_dtype(store), store.dtype), tile.guarded(mask)
        source.after.append(f"tl.store({address}, {total}, {mask})")
    kernel, grid = source.function("reduce", "operands"), (layout.tiles(kept), splits)
    launches.add(kernel, grid, source.operands, warps=axes.WARPS, most_registers=_MOST_REGISTERS)


def _write_total(tile: Tile, layout: _Layout, store: Instruction, value: Value) -> str:
    """Returns the name of the block's total, which has its value after the loop."""
    source, total, dtype, combination = tile.source, f"total{store.index}", _total_dtype(store), _combination(store)
    identity = (_INTEGER_IDENTITIES if dtype == "int64" else _IDENTITIES)[combination]
    source.add(f"{total} = tl.full(({layout.shape['rows']}, {layout.shape['columns']}), {identity}, tl.{dtype})")
    inside = tile.mask(Sides([layout.reduced]))
    source.add(f"{total}_term = tl.where({inside}, {value.name}, {identity}).to(tl.{dtype})", tile.sides)
    if store.function == "squares":
        combined = f"tl.fma({total}_term, {total}_term, {total})"
    elif store.function == "sum":
        combined = f"{total} + {total}_term"
    else:
        combined = f"scalar_math.{combination}({total}, {total}_term)"
    source.add(f"{total} = {combined}", tile.sides)
    source.after.append(f"{total}_reduced = tile_reductions.{combination}({total}, {int(layout.reduced == 'columns')})")
    return f"{total}_reduced"
