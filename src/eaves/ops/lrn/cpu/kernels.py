"""The CPU kernels of LRN.

`tiles` computes a small window in one go, and a task is one tile of the array. `axis_pass` is one pass of a large
window, and a task is one tile of that pass. windows.py says what a line is.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from eaves.ops.lrn.cpu.formula import Arithmetic
from eaves.ops.lrn.cpu.runs import Runs
from eaves.ops.lrn.cpu.windows import InnerAxis, Line, Windows, moved
from eaves.ops.lrn.problem import Stage, Window
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    ceil_div,
    iota,
    lanes,
    local_array,
    loop,
    maximum,
    minimum,
    real_type,
    spans,
    unravel,
    when,
)
from eaves.runtime.dtypes import int32

RING_BYTES = 88 << 10


@dataclass(frozen=True, eq=False)
class _Tile:
    """A task's work: a range along each outer axis, and a piece of each line there. The arrays start at that piece."""

    x: Array
    out: Array
    firsts: Sequence[Value]
    stops: Sequence[Value]
    length: Value
    windows: Windows
    arithmetic: Arithmetic
    nontemporal: bool

    def lines(self, line: Line, axes: Sequence[int], around: Windows | None = None) -> Iterator[Line]:
        """The tile's lines along these axes, or all those that their windows hold."""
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
        """Prefetch what the next line reads, or the next task if the window stays in one line."""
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
    tile_shape: tuple[Value, ...],
    steps: tuple[Value, ...],
    periods: tuple[Value, ...],
    pitch: Value,
    *,
    window: Window,
    quarters: int,
    nontemporal: bool,
    **scalars: Value,
) -> None:
    """Forward, or backward if there is a `dy`. Lines come from memory once, and from the cache for their neighbours."""
    arithmetic, inner = Arithmetic(quarters, **scalars), list(map(InnerAxis, steps, periods))
    buffers = Windows.make_buffers()
    for task in tasks:
        indices = unravel(task, list(map(ceil_div, x.shape, tile_shape)))
        *firsts, origin = (index * side for index, side in zip(indices, tile_shape, strict=True))
        stops = [minimum(first + side, n) for first, side, n in zip(firsts, tile_shape, x.shape, strict=False)]
        length = minimum(tile_shape[-1], x.shape[-1] - origin)
        windows = Windows(window, x.shape, origin, inner, buffers)
        pieces = x.narrow(-1, origin, length), out.narrow(-1, origin, length)
        tile = _Tile(*pieces, firsts, stops, length, windows, arithmetic, nontemporal)
        if dy is None:
            _forward(tile, scale and scale.narrow(-1, origin, length))
        else:
            _backward(tile, dy.narrow(-1, origin, length), tile_shape, pitch)


def _forward(tile: _Tile, scale: Array | None) -> None:
    window = tile.windows.window
    for line in tile.lines(tile.firsts, window.axes):
        out = tile.out.at(*line)
        for span, squares in tile.windows.sums(tile.squares, line, 0, tile.length, out if tile.nontemporal else None):
            tile.prefetch(tile.x, line, span, window.after)
            out[span], scales = tile.arithmetic.forward(tile.x.at(*line)[span], squares)
            if scale is not None:
                scale.at(*line)[span] = scales


def _backward(tile: _Tile, dy: Array, tile_shape: Sequence[Value], pitch: Value) -> None:
    """Go along the window's first outer axis. Ring buffers hold both parts of the gradient for one window of rows."""
    window, mirror = tile.windows.window, tile.windows.mirrored()
    others = window.axes[1:]
    begin, end = mirror.widened(0, tile.length)
    terms, directs = (local_array(RING_BYTES // real_type().itemsize) for _ in range(2))

    def in_ring(ring: Array, line: Line) -> Array:
        slot = line[window.axes[0]] % window.size if window.axes else 0
        for axis in others:
            slot = slot * (tile_shape[axis] + window.size - 1) + line[axis] - tile.firsts[axis] + window.after
        return ring.narrow(0, slot * pitch - begin, end)

    def store_terms(row: Line) -> None:
        for line in tile.lines(row, others, around=mirror):
            for span, squares in tile.windows.sums(tile.squares, line, begin, end):
                tile.prefetch(tile.x, line, span, window.after)
                tile.prefetch(dy, line, span)
                parts = tile.arithmetic.terms(tile.x.at(*line)[span], dy.at(*line)[span], squares)
                in_ring(terms, line)[span], in_ring(directs, line)[span] = parts

    def stored_terms(line: Line, span: Span) -> Value:
        return in_ring(terms, line)[span]

    def finish(row: Line) -> None:
        for line in tile.lines(row, others):
            out = tile.out.at(*line)
            for span, sums in mirror.sums(stored_terms, line, 0, tile.length, out if tile.nontemporal else None):
                out[span] = tile.arithmetic.gradient(tile.x.at(*line)[span], in_ring(directs, line)[span], sums)

    if not window.axes:
        store_terms(tile.firsts)
        finish(tile.firsts)
        return
    axis = window.axes[0]
    for index in loop(maximum(tile.firsts[axis] - window.after, 0), tile.stops[axis] + window.before):
        with when(index < tile.x.shape[axis]):
            store_terms(moved(tile.firsts, axis, index))
        with when(index - window.before >= tile.firsts[axis]):
            finish(moved(tile.firsts, axis, index - window.before))


def axis_pass(
    tasks: Iterable[Value],
    source: Array,
    x: Array,
    dy: Array,
    out: Array,
    extra: Array | None,
    before: Value,
    after: Value,
    tile_shape: tuple[Value, ...],
    run: Value,
    *,
    stage: int,
    axis: int,
    squares: bool,
    quarters: int,
    **scalars: Value,
) -> None:
    """One `Pass`. `Stage` says which arrays each stage uses, and the others are None.

    A run has up to `run` results, which are vectors. Along an outer axis, a tile is one run long.
    """
    arithmetic, (*outer, width) = Arithmetic(quarters, **scalars), source.shape

    def term(line: Line, span: Span) -> Value:
        values = source.at(*line)[span]
        return values * values if squares else values

    def along_line(line: Line, start: Value, stop: Value) -> Iterator[tuple[Line, Span, Value]]:
        def term_at(place: Value) -> Value:
            return term(line, Span(place, (iota() >= _capped(-place)) & (iota() < _capped(width - place))))

        runs, last = Runs(term_at, (1 - lanes(), width), lanes(), before, after), ceil_div(stop, lanes())
        for first in loop(start // lanes(), last, run):
            for vector, total in runs.sums(first, minimum(first + run, last)):
                yield line, Span.within(vector * lanes(), width), total

    def across_lines(line: Line, start: Value, stop: Value) -> Iterator[tuple[Line, Span, Value]]:
        for span in (part + start for part in spans(stop - start)):

            def term_at(place: Value, span: Span = span) -> Value:
                return term(moved(line, axis, place), span)

            runs = Runs(term_at, (0, outer[axis]), 1, before, after)
            for index, total in runs.sums(line[axis], minimum(line[axis] + run, outer[axis])):
                yield moved(line, axis, index), span, total

    sums = along_line if axis == len(outer) else across_lines
    for task in tasks:
        indices = unravel(task, list(map(ceil_div, source.shape, tile_shape)))
        *first_line, start = (index * side for index, side in zip(indices, tile_shape, strict=True))
        for line, span, total in sums(first_line, start, minimum(start + tile_shape[-1], width)):
            here = (*line, span)
            if stage == Stage.SUMS:
                result, extra_result = total, None
            elif stage == Stage.RESULT:
                result, extra_result = arithmetic.forward(x[here], total)
            elif stage == Stage.TERMS:
                result, extra_result = arithmetic.terms(x[here], dy[here], total)
            else:
                result, extra_result = arithmetic.gradient(x[here], dy[here], total), None
            out[here] = result
            if extra is not None and extra_result is not None:
                extra[here] = extra_result


def _capped(lane: Value) -> Value:
    return minimum(maximum(lane, 0), lanes()).astype(int32)
