"""The CPU kernel for tensors whose neighbours in memory belong to one channel, as in NCHW."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from eaves.ops.batch_norm.cpu_formula import Channels, Coefficients, Tally, assign, publish, wide
from eaves.ops.batch_norm.cpu_lines import APPLY, GATHER, WHOLE, Formula, Lines, runs
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    across,
    fma,
    iota,
    lanes,
    loop,
    minimum,
    real,
    shuffle,
    splat,
    unravel,
    when,
    where,
)
from eaves.runtime.dtypes import int32

_RUN = 32
"""About how many vectors are added up in the compute type, and about one pivot."""
_SHORT_PLANE_BYTES = 512


def planes(
    tasks: Iterable[Value],
    lengths: Array | None,
    mask: Array | None,
    sums: Array | None,
    counts: Array | None,
    parts: Value,
    *,
    formula: Formula,
    phase: str,
    **arrays: Any,
) -> None:
    """Tensors are (outer, channels, middle). A task is a part of a channel, or all of it: then it stays cached."""
    lines, others = Lines.among(arrays, formula, mask)
    channels, count = Channels(**others), lines.x.shape[1]
    for task in tasks:
        index, channel = unravel(parts * count - 1 - task if phase == GATHER else task, (parts, count))
        part = _Part(lines, lengths, channel, index, parts)
        fields = _backward(part, channels, sums, phase) if lines.is_backward else _forward(part, channels, phase)
        if phase == GATHER:
            publish(sums, counts, index, channel, fields)


@dataclass(frozen=True, eq=False)
class _Part:
    lines: Lines
    lengths: Array | None
    channel: Value
    index: Value
    parts: Value

    def stretches(self, *, clears_padding: bool) -> Iterator[Lines]:
        outer, _, middle = self.lines.x.shape
        for sample, start, padding, stop in runs(self.index, self.parts, outer, middle, self.lengths):
            yield self.lines.line(sample, self.channel, start=start, stop=padding)
            if clears_padding and self.lengths is not None:
                self.lines.line(sample, self.channel, start=padding, stop=stop).clear()

    def short_runs(self, *, clears_padding: bool) -> Iterator[Lines]:
        for line in self.stretches(clears_padding=clears_padding):
            for start in loop(0, line.x.shape[0], _RUN * lanes()):
                yield line.line(start=start, stop=minimum(start + _RUN * lanes(), line.x.shape[0]))

    def write(self, coefficients: Coefficients, phase: str) -> None:
        x = self.lines.x
        ahead = where(x.shape[2] * x.dtype.itemsize < _SHORT_PLANE_BYTES, 2, 1) * x.strides[1]
        for line in self.stretches(clears_padding=True):
            for span in line.spans():
                if phase == WHOLE:
                    # This pass finds its own channel in the cache, so memory is free to bring the next.
                    line.prefetch(span.start + ahead, results=not line.formula.streams)
                line.write(span, coefficients)


def _forward(part: _Part, channels: Channels, phase: str) -> Any:
    tally = None if phase == APPLY else _tally(part)
    if tally is not None and phase == WHOLE:
        channels.settle_batch(part.channel, tally, tally.values)
    if phase != GATHER:
        part.write(Coefficients.of(channels.saved, part.channel), phase)
    return tally


def _backward(part: _Part, channels: Channels, sums: Array | None, phase: str) -> Any:
    channel, is_coupled = part.channel, part.lines.formula.is_coupled
    coefficients = Coefficients.of(channels.saved, channel)
    if phase == APPLY:
        totals = [] if sums is None else [sums[0, 0, channel], sums[0, 1, channel]]
    else:
        totals = _gradient_sums(part, coefficients)
    if phase == WHOLE:
        channels.settle_gradients(channel, *totals)
    if is_coupled and phase != GATHER:
        part.write(coefficients.coupled(channels.saved, channel, *totals), phase)
    elif phase == APPLY:
        part.write(coefficients, phase)
    return totals


def _tally(part: _Part) -> Tally:
    """Each lane keeps a tally of its own until the end."""
    fields = [Var(wide(splat(0.0))) for _ in Tally._fields]
    total = Tally(*fields)
    pivot, seen, pending = Var(splat(0.0)), Var(splat(0.0)), Var(0)
    sums, products = ([Var(splat(0.0)) for _ in range(2)] for _ in range(2))

    def flush() -> None:
        assign(fields, total.extended(sums[0] + sums[1], products[0] + products[1], pivot, seen))
        pivot.set(total.pivot)
        for partial in (*sums, *products, seen, pending):
            partial.set(0)

    for run in part.short_runs(clears_padding=False):
        length = run.x.shape[0]
        pivot.set(where(real(total.values) + seen == 0, run.x[Span.within(0, length)], pivot))
        for span in run.spans(unroll=2):
            gap = span.where(run.x[span] - pivot)
            sums[span.turn] += gap
            products[span.turn].set(fma(gap, gap, products[span.turn]))
        seen += real((length.astype(int32) + (lanes() - 1) - iota()) >> lanes().bit_length() - 1)
        pending += length
        with when(pending >= _RUN * lanes() // 2):
            flush()
    flush()
    tally, width = total, lanes()
    while width := width // 2:
        low, high = (Tally(*(shuffle(field, range(first, first + width)) for field in tally)) for first in (0, width))
        tally = low.merged(high)
    return Tally(*(field[0] for field in tally))


def _gradient_sums(part: _Part, coefficients: Coefficients) -> list[Value]:
    totals = [Var(wide(splat(0.0))) for _ in range(2)]
    for run in part.short_runs(clears_padding=not part.lines.formula.is_coupled):
        partials = [Var(splat(0.0)) for _ in totals]
        for span in run.spans():
            run.add_gradient(partials, span, coefficients)
        assign(totals, [total + partial for total, partial in zip(totals, partials, strict=True)])
    return [across(Value.__add__, total.get()) for total in totals]
