"""The CPU kernels: each is one way of walking memory, for any formula."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from eaves.ops.softmax.cpu_formula import Output, Tally, shift_of
from eaves.ops.softmax.problem import Formula
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    across,
    branches,
    ceil_div,
    interleaved,
    lanes,
    loop,
    maximum,
    minimum,
    real,
    real_type,
    shuffle,
    spans,
    splat,
    stack,
    unravel,
)

RUN = 128
"""At most this many terms are added in a row. Longer sums go on in float64."""

STACK_BYTES = 128 << 10
_PREFETCH_BYTES = 4096


@dataclass(frozen=True, eq=False)
class _Arrays:
    """The same part of the input, its gradient (in backward) and the output."""

    x: Array
    dy: Array | None
    out: Array

    def at(self, *indices: Any) -> "_Arrays":
        return self.each(lambda array: array.at(*indices))

    def narrow(self, axis: int, start: Any, length: Any) -> "_Arrays":
        return self.each(lambda array: array.narrow(axis, start, length))

    def lines(self) -> Iterator["_Arrays"]:
        """Each run along the last axis."""
        if self.x.ndim == 1:
            yield self
        else:
            for index in loop(self.x.shape[0]):
                yield from self.at(index).lines()

    def read(self, span: Span) -> tuple[Value, Value]:
        """Lanes outside the span add nothing to a total."""
        return (self.x.load(span, -math.inf), splat(0.0)) if self.dy is None else (self.x[span], self.dy[span])

    def prefetch(self, index: Any) -> None:
        for array in (self.x, self.dy):
            if array is not None and array.has_unit_stride:
                array.prefetch(index)

    def each(self, change: Callable[[Array], Array]) -> "_Arrays":
        return _Arrays(change(self.x), self.dy and change(self.dy), change(self.out))


def rows(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    *,
    formula: Formula,
    outer: int,
    keeps_powers: bool,
    is_long: bool,
    streams: bool,
    **scalars: Value,
) -> None:
    """A task is one row. It comes from memory once, and from the cache after that."""
    powers = _stack_of(1).at(0) if keeps_powers and not (formula.log or formula.backward) else None
    for task in tasks:
        row = _Arrays(x, dy, out).at(*unravel(task, x.shape[:outer]))
        shift = shift_of(_peak(row, formula))
        total = _total(row, formula, shift, is_long, powers)
        _finish(row, Output(formula, **scalars), shift, total, streams, powers)


def summarise_parts(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    summaries: Array,
    *,
    formula: Formula,
    **scalars: Value,
) -> None:
    for task in tasks:
        row, index, part = _part(task, _Arrays(x, dy, out), summaries.shape[1])
        summaries[row, index, 0] = peak = _peak(part, formula)
        summaries[row, index, 1] = _total(part, formula, shift_of(peak), True)


def finish_parts(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    summaries: Array,
    parts: Value,
    *,
    formula: Formula,
    streams: bool,
    **scalars: Value,
) -> None:
    """Each task merges its row's summaries for itself, which is cheaper than another launch."""
    for task in tasks:
        row, _, part = _part(task, _Arrays(x, dy, out), parts)
        peaks, totals = summaries[row, 0], summaries[row, 1]
        shift = shift_of(_peak(_Arrays(peaks, None, peaks), formula))
        tally = Tally(formula)
        for span in spans(peaks.shape[0]):
            tally.add_summaries(peaks.load(span, -math.inf), totals[span], shift)
        _finish(part, Output(formula, **scalars), shift, tally.total(across), streams)


def packed_rows(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    *,
    formula: Formula,
    width: int,
    registers: int,
    streams: bool,
    **scalars: Value,
) -> None:
    """Rows so short that several share a vector, which is `registers` wide."""
    size, output = x.shape[0] * width, Output(formula, **scalars)
    flat = _Arrays(x, dy, out).each(lambda array: Array(array.pointer, array.dtype, (size,), (1,)))
    fold = partial(_fold_packed, width)
    with interleaved(registers):
        step = lanes() // width * width
        for task in tasks:
            for start in loop(task * RUN * step, minimum((task + 1) * RUN * step, size), step):
                for ahead in range(0, step, lanes() // registers):
                    flat.prefetch(start + ahead + _PREFETCH_BYTES // x.dtype.itemsize)
                for is_whole in branches(start + lanes() <= size) if step == lanes() else [False]:
                    whole = Span(start, streams=flat.out if streams else None)
                    span = whole if is_whole else Span.within(start, minimum(start + step, size))
                    values, gradients = flat.read(span)
                    shift = shift_of(fold(maximum, values)) if formula.subtracts_peak else real(0)
                    tally = Tally(formula)
                    power = tally.add(values, gradients, shift)
                    normaliser = output.normaliser(tally.total(fold))
                    output.write(flat.out, span, power, gradients, shift, normaliser, is_power=True)


def _fold_packed(width: int, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Gather each row into its first lane, with doubling strides, and hand the result back to all its lanes."""
    nothing, used = -math.inf if combine is maximum else 0.0, lanes() // width * width
    for stride in (1 << level for level in range((width - 1).bit_length())):
        partners = (i + stride if i % width + stride < width and i < used else lanes() for i in range(lanes()))
        vector = combine(shuffle(vector, partners, nothing), vector)
    return shuffle(vector, (i - i % width for i in range(lanes())))


def columns(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    *,
    formula: Formula,
    vectors: int,
    keeps_tile: bool,
    is_long: bool,
    streams: bool,
    **scalars: Value,
) -> None:
    """The last axis counts rows, and the one before runs along them: each lane has a row of its own.

    A tile is kept on the stack, because lines that lie a large power of two apart evict one another from the cache.
    """
    *planes, depth, inner = x.shape
    tile, output = vectors * lanes(), Output(formula, **scalars)
    kept = _Arrays(_stack_of(tile), dy and _stack_of(tile), out) if keeps_tile else None
    for task in tasks:
        *plane, index = unravel(task, (*planes, ceil_div(inner, tile)))
        width = inner - index * tile
        block = _Arrays(x, dy, out).at(*plane).narrow(1, index * tile, width)
        for is_whole in branches(width >= tile):
            parts = [Span(start) if is_whole else Span.within(start, width) for start in range(0, tile, lanes())]
            peaks = [Var(splat(-math.inf)) for _ in parts]
            for down in loop(depth):
                for span, peak in zip(parts, peaks, strict=True):
                    block.at(down).prefetch(span.start + 2 * tile)
                    values, gradients = block.at(down).read(span)
                    peak.set(maximum(values, peak))
                    if kept is not None:
                        kept.x[down, span] = values
                        if kept.dy is not None:
                            kept.dy[down, span] = gradients
            shifts = [shift_of(peak) if formula.subtracts_peak else real(0) for peak in peaks]

            def source(down: Value) -> _Arrays:
                return (kept or block).at(down)  # noqa: B023

            tallies = [Tally(formula, wide=is_long) for _ in parts]
            for down in loop(depth):
                for span, shift, tally in zip(parts, shifts, tallies, strict=True):
                    power = tally.add(*source(down).read(span), shift)
                    if kept is not None:
                        kept.x[down, span] = power
            normalisers = [output.normaliser(real(tally.total(lambda _, vector: vector))) for tally in tallies]

            for down in loop(depth):
                line = block.out.at(down)
                for span, shift, normaliser in zip(parts, shifts, normalisers, strict=True):
                    where_to = Span(span.start, span.mask, line if streams else None)
                    output.write(line, where_to, *source(down).read(span), shift, normaliser, is_power=keeps_tile)


def _stack_of(line: int) -> Array:
    count = STACK_BYTES // real_type().itemsize
    return stack((1, count) if line == 1 else (count // line, line))


def _part(task: Value, arrays: _Arrays, parts: Value) -> tuple[Value, Value, _Arrays]:
    """A task's row, the number of its part, and that part."""
    row, index, width = task // parts, task % parts, arrays.x.shape[-1]
    length = ceil_div(width, parts * lanes()) * lanes()
    start = minimum(index * length, width)
    return row, index, arrays.at(*unravel(row, arrays.x.shape[:-1])).narrow(0, start, minimum(length, width - start))


def _peak(row: _Arrays, formula: Formula) -> Value:
    if not formula.subtracts_peak:
        return real(0)
    peaks = [Var(splat(-math.inf)) for _ in range(4)]
    for line in row.lines():
        for span in spans(line.x.shape[0], unroll=len(peaks)):
            peaks[span.turn].set(maximum(line.x.load(span, -math.inf), peaks[span.turn]))
    return across(maximum, maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3])))


def _total(row: _Arrays, formula: Formula, shift: Value, is_long: bool, powers: Array | None = None) -> Value:
    whole = Tally(formula, wide=is_long)
    for line in row.lines():
        width = line.x.shape[0]
        for start in loop(0, width, RUN * lanes()) if is_long else [0]:
            tally = Tally(formula) if is_long else whole
            for span in spans(minimum(width - start, RUN * lanes())):
                # While this pass computes, fetch what the next row's first pass will want.
                line.prefetch(start + span.start + maximum(width, _PREFETCH_BYTES // line.x.dtype.itemsize))
                power = tally.add(*line.read(span + start), shift)
                if powers is not None:
                    powers[Span(start + span.start)] = power
            if is_long:
                whole.add_tally(tally)
    return real(whole.total(across))


def _finish(
    row: _Arrays, output: Output, shift: Value, total: Value, streams: bool, powers: Array | None = None
) -> None:
    normaliser = output.normaliser(total)
    for line in row.lines():
        for span in spans(line.x.shape[0], streams=line.out if streams else None):
            values, gradients = line.read(span) if powers is None else (powers[span], splat(0.0))
            output.write(line.out, span, values, gradients, shift, normaliser, is_power=powers is not None)
