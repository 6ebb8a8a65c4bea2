"""Which rows and classes a task takes. Arrays have the planes of rows first, and the fastest axis of rows last."""

from typing import Any, NamedTuple

from eaves.ops.loss.cpu.formula import Sizes
from eaves.runtime.cpu.simd import Array, Value, ceil_div, minimum, real, unravel


class Tile(NamedTuple):
    """Neighbouring rows of one plane, and one part of their classes."""

    plane: list[Value]
    first_row: Value
    rows: Value
    part: Value
    first_class: Value
    classes: Value

    @staticmethod
    def of(task: Value, target: Array, classes: Any, sizes: Sizes) -> "Tile":
        *planes, rows = target.shape
        *plane, tile, part = unravel(task, (*planes, ceil_div(rows, sizes.tile_rows), sizes.parts))
        first_row, first_class = tile * sizes.tile_rows, part * sizes.part_length
        rows, classes = minimum(sizes.tile_rows, rows - first_row), minimum(sizes.part_length, classes - first_class)
        return Tile(plane, first_row, rows, part, first_class, classes)

    def logits(self, x: Array) -> Array:
        """The tile's classes of all the plane's rows, from an array of `(*planes, rows, classes)`."""
        return x.at(*self.plane).narrow(1, self.first_class, self.classes)

    def columns(self, x: Array) -> Array:
        """The part of the tile's rows in an array of `(*planes, classes, rows)`."""
        return x.at(*self.plane).narrow(0, self.first_class, self.classes)

    def weight_at(self, weight: Array | None, index: Any) -> Value:
        """The weight of one of the tile's classes, or of a span of them."""
        return real(1) if weight is None else weight.narrow(0, self.first_class, self.classes)[index]
