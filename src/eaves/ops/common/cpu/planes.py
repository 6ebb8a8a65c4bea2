"""A norm's two passes over values whose neighbours in memory share their statistics, as in NCHW."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from eaves.ops.common.cpu.epilogue import Coefficients, GradientSums
from eaves.ops.common.cpu.lines import Lines, runs
from eaves.ops.common.cpu.moments import Moments, assign, wide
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
    splat,
    when,
    where,
)
from eaves.runtime.dtypes import int32
from eaves.runtime.view import ALIGNMENT

_RUN = 32
"""About how many vectors are added up in the compute type, and about one pivot."""
_LONGEST_SUM = 128
_SHORT_PLANE_BYTES = 512


@dataclass(frozen=True, eq=False)
class Part:
    """One of `parts` of the values `[:, member, :]`: a batch's channel, or a sample's group."""

    lines: Lines
    lengths: Array | None
    member: Value
    index: Value
    parts: Value

    def planes(self, *, clears_padding: bool = False) -> Iterator[tuple[Value, Lines]]:
        """The stretch that it has of each plane, after the plane's index along the first axis."""
        outer, _, middle = self.lines.x.shape
        for plane, start, padding, stop in runs(self.index, self.parts, outer, middle, self.lengths):
            yield plane, self.lines.line(plane, self.member, start=start, stop=padding)
            if clears_padding and self.lengths is not None:
                self.lines.line(plane, self.member, start=padding, stop=stop).clear()

    def stretches(self, *, clears_padding: bool = False) -> Iterator[Lines]:
        return (line for _, line in self.planes(clears_padding=clears_padding))

    def joined(self) -> "Part":
        """A part of x alone, in which planes that follow one another without a gap are one plane."""
        x = self.lines.x
        outer, members, middle = x.shape
        is_gapless = x.strides[0] == middle
        x = replace(x, shape=(where(is_gapless, 1, outer), members, where(is_gapless, outer * middle, middle)))
        return replace(self, lines=replace(self.lines, tensors={"x": x}))

    def write(self, line: Lines, coefficients: Coefficients, *, prefetches: bool) -> None:
        x = self.lines.x
        ahead = where(x.shape[2] * x.dtype.itemsize < _SHORT_PLANE_BYTES, 2, 1) * x.strides[1]
        for span in line.spans(unroll=2):
            if prefetches and span.unroll_index * lanes() * x.dtype.itemsize % ALIGNMENT == 0:
                # This pass finds its own values in the cache, so memory is free to bring the next member's.
                line.prefetch(span.start + ahead, results=not line.formula.nontemporal)
            line.write(span, coefficients)

    def write_overlapping(self, line: Lines, coefficients: Coefficients, *, prefetches: bool) -> None:
        """For a line of a vector or more. The last vector overlaps the one before, since masked stores are slow."""
        length = line.x.shape[0]
        last = Span(length - lanes())
        inputs = line.read(last, coefficients)
        self.write(line.line(start=0, stop=(length - 1) & -lanes()), coefficients, prefetches=prefetches)
        line.write(last, coefficients, inputs)


def _short_runs(lines: Iterable[Lines]) -> Iterator[Lines]:
    for line in lines:
        for start in loop(0, line.x.shape[0], _RUN * lanes()):
            yield line.line(start=start, stop=minimum(start + _RUN * lanes(), line.x.shape[0]))


def _total(terms: list[Var]) -> Value:
    first, second, third, fourth = terms
    return (first + second) + (third + fourth)


def moments_of(lines: Iterable[Lines]) -> Moments:
    """Each lane keeps moments of its own until the end."""
    total = Moments(*(Var(wide(splat(0.0))) for _ in Moments._fields))
    pivot, seen, pending, due = Var(splat(0.0)), Var(splat(0.0)), Var(0), Var(_RUN * lanes() // 2)
    sums, squares = ([Var(splat(0.0)) for _ in range(4)] for _ in range(2))

    def flush() -> None:
        assign(total, total.extended(_total(sums), _total(squares), pivot, seen))
        pivot.set(total.pivot)
        for partial in (*sums, *squares, seen, pending):
            partial.set(0)

    for run in _short_runs(lines):
        length = run.x.shape[0]
        pivot.set(where(real(total.size) + seen == 0, run.x[Span.within(0, length)], pivot))
        for span in run.spans(unroll=4):
            gap = span.where(run.x[span] - pivot)
            sums[span.unroll_index] += gap
            squares[span.unroll_index].set(fma(gap, gap, squares[span.unroll_index]))
        seen += real((length.astype(int32) + (lanes() - 1) - iota()) >> lanes().bit_length() - 1)
        pending += length
        with when(pending >= due):
            flush()
            # The next sums wait for this pivot. As it comes from more values, it can serve more of them.
            due.set(minimum(2 * due, _LONGEST_SUM * lanes()))
    flush()
    return total.across_lanes()


def gradient_sums_of(lines: Iterable[Lines], coefficients: Coefficients) -> GradientSums:
    totals = GradientSums(*(Var(wide(splat(0.0))) for _ in GradientSums._fields))
    for run in _short_runs(lines):
        even, odd = recent = [GradientSums(Var(splat(0.0)), Var(splat(0.0))) for _ in range(2)]
        for span in run.spans(unroll=2):
            run.add_gradient(recent[span.unroll_index], span, coefficients)
        assign(totals, totals.merged(even.merged(odd)))
    return GradientSums(*(across(Value.__add__, total) for total in totals))
