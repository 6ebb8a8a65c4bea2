"""Sums over a small window, a vector at a time.

The arrays' last axis is a *line*, into which the planner has merged as many axes as it could. So the window runs along
some of the outer axes, from line to line, and along some *inner* axes inside each line.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eaves.ops.lrn.problem import Window
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    intrinsic,
    iota,
    lanes,
    local_array,
    loop,
    maximum,
    minimum,
    real_type,
    spans,
    splat,
    where,
)
from eaves.runtime.dtypes import int32

PIECE_BYTES = 16 << 10
"""A task takes at most this much of a line."""
REACH_BYTES = 4 << 10
"""How far the ends of a window may lie apart inside a line."""

_LONGEST_PERIOD = 1 << 30

Line = Sequence[Any]
"""Indices along the outer axes."""
Terms = Callable[[Line, Span], Value]


class InnerAxis(NamedTuple):
    """An axis of the window that is merged into the line."""

    step: Value
    """The distance between neighbours."""
    period: Value
    """The distance after which the axis starts over."""


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows round one piece of the lines. Positions in a line count from that piece's start."""

    window: Window
    """The part of the window that runs along the outer axes."""
    shape: Sequence[Value]
    origin: Value
    """Where the piece starts."""
    inner: Sequence[InnerAxis]
    buffers: Sequence[Array]

    @staticmethod
    def make_buffers() -> list[Array]:
        """Room for a piece that was widened twice, and for reading past its ends."""
        return [local_array((PIECE_BYTES + 4 * REACH_BYTES) // real_type().itemsize + lanes()) for _ in range(2)]

    def mirrored(self) -> "Windows":
        return replace(self, window=self.window.mirrored())

    def around(self, axis: int, first: Any, stop: Any) -> tuple[Value, Value]:
        """The lines along an outer axis that the windows of these lines hold."""
        return maximum(first - self.window.before, 0), minimum(stop + self.window.after, self.shape[axis])

    def widened(self, first: Any, stop: Any, done: int = 0) -> tuple[Value, Value]:
        """The part of a line that the windows of this part hold, once `done` of the inner axes are summed."""
        steps = sum(axis.step for axis in self.inner[done:])
        return (
            maximum(first - self.window.before * steps, -self.origin),
            minimum(stop + self.window.after * steps, self.shape[-1] - self.origin),
        )

    def sums(
        self, terms: Terms, line: Line, first: Any, stop: Any, nontemporal: Array | None = None
    ) -> Iterator[tuple[Span, Value]]:
        """Each span from `first` to `stop`, with its windows' sums. With `nontemporal`, `first` must be 0."""
        begin, end = self.widened(first, stop)
        sums = self._over_lines(terms, line, begin, end, None if self.inner else nontemporal)
        for done, axis in enumerate(self.inner, start=1):
            buffer = self.buffers[done % 2].narrow(0, REACH_BYTES // real_type().itemsize - begin, end)
            for span, total in sums:
                buffer[span] = total
            begin, end = self.widened(first, stop, done)
            sums = self._along_line(buffer, axis, begin, end, nontemporal if done == len(self.inner) else None)
        return sums

    def _over_lines(
        self, terms: Terms, line: Line, first: Value, stop: Value, nontemporal: Array | None
    ) -> Iterator[tuple[Span, Value]]:
        for span in _spans(first, stop, nontemporal):
            yield span, self._column(terms, line, span, self.window.axes)

    def _column(self, terms: Terms, line: Line, span: Span, axes: Sequence[int]) -> Value:
        """The sum of the terms over these outer axes of the window. Only the last of them is unrolled."""
        if not axes:
            return terms(line, span)
        axis, centre = axes[0], line[axes[0]]
        if len(axes) > 1:
            total = Var(splat(0.0))
            for index in loop(*self.around(axis, centre, centre + 1)):
                total += self._column(terms, moved(line, axis, index), span, axes[1:])
            return total.get()
        column = terms(line, span)
        for away in self._distances():
            is_inside = (centre + away >= 0) & (centre + away < self.shape[axis])
            neighbour = moved(line, axis, where(is_inside, centre + away, centre))
            column = where(splat(is_inside), column + terms(neighbour, span), column)
        return column

    def _along_line(
        self, buffer: Array, axis: InnerAxis, first: Value, stop: Value, nontemporal: Array | None
    ) -> Iterator[tuple[Span, Value]]:
        """Each lane knows its position in the period, and leaves out the neighbours that lie in another."""
        step, period = axis
        # Positions are 32 bits wide. A piece is short, so a very long period can do without its middle.
        short = minimum(period, _LONGEST_PERIOD)
        limit, advance, narrow_step = (n.astype(int32) for n in (short, lanes() % short, step))
        ramp = iota() % limit

        def wrapped(positions: Value) -> Value:
            # An unsigned minimum replaces a comparison, whose latency would bound the whole loop.
            return intrinsic("llvm.umin", positions.type, positions, positions - limit)

        def positions_from(start: Any) -> Value:
            position = (self.origin + start) % period
            position = maximum(position - (period - short), minimum(position, _LONGEST_PERIOD // 2))
            return wrapped(ramp + position.astype(int32))

        running = Var(
            positions_from(nontemporal.to_alignment() if nontemporal and nontemporal.has_unit_stride else first)
        )
        for span in _spans(first, stop, nontemporal):
            positions = running.get() if span.mask is None else positions_from(span.start)
            total = buffer[Span(span.start)]
            for away in self._distances():
                is_inside = positions >= -away * narrow_step if away < 0 else positions < limit - away * narrow_step
                total = where(is_inside, total + buffer[Span(span.start + away * step)], total)
            if span.mask is None:
                running.set(wrapped(positions + advance))
            yield span, total

    def _distances(self) -> list[int]:
        return [away for away in range(-self.window.before, self.window.after + 1) if away]


def moved(line: Line, axis: int, index: Any) -> Line:
    """The line that has another index along one axis."""
    return [*line[:axis], index, *line[axis + 1 :]]


def _spans(first: Value, stop: Value, nontemporal: Array | None) -> Iterator[Span]:
    for span in spans(stop - first, nontemporal=nontemporal):
        yield replace(span, start=span.start + first)
