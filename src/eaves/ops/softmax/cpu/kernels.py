"""Softmax's CPU kernels. Each is one way to go through memory, and serves any formula.

A row takes three passes: for its maximum, for its total, and to write the results. Only the first reads from memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from eaves.ops.common.exp_sum import each_lane, shift_below
from eaves.ops.softmax.cpu.formula import Softmax, Total
from eaves.ops.softmax.problem import Formula
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    across,
    branches,
    ceil_div,
    exp,
    interleaved,
    lanes,
    local_array,
    loop,
    maximum,
    minimum,
    real,
    real_type,
    shuffle,
    spans,
    splat,
    unravel,
)

RUN = 128
"""At most this many terms are added in a row. Longer sums go on in float64."""

TILE_BYTES = 128 << 10
"""A tile may keep this much of each input between its passes."""

ROW_BYTES = 1 << 20
"""A row may keep this much of its exponentials."""

_PREFETCH_BYTES = 4096


@dataclass(frozen=True, eq=False)
class _Arrays:
    """One part of the input, with the matching parts of dy (in backward) and of the output."""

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
    keeps_exponentials: bool,
    is_long: bool,
    nontemporal: bool,
    **scalars: Value,
) -> None:
    """A task is one row. It comes from memory once, and from the cache after that."""
    exponentials = local_array(ROW_BYTES // real_type().itemsize) if keeps_exponentials else None
    softmax = Softmax(formula, **scalars)
    for task in tasks:
        row = _Arrays(x, dy, out).at(*unravel(task, x.shape[:outer]))
        shift = shift_below(_row_max(row, formula))
        total = _total(row, softmax, shift, is_long, exponentials)
        _finish(row, softmax, shift, softmax.normaliser(total), nontemporal, exponentials)


def summarise_parts(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    summaries: Array,
    *,
    formula: Formula,
    keeps_exponentials: bool,
    **scalars: Value,
) -> None:
    """A task is one part of a row. It may leave its exponentials in `out`, relative to its own maximum."""
    for task in tasks:
        row, index, part = _part(task, _Arrays(x, dy, out), summaries.shape[1])
        summaries[row, index, 0] = row_max = _row_max(part, formula)
        kept = part.out if keeps_exponentials else None
        summaries[row, index, 1] = _total(part, Softmax(formula, **scalars), shift_below(row_max), True, kept)


def finish_parts(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    summaries: Array,
    parts: Value,
    *,
    formula: Formula,
    keeps_exponentials: bool,
    nontemporal: bool,
    **scalars: Value,
) -> None:
    """A task is one part. It merges its row's summaries for itself, which is cheaper than another launch."""
    softmax = Softmax(formula, **scalars)
    for task in tasks:
        row, index, part = _part(task, _Arrays(x, dy, out), parts)
        maxima, totals = summaries[row, 0], summaries[row, 1]
        shift = shift_below(_row_max(_Arrays(maxima, None, maxima), formula))
        terms = Total(softmax)
        for span in spans(maxima.shape[0]):
            terms.add_summaries(maxima.load(span, -math.inf), totals[span], shift)
        normaliser = softmax.normaliser(terms.value(across))
        if keeps_exponentials:
            normaliser *= exp(softmax.scaled(maxima[index] - shift), nonpositive=True)
        _finish(part, softmax, shift, normaliser, nontemporal, part.out if keeps_exponentials else None)


def packed_rows(
    tasks: Iterable[Value],
    x: Array,
    dy: Array | None,
    out: Array,
    *,
    formula: Formula,
    width: int,
    registers: int,
    nontemporal: bool,
    **scalars: Value,
) -> None:
    """Several rows share a vector, which is `registers` wide. A task is `RUN` such vectors."""
    size, softmax = x.shape[0] * width, Softmax(formula, **scalars)
    flat = _Arrays(x, dy, out).each(lambda array: Array(array.pointer, array.dtype, (size,), (1,)))
    fold = partial(_fold_packed, width)
    with interleaved(registers):
        step = lanes() // width * width
        for task in tasks:
            for start in loop(task * RUN * step, minimum((task + 1) * RUN * step, size), step):
                for ahead in range(0, step, lanes() // registers):
                    flat.prefetch(start + ahead + _PREFETCH_BYTES // x.dtype.itemsize)
                for is_whole in branches(start + lanes() <= size) if step == lanes() else [False]:
                    whole = Span(start, nontemporal=flat.out if nontemporal else None)
                    span = whole if is_whole else Span.within(start, minimum(start + step, size))
                    values, gradients = flat.read(span)
                    shift = shift_below(fold(maximum, values)) if formula.subtracts_max else real(0)
                    terms = Total(softmax)
                    exponential = terms.add_terms(values, gradients, shift)
                    normaliser = softmax.normaliser(terms.value(fold))
                    softmax.write(flat.out, span, exponential, gradients, shift, normaliser, is_exponential=True)


def _fold_packed(width: int, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Reduce each row with doubling strides, and leave the result in all its lanes."""
    identity, used = -math.inf if combine is maximum else 0.0, lanes() // width * width
    strides = [1 << level for level in range((width - 1).bit_length())]
    if width.bit_count() == 1:
        for stride in strides:
            vector = combine(shuffle(vector, (i ^ stride for i in range(lanes()))), vector)
        return vector
    for stride in strides:
        partners = (i + stride if i % width + stride < width and i < used else lanes() for i in range(lanes()))
        vector = combine(shuffle(vector, partners, identity), vector)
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
    nontemporal: bool,
    **scalars: Value,
) -> None:
    """The last axis counts rows, and the one before runs along them: each lane has a row of its own.

    A task is a tile. It is kept in a buffer, because lines that lie a large power of two apart evict one another from
    the cache.
    """
    *planes, depth, inner = x.shape
    tile, softmax = vectors * lanes(), Softmax(formula, **scalars)
    kept = _Arrays(_buffer(tile), dy and _buffer(tile), out) if keeps_tile else None
    for task in tasks:
        *plane, index = unravel(task, (*planes, ceil_div(inner, tile)))
        width = inner - index * tile
        block = _Arrays(x, dy, out).at(*plane).narrow(1, index * tile, width)
        for is_whole in branches(width >= tile):
            parts = [Span(start) if is_whole else Span.within(start, width) for start in range(0, tile, lanes())]
            maxima = [Var(splat(-math.inf)) for _ in parts]
            for down in loop(depth):
                for span, row_max in zip(parts, maxima, strict=True):
                    block.at(down).prefetch(span.start + 2 * tile)
                    values, gradients = block.at(down).read(span)
                    row_max.set(maximum(values, row_max))
                    if kept is not None:
                        kept.x[down, Span(span.start)] = values
                        if kept.dy is not None:
                            kept.dy[down, Span(span.start)] = gradients
            shifts = [shift_below(row_max) if formula.subtracts_max else real(0) for row_max in maxima]

            def source(down: Value) -> _Arrays:
                return (kept or block).at(down)  # noqa: B023

            totals = [Total(softmax, wide=is_long) for _ in parts]
            for top in loop(0, depth, RUN) if is_long else [0]:
                recent = [Total(softmax) for _ in parts] if is_long else totals
                for down in loop(top, minimum(top + RUN, depth)):
                    for span, shift, terms in zip(parts, shifts, recent, strict=True):
                        exponential = terms.add_terms(*source(down).read(span), shift)
                        if kept is not None and formula.reuses_exponentials:
                            kept.x[down, Span(span.start)] = exponential
                for total, terms in zip(totals, recent, strict=True) if is_long else ():
                    total.add_sums(terms)
            normalisers = [softmax.normaliser(real(terms.value(each_lane))) for terms in totals]

            for down in loop(depth):
                line = block.out.at(down)
                for span, shift, normaliser in zip(parts, shifts, normalisers, strict=True):
                    destination = Span(span.start, span.mask, line if nontemporal else None)
                    softmax.write(
                        line, destination, *source(down).read(span), shift, normaliser, is_exponential=keeps_tile
                    )


def _buffer(tile: int) -> Array:
    return local_array((TILE_BYTES // real_type().itemsize // tile, tile))


def _part(task: Value, arrays: _Arrays, parts: Value) -> tuple[Value, Value, _Arrays]:
    """A task's row, the number of its part, and that part."""
    row, index, width = task // parts, task % parts, arrays.x.shape[-1]
    length = ceil_div(width, parts * lanes()) * lanes()
    start = minimum(index * length, width)
    return row, index, arrays.at(*unravel(row, arrays.x.shape[:-1])).narrow(0, start, minimum(length, width - start))


def _row_max(row: _Arrays, formula: Formula) -> Value:
    if not formula.subtracts_max:
        return real(0)
    maxima = [Var(splat(-math.inf)) for _ in range(4)]
    for line in row.lines():
        for span in spans(line.x.shape[0], unroll=len(maxima)):
            maxima[span.unroll_index].set(maximum(line.x.load(span, -math.inf), maxima[span.unroll_index]))
    first, second, third, fourth = maxima
    return across(maximum, maximum(maximum(first, second), maximum(third, fourth)))


def _total(row: _Arrays, softmax: Softmax, shift: Value, is_long: bool, exponentials: Array | None = None) -> Value:
    whole = Total(softmax, wide=is_long)
    for line in row.lines():
        width = line.x.shape[0]
        for start in loop(0, width, RUN * lanes()) if is_long else [0]:
            terms = Total(softmax) if is_long else whole
            for span in spans(minimum(width - start, RUN * lanes())):
                # While this pass computes, fetch what the next row's first pass will want.
                line.prefetch(start + span.start + maximum(width, _PREFETCH_BYTES // line.x.dtype.itemsize))
                exponential = terms.add_terms(*line.read(span + start), shift)
                if exponentials is not None:
                    exponentials[span + start if exponentials is row.out else Span(start + span.start)] = exponential
            if is_long:
                whole.add_sums(terms)
    return real(whole.value(across))


def _finish(
    row: _Arrays, softmax: Softmax, shift: Value, normaliser: Value, nontemporal: bool, exponentials: Array | None
) -> None:
    for line in row.lines():
        for span in spans(line.x.shape[0], nontemporal=line.out if nontemporal else None):
            values, gradients = line.read(span) if exponentials is None else (exponentials[span], splat(0.0))
            softmax.write(line.out, span, values, gradients, shift, normaliser, is_exponential=exponentials is not None)
