"""Where the elements of a block's tile lie in each operand. A tile's two sides are its rows and its columns."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_singa_triton.codegen.source import Source
from torch_singa_triton.launch.launches import FAILED_CHECKS, GUARDING_CHECKS, Pointer

Sides = frozenset[str]  # of "rows" and "columns"


class Coordinate(NamedTuple):
    name: str  # of the variable that holds it
    sides: Sides  # the one that it varies along, or none if the whole tile shares it
    strides: tuple[int, ...]  # for each operand


class Tile:
    """The source must define the coordinates, `mask`, and each side's index under the side's name."""

    def __init__(
        self, source: Source, pointers: Sequence[Pointer], counts: dict[str, int], coordinates: Sequence[Coordinate]
    ) -> None:
        self.source, self.pointers, self.counts, self.coordinates = source, pointers, counts, coordinates
        self.sides = Sides(counts)
        self._offsets: dict[tuple[tuple[int, ...], Sides], str] = {}

    def sides_of(self, operand: int) -> Sides:
        return Sides().union(*(coordinate.sides for coordinate in self.coordinates if coordinate.strides[operand]))

    def count(self, side: str) -> str:
        return self.source.argument(f"{side}_count", self.counts[side])

    def mask(self, sides: Sides) -> str | None:
        if sides == self.sides:
            return "mask"
        return next((f"({side} < {self.count(side)})" for side in sides), None)

    def guarded(self, mask: str | None) -> str:
        """The mask for a store to one of the task's outputs."""
        if "guarding_checks" not in self.source.arguments:
            self.source.argument("failed_checks", FAILED_CHECKS)
            self.source.argument("guarding_checks", GUARDING_CHECKS)
            self.source.add("may_store = (tl.load(failed_checks, guarding_checks != 0, 0) & guarding_checks) == 0")
        return f"{mask} & may_store" if mask else "may_store"

    def address(self, operand: int, sides: Sides) -> str:
        """Pointers that span `sides`, which include the operand's own."""
        key = tuple(coordinate.strides[operand] for coordinate in self.coordinates), sides
        if key not in self._offsets:
            terms = [self._term(coordinate, operand) for coordinate in self.coordinates if coordinate.strides[operand]]
            terms += [f"{side} * 0" for side in sorted(sides - self.sides_of(operand))]
            self._offsets[key] = f"offsets{len(self._offsets)}"
            self.source.add(f"{self._offsets[key]} = {' + '.join(terms) or 0}", sides)
        return f"{self.source.argument(f'pointer{operand}', self.pointers[operand])} + {self._offsets[key]}"

    def _term(self, coordinate: Coordinate, operand: int) -> str:
        name, stride = coordinate.name, coordinate.strides[operand]
        return name if stride == 1 else f"{name} * {self.source.argument(f'{name}_stride{operand}', stride)}"
