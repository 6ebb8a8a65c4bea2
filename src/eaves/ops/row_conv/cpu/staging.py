"""Moves blocks of rows between arrays, of any type and layout, and a thread's own buffer.

A buffer is `(vectors, rows, lanes)` of reals, so the filter runs down contiguous memory. The arrays' own rows often
lie a large power of two apart, and would evict one another from the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from eaves.ops.row_conv.cpu.stripes import Stripe, pieces
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    ceil_div,
    lanes,
    local_array,
    loop,
    minimum,
    shuffle,
    spans,
    where,
)

WHOLE = Span(0)
"""This span is one row of one vector of a buffer."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Some channels of one sequence: `(time, width)`, or `(width, time)` if it is transposed."""

    array: Array
    is_transposed: bool = False
    stripe: Stripe | None = None
    """With this, the methods take the stripe's own times."""

    @staticmethod
    def of(
        array: Array,
        is_transposed: bool,
        sequence: Any,
        origin: Any,
        channel: Value,
        width: Value,
        stripe: Stripe | None = None,
    ) -> "Rows":
        by_time, by_channel = (1, 0) if is_transposed else (0, 1)
        rows = array.at(sequence).narrow(by_channel, channel, width)
        return Rows(rows.narrow(by_time, origin, rows.shape[by_time]), is_transposed, stripe)

    @property
    def width(self) -> Value:
        return self.array.shape[0 if self.is_transposed else 1]

    def read(self, buffer: Array, origin: Any, start: Any, stop: Any) -> None:
        """Bring the times [start, stop) to a buffer that begins at `origin`. Up to `lanes` zeros may follow them."""
        for first, beyond, shift in pieces(self.stripe, start, stop):
            self._read(buffer, origin + shift, first + shift, beyond + shift)

    def write(
        self, buffer: Array, origin: Any, start: Any, stop: Any, accumulate: Value | None, nontemporal: bool
    ) -> None:
        for first, beyond, shift in pieces(self.stripe, start, stop):
            self._write(buffer, origin + shift, first + shift, beyond + shift, accumulate, nontemporal)

    def _read(self, buffer: Array, origin: Any, start: Any, stop: Any) -> None:
        if not self.is_transposed:
            for t in loop(start, stop):
                for span in spans(self.width):
                    buffer[span.start // lanes(), t - origin, WHOLE] = self.array[t, span]
            return
        square = local_array((lanes(), lanes()))
        for vector, span in self._squares(start, stop):
            for lane in loop(lanes()):
                square[lane, WHOLE] = self.array[minimum(vector * lanes() + lane, self.width - 1), span]
            _transpose(buffer.at(vector).narrow(0, span.start - origin, lanes()), square)

    def _write(
        self, buffer: Array, origin: Any, start: Any, stop: Any, accumulate: Value | None, nontemporal: bool
    ) -> None:
        if not self.is_transposed:
            for t in loop(start, stop):
                for span in spans(self.width):
                    put(
                        self.array.at(t),
                        span,
                        buffer[span.start // lanes(), t - origin, WHOLE],
                        accumulate,
                        nontemporal,
                    )
            return
        square = local_array((lanes(), lanes()))
        for vector, span in self._squares(start, stop):
            _transpose(square, buffer.at(vector).narrow(0, span.start - origin, lanes()))
            for lane in loop(minimum(self.width - vector * lanes(), lanes())):
                put(self.array.at(vector * lanes() + lane), span, square[lane, WHOLE], accumulate, nontemporal)

    def prefetch(self, vector: Value, t: Value) -> None:
        if self.array.has_unit_stride and not self.is_transposed and self.stripe is None:
            self.array.prefetch(t, vector * lanes())

    def _squares(self, start: Any, stop: Any) -> Iterator[tuple[Value, Span]]:
        for vector in loop(where(stop > start, ceil_div(self.width, lanes()), 0)):
            for span in spans(stop - start):
                yield vector, span + start


def put(line: Array, span: Span, value: Value, accumulate: Value | None, nontemporal: bool) -> None:
    value = value if accumulate is None else value + accumulate * line[span]
    line[replace(span, nontemporal=line) if nontemporal else span] = value


def clear(buffer: Array, start: Any, stop: Any) -> None:
    for vector in loop(buffer.shape[0]):
        for row in loop(start, stop):
            buffer[vector, row, WHOLE] = 0.0


def _transpose(destination: Array, source: Array) -> None:
    """Interleaving the first half of the rows with the second, once for each bit of their count, transposes them."""
    rows, half = [source[row, WHOLE] for row in range(lanes())], lanes() // 2
    zips = [[start + lane // 2 + lane % 2 * lanes() for lane in range(lanes())] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [shuffle(rows[row], order, rows[row + half]) for row in range(half) for order in zips]
    for index, row in enumerate(rows):
        destination[index, WHOLE] = row
