"""Finds where sequences begin and end, as gpu/sequences.cl does. These bounds have been checked on the host."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eaves.ops.row_conv.cpu.stripes import Stripe
from eaves.runtime.cpu.simd import Array, Value, Var, maximum, minimum, repeat_while, where


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of one sequence that lies in a tile of rows. Times count from the sequence's first row."""

    sequence: Value
    origin: Value | int
    """Where time 0 lies along the arrays' time axis."""
    length: Value
    start: Value
    stop: Value
    """The segment is the times [start, stop), padding included."""
    opens: Value
    """Whether the sequence begins in this tile. That holds for one tile, even if the sequence is empty."""
    stripe: Stripe | None = None
    """If this is only one stripe of a sequence, the length and the times are that stripe's own."""

    def within(self, stripe: Stripe) -> "Segment":
        length, start, stop = map(stripe.own_time, (self.length, self.start, self.stop))
        return replace(self, length=length, start=start, stop=stop, stripe=stripe)

    def earliest(self, depth: Value) -> Value:
        """The time of the first row of a state that has so many."""
        return -depth if self.stripe is None else self.stripe.own_time(-depth)


class Extent(NamedTuple):
    """The number of sequences, and the length of the arrays' time axis, which packed sequences share."""

    sequences: Any
    time: Any


@dataclass(frozen=True, eq=False)
class Sequences:
    count: Value
    time: Value
    starts: Array | None
    lengths: Array | None

    def first_row(self, sequence: Value) -> Value:
        return sequence * self.time if self.starts is None else self.starts[sequence]

    def origin(self, sequence: Value) -> Value | int:
        return 0 if self.starts is None else self.starts[sequence]

    def length(self, sequence: Value) -> Value:
        if self.starts is not None:
            return self.starts[sequence + 1] - self.starts[sequence]
        return self.time if self.lengths is None else self.lengths[sequence]

    def segments(self, tile: Value, tile_rows: Value) -> Iterator[Segment]:
        rows, start = self.first_row(self.count), tile * tile_rows
        stop = minimum(start + tile_rows, rows)
        cursor = self._last_before(start)
        # Empty sequences after the last row belong to the last tile.
        with repeat_while(lambda: (cursor < self.count) & ((self.first_row(cursor) < stop) | (stop == rows))):
            sequence = cursor.get()
            first, beyond = self.first_row(sequence), self.first_row(sequence + 1)
            times = maximum(start - first, 0), minimum(stop, beyond) - first
            yield Segment(sequence, self.origin(sequence), self.length(sequence), *times, first >= start)
            cursor += 1

    def _last_before(self, row: Value) -> Var:
        found, beyond = Var(0), Var(self.count)
        with repeat_while(lambda: beyond - found > 1):
            middle = (found + beyond) >> 1
            is_before = self.first_row(middle) < row
            found.set(where(is_before, middle, found))
            beyond.set(where(is_before, beyond, middle))
        return found
