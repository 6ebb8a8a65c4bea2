"""Sums over a small window, a vector at a time.

The arrays' last axis is a *line*, into which the planner has merged as many axes as it could. So the window runs along
some of the outer axes, from line to line, and along some *hidden* axes inside each line.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from eaves.ops.lrn.problem import Window
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    intrinsic,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    real_type,
    spans,
    splat,
    stack,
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


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows round one piece of the lines. Places in a line count from that piece's start."""

    window: Window
    """Its axes are the outer ones."""
    shape: Sequence[Value]
    origin: Value
    """Where the piece starts."""
    hidden: Sequence[tuple[Value, Value]]
    """For each hidden axis: the step between neighbours, and the period after which the axis starts over."""
    buffers: Sequence[Array]

    @staticmethod
    def make_buffers() -> list[Array]:
        """Room for a piece that was widened twice, and for reading past its ends."""
        return [stack((PIECE_BYTES + 4 * REACH_BYTES) // real_type().itemsize + lanes()) for _ in range(2)]

    def mirrored(self) -> "Windows":
        return replace(self, window=self.window.mirrored())

    def around(self, axis: int, first: Any, stop: Any) -> tuple[Value, Value]:
        """The lines along an outer axis that the windows of these lines hold."""
        return maximum(first - self.window.before, 0), minimum(stop + self.window.after, self.shape[axis])

    def widened(self, first: Any, stop: Any, done: int = 0) -> tuple[Value, Value]:
        """The part of a line that the windows of this part hold, once `done` of the hidden axes are summed."""
        steps = sum(step for step, _ in self.hidden[done:])
        return (
            maximum(first - self.window.before * steps, -self.origin),
            minimum(stop + self.window.after * steps, self.shape[-1] - self.origin),
        )

    def sums(
        self, terms: Terms, line: Line, first: Any, stop: Any, streams: Array | None = None
    ) -> Iterator[tuple[Span, Value]]:
        """Each span from `first` to `stop`, with its windows' sums. With `streams`, `first` must be 0."""
        begin, end = self.widened(first, stop)
        sums = self._over_lines(terms, line, begin, end, None if self.hidden else streams)
        for done, (step, period) in enumerate(self.hidden, start=1):
            kept = self.buffers[done % 2].narrow(0, REACH_BYTES // real_type().itemsize - begin, end)
            for span, total in sums:
                kept[span] = total
            begin, end = self.widened(first, stop, done)
            sums = self._along_line(kept, step, period, begin, end, streams if done == len(self.hidden) else None)
        return sums

    def _over_lines(
        self, terms: Terms, line: Line, first: Value, stop: Value, streams: Array | None
    ) -> Iterator[tuple[Span, Value]]:
        for span in _spans(first, stop, streams):
            yield span, self._column(terms, line, span, self.window.axes)

    def _column(self, terms: Terms, line: Line, span: Span, axes: Sequence[int]) -> Value:
        """Only the last of the axes is unrolled."""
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
        self, kept: Array, step: Value, period: Value, first: Value, stop: Value, streams: Array | None
    ) -> Iterator[tuple[Span, Value]]:
        """Each lane knows its place in the period, and leaves out the neighbours that lie in another."""
        # Places are 32 bits wide. A piece is short, so a very long period can do without its middle.
        short = minimum(period, _LONGEST_PERIOD)
        limit, advance, narrow_step = (n.astype(int32) for n in (short, lanes() % short, step))
        ramp = iota() % limit

        def wrapped(places: Value) -> Value:
            # Without a comparison, whose latency would bound the whole loop.
            return intrinsic("llvm.umin", places.type, places, places - limit)

        def places_from(start: Any) -> Value:
            place = (self.origin + start) % period
            place = maximum(place - (period - short), minimum(place, _LONGEST_PERIOD // 2))
            return wrapped(ramp + place.astype(int32))

        running = Var(places_from(streams.to_alignment() if streams and streams.has_unit_stride else first))
        for span in _spans(first, stop, streams):
            places = running.get() if span.mask is None else places_from(span.start)
            total = kept[Span(span.start)]
            for away in self._distances():
                is_inside = places >= -away * narrow_step if away < 0 else places < limit - away * narrow_step
                total = where(is_inside, total + kept[Span(span.start + away * step)], total)
            if span.mask is None:
                running.set(wrapped(places + advance))
            yield span, total

    def _distances(self) -> list[int]:
        return [away for away in range(-self.window.before, self.window.after + 1) if away]


def moved(line: Line, axis: int, index: Any) -> Line:
    return [*line[:axis], index, *line[axis + 1 :]]


def _spans(first: Value, stop: Value, streams: Array | None) -> Iterator[Span]:
    for span in spans(stop - first, streams=streams):
        yield replace(span, start=span.start + first)
