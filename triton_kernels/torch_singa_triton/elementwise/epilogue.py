"""What a matrix product or a convolution does with each finished tile of its result.

An epilogue may sum the result's columns, as batch norm does. Each *band*, which is a row of tiles, then stores its own
sums, and a reduction adds those in a fixed order.
"""

from typing import Any

from torch_singa_triton.codegen.program import HALVES, write_program
from torch_singa_triton.codegen.source import Source
from torch_singa_triton.codegen.tile import Coordinate, Sides, Tile
from torch_singa_triton.ir.task import ANCHOR_RESULT, Instruction, Target, Task, View
from torch_singa_triton.launch.launches import Argument, Launches, Pointer
from torch_singa_triton.reduction.reduce import add_reduction


def result_matrix(task: Task) -> View:
    result = task.outputs[0]
    columns = result.sizes[-1 if task.op == "matmul" else 1]
    return View(result.dtype, (result.numel // columns, columns), (columns, 1))


class Epilogue:
    """All of a block calls `finish(result, rows, columns, mask, band, operands)` to store a tile.

    `result` is a float32 tile. `rows` is a column and `columns` a row of indices into the first output, seen as a
    contiguous matrix. They are never negative, and are int64 if the task is wide. `band` has the number of the tile's
    band, and a row that says which of its columns exist.
    """

    def __init__(self, launches: Launches, bands: int) -> None:
        task, matrix = launches.task, result_matrix(launches.task)
        self._launches, self._bands, self._columns = launches, bands, matrix.sizes[1]
        anchor_inputs = len(task.inputs) - task.epilogue_inputs
        strides: list[tuple[int, ...]] = [(0, 0)] * anchor_inputs
        strides += [view.strides for view in (*task.inputs[anchor_inputs:], matrix, *task.outputs[1:])]
        counts = dict(zip(("rows", "columns"), matrix.sizes, strict=True))
        coordinates = [
            Coordinate(side, Sides([side]), along)
            for side, along in zip(counts, zip(*strides, strict=True), strict=True)
        ]
        tile = Tile(Source(), launches.operands(), counts, coordinates)
        program = with_result(task)
        self._sums = [
            (store, self._write_sum(tile, store, value.name, program[store.arguments[0]].dtype))
            for store, value in write_program(tile, task, program)
        ]
        self.finish: Any = tile.source.function("finish", "result, rows, columns, mask, band, operands")
        self.operands: tuple[Argument, ...] = tile.source.operands

    def _write_sum(self, tile: Tile, store: Instruction, value: str, dtype: str) -> Pointer:
        # A float holds the square of a 16-bit value exactly, with bits to spare for a tile's rows.
        total_type = "float64" if store.dtype == "float64" and dtype not in HALVES else "float32"
        partials = self._launches.scratch(total_type, self._bands * self._columns)
        source, term = tile.source, f"term{store.index}"
        source.add(f"{term} = tl.where(mask, {value}, 0.0).to(tl.{total_type})")
        total = f"tile_reductions.sum({f'{term} * {term}' if store.function == 'squares' else term}, 0)"
        first = source.argument(f"partials{store.index}", partials)
        source.add(f"tl.store({first} + (band[0] * {tile.count('columns')} + columns), {total}, band[1])")
        return partials

    def add_bands(self, target: Target) -> None:
        """Adds the launches that follow the last tile."""
        if not self._sums:
            return
        sizes, program = (self._bands, self._columns), []
        for position, (store, partials) in enumerate(self._sums):
            program.append(Instruction("load", partials.dtype, position))
            program.append(Instruction("store", store.dtype, position, (2 * position,), "sum"))
        inputs = tuple(View(partials.dtype, sizes, (self._columns, 1)) for _, partials in self._sums)
        outputs = tuple(View(store.dtype, sizes, (0, 1)) for store, _ in self._sums)
        pointers = [partials for _, partials in self._sums]
        pointers += [self._launches.output(store.index) for store, _ in self._sums]
        add_reduction(self._launches, Task("reduce", inputs, outputs, tuple(program)), pointers, target)


def with_result(task: Task) -> tuple[Instruction, ...]:
    """The task's program, and a store of the raw result if the first output needs it."""
    program = task.program
    if program and (not task.keeps_result or any(step.kind == "store" and step.index == 0 for step in program)):
        return program
    store = Instruction("store", task.outputs[0].dtype, 0, (len(program),))
    return *program, Instruction("load", "float32", ANCHOR_RESULT), store
