"""The CPU kernels: `tiles` for a small window, and `sweep` for one pass of a large one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eaves.ops.lrn.cpu_formula import Arithmetic
from eaves.ops.lrn.cpu_windows import Line, Windows, moved
from eaves.ops.lrn.passes import RESULT, SUMS, TERMS
from eaves.ops.lrn.problem import Window
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    ceil_div,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    real_type,
    spans,
    splat,
    stack,
    unravel,
    when,
)
from eaves.runtime.dtypes import int32

RING_BYTES = 88 << 10
SWEPT_PIECE = 1024


@dataclass(frozen=True, eq=False)
class _Tile:
    """A task's box: a range along each outer axis, and a piece of each line there. The arrays start at that piece."""

    x: Array
    out: Array
    firsts: Sequence[Value]
    stops: Sequence[Value]
    length: Value
    windows: Windows
    arithmetic: Arithmetic
    streams: bool

    def lines(self, line: Line, axes: Sequence[int], around: Windows | None = None) -> Iterator[Line]:
        """The box's lines along these axes, or all those that their windows hold."""
        if not axes:
            yield line
            return
        bounds = self.firsts[axes[0]], self.stops[axes[0]]
        for index in loop(*(around.around(axes[0], *bounds) if around else bounds)):
            yield from self.lines(moved(line, axes[0], index), axes[1:], around)

    def squares(self, line: Line, span: Span) -> Value:
        values = self.x.at(*line)[span]
        return values * values

    def prefetch(self, array: Array, line: Line, span: Span, lead: int = 0) -> None:
        """What the next line will want, or the next task if the window stays in one line."""
        axes = self.windows.window.axes
        if array.has_unit_stride and axes:
            array.prefetch(*moved(line, axes[0], line[axes[0]] + lead + 1), span.start)
        elif array.has_unit_stride:
            array.prefetch(*line, span.start + self.length)


def tiles(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    scale: Array | None,
    box: tuple[Value, ...],
    steps: tuple[Value, ...],
    periods: tuple[Value, ...],
    pitch: Value,
    *,
    window: Window,
    quarters: int,
    streams: bool,
    **scalars: Value,
) -> None:
    """A task is one box of the array. Lines come from memory once, and from the cache for their neighbours."""
    arithmetic, hidden = Arithmetic(quarters, **scalars), list(zip(steps, periods, strict=True))
    buffers = Windows.make_buffers()
    for task in tasks:
        place = unravel(task, list(map(ceil_div, x.shape, box)))
        *firsts, origin = (index * side for index, side in zip(place, box, strict=True))
        stops = [minimum(first + side, n) for first, side, n in zip(firsts, box, x.shape, strict=False)]
        length = minimum(box[-1], x.shape[-1] - origin)
        windows = Windows(window, x.shape, origin, hidden, buffers)
        pieces = x.narrow(-1, origin, length), out.narrow(-1, origin, length)
        tile = _Tile(*pieces, firsts, stops, length, windows, arithmetic, streams)
        if dy is None:
            _forward(tile, scale and scale.narrow(-1, origin, length))
        else:
            _backward(tile, dy.narrow(-1, origin, length), box, pitch)


def _forward(tile: _Tile, scale: Array | None) -> None:
    window = tile.windows.window
    for line in tile.lines(tile.firsts, window.axes):
        out = tile.out.at(*line)
        for span, squares in tile.windows.sums(tile.squares, line, 0, tile.length, out if tile.streams else None):
            tile.prefetch(tile.x, line, span, window.after)
            out[span], scales = tile.arithmetic.forward(tile.x.at(*line)[span], squares)
            if scale is not None:
                scale.at(*line)[span] = scales


def _backward(tile: _Tile, dy: Array, box: Sequence[Value], pitch: Value) -> None:
    """Walk the window's first outer axis, with the two parts of the gradient in rings of as many rows as it has."""
    window, mirror = tile.windows.window, tile.windows.mirrored()
    others = window.axes[1:]
    begin, end = mirror.widened(0, tile.length)
    terms, directs = (stack(RING_BYTES // real_type().itemsize) for _ in range(2))

    def kept(ring: Array, line: Line) -> Array:
        slot = line[window.axes[0]] % window.size if window.axes else 0
        for axis in others:
            slot = slot * (box[axis] + window.size - 1) + line[axis] - tile.firsts[axis] + window.after
        return ring.narrow(0, slot * pitch - begin, end)

    def keep_terms(row: Line) -> None:
        for line in tile.lines(row, others, around=mirror):
            for span, squares in tile.windows.sums(tile.squares, line, begin, end):
                tile.prefetch(tile.x, line, span, window.after)
                tile.prefetch(dy, line, span)
                parts = tile.arithmetic.terms(tile.x.at(*line)[span], dy.at(*line)[span], squares)
                kept(terms, line)[span], kept(directs, line)[span] = parts

    def kept_terms(line: Line, span: Span) -> Value:
        return kept(terms, line)[span]

    def finish(row: Line) -> None:
        for line in tile.lines(row, others):
            out = tile.out.at(*line)
            for span, sums in mirror.sums(kept_terms, line, 0, tile.length, out if tile.streams else None):
                out[span] = tile.arithmetic.gradient(tile.x.at(*line)[span], kept(directs, line)[span], sums)

    if not window.axes:
        keep_terms(tile.firsts)
        finish(tile.firsts)
        return
    axis = window.axes[0]
    for index in loop(maximum(tile.firsts[axis] - window.after, 0), tile.stops[axis] + window.before):
        with when(index < tile.x.shape[axis]):
            keep_terms(moved(tile.firsts, axis, index))
        with when(index - window.before >= tile.firsts[axis]):
            finish(moved(tile.firsts, axis, index - window.before))


def sweep(
    tasks: Iterable[Value],
    source: Array,
    x: Array,
    dy: Array,
    out: Array,
    extra: Array | None,
    before: Value,
    after: Value,
    *,
    stage: int,
    axis: int,
    squares: bool,
    quarters: int,
    **scalars: Value,
) -> None:
    """One pass: see `Pass`, also for which arrays are None. A task is a piece of one line."""
    arithmetic, (*outer, width) = Arithmetic(quarters, **scalars), source.shape

    def sums(line: Line, span: Span) -> Value:
        is_along_line = axis == len(outer)

        def term(away: Value) -> Value:
            if is_along_line:
                start = span.start + away
                is_inside = (iota() >= _capped(-start)) & (iota() < _capped(width - start))
                values = source.at(*line)[Span(start, is_inside)]
            else:
                values = source.at(*moved(line, axis, line[axis] + away))[span]
            return values * values if squares else values

        first, last = (span.start, span.start + lanes() - 1) if is_along_line else (line[axis], line[axis])
        return _sum_between(term, maximum(-before, -last), minimum(after + 1, source.shape[axis] - first))

    for task in tasks:
        *line, piece = unravel(task, (*outer, ceil_div(width, SWEPT_PIECE)))
        for part in spans(minimum(width - piece * SWEPT_PIECE, SWEPT_PIECE)):
            span = part + piece * SWEPT_PIECE
            here, total = (*line, span), sums(line, span)
            if stage == SUMS:
                results: Sequence[Value] = [total]
            elif stage == RESULT:
                results = arithmetic.forward(x[here], total)
            elif stage == TERMS:
                results = arithmetic.terms(x[here], dy[here], total)
            else:
                results = [arithmetic.gradient(x[here], dy[here], total)]
            out[here] = results[0]
            if extra is not None:
                extra[here] = results[1]


def _sum_between(term: Callable[[Value], Value], first: Any, stop: Any, step: int = 1024) -> Value:
    """In three levels, since one long chain of additions would drift."""
    total = Var(splat(0.0))
    for index in loop(first, stop, step):
        total += term(index) if step == 1 else _sum_between(term, index, minimum(index + step, stop), step // 32)
    return total.get()


def _capped(lane: Value) -> Value:
    return minimum(maximum(lane, 0), lanes()).astype(int32)
