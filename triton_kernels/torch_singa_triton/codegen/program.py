"""Writes a task's program as Triton source.

Its conversions between dtypes are those of csrc/cpu/kernels/elementwise/transfer_loops.cpp.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_singa_triton.codegen import formulas
from torch_singa_triton.codegen.tile import Sides, Tile
from torch_singa_triton.ir.task import ANCHOR_RESULT, Instruction, Task
from torch_singa_triton.launch.launches import Scalar

# A float goes to these through a wider integer, so that it wraps around as in PyTorch.
_WRAPS_FROM = {"uint8": "int64", "int8": "int32", "int16": "int32"}
HALVES = ("float16", "bfloat16")


class Value(NamedTuple):
    name: str
    compute_type: str
    sides: Sides  # the sides of the tile along which it varies
    loaded_as: str | None = None  # the dtype of a load, whose unconverted bits are in `<name>_loaded`


def compute_type_of(dtype: str) -> str:
    return dtype if dtype == "float64" else "float32" if dtype in ("bool", "float32", *HALVES) else "int64"


def narrowed(term: str, compute_type: str, dtype: str) -> str:
    """Converts a term from its compute type to the form in which memory holds `dtype`."""
    if dtype == "bool":
        return f"({term} != 0).to(tl.uint8)"
    if dtype in HALVES:
        term += ".to(tl.float32)"
    elif dtype in _WRAPS_FROM and compute_type != "int64":
        term += f".to(tl.{_WRAPS_FROM[dtype]})"
    return term if dtype == compute_type else f"{term}.to(tl.{dtype})"


def _widened(term: str, dtype: str) -> str:
    if dtype == "bool":
        term = f"({term} != 0)"
    return term if dtype == compute_type_of(dtype) else f"{term}.to(tl.{compute_type_of(dtype)})"


def write_program(tile: Tile, task: Task, program: Sequence[Instruction]) -> list[tuple[Instruction, Value]]:
    """Writes the values and the plain stores. The tile's operands are the task's inputs and then its outputs.

    Returns the stores that reduce, each with its value. The caller writes those.
    """
    values: dict[int, Value] = {}
    for position, instruction in enumerate(program):
        if instruction.kind != "store":
            arguments = [values[argument] for argument in instruction.arguments]
            values[position] = _write_value(tile, f"value{position}", instruction, arguments)
    if any(output >= 0 for output in task.aliases):
        # The thread that stores an element need not be the one that loads it.
        tile.source.add("tl.debug_barrier()", tile.sides)
    stores = [(store, values[store.arguments[0]]) for store in program if store.kind == "store"]
    for store, value in stores:
        if not store.function:
            # A GPU's conversions would change the payload of a NaN.
            is_copy = store.dtype == value.loaded_as and store.dtype in HALVES
            term = f"{value.name}_loaded" if is_copy else narrowed(value.name, value.compute_type, store.dtype)
            address = tile.address(len(task.inputs) + store.index, tile.sides)
            tile.source.add(f"tl.store({address}, {term}, {tile.guarded('mask')})", tile.sides)
    return [(store, value) for store, value in stores if store.function]


def _write_value(tile: Tile, name: str, instruction: Instruction, arguments: Sequence[Value]) -> Value:
    kind, dtype, compute_type = instruction.kind, instruction.dtype, compute_type_of(instruction.dtype)
    sides = Sides().union(*(argument.sides for argument in arguments))
    if kind == "load" and instruction.index == ANCHOR_RESULT:
        return Value("result", compute_type, tile.sides)
    if kind in ("load", "gather"):
        return _write_read(tile, name, instruction, arguments, sides | tile.sides_of(instruction.index))
    if kind == "scalar":
        scalar = tile.source.argument(f"{name}_scalar", Scalar(instruction.index, compute_type))
        term = f"tl.full((1, 1), {scalar}, tl.{compute_type})"
    elif kind == "cast":
        term = _widened(narrowed(arguments[0].name, arguments[0].compute_type, dtype), dtype)
    else:
        term = formulas.translate(instruction.function, [argument.name for argument in arguments], compute_type)
    tile.source.add(f"{name} = {term}", sides)
    return Value(name, compute_type, sides)


def _write_read(tile: Tile, name: str, read: Instruction, arguments: Sequence[Value], sides: Sides) -> Value:
    address, mask = tile.address(read.index, tile.sides_of(read.index)), tile.mask(sides)
    if read.kind == "gather":
        offsets = arguments[0].name
        term = f"tl.load({address} + {offsets}, ({offsets} >= 0){f' & {mask}' if mask else ''}, 0)"
    else:
        term = f"tl.load({address}, {mask})" if mask else f"tl.broadcast_to(tl.load({address}), (1, 1))"
    tile.source.add(f"{name}_loaded = {term}", sides)
    tile.source.add(f"{name} = {_widened(f'{name}_loaded', read.dtype)}", sides)
    return Value(name, compute_type_of(read.dtype), sides, read.dtype)
