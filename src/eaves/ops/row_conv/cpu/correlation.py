"""The sums of the CPU kernels. Each is a correlation down one vector of channels, for a block of results at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eaves.ops.row_conv.cpu.staging import WHOLE
from eaves.runtime.cpu.simd import Array, Value, Var, branches, fma, loop, maximum, minimum, splat, when, where
from eaves.runtime.dtypes import float64

RUN = 256
"""At most this many terms are added in a row."""
SMALLEST_BLOCK = 4
"""A block is the sums that a kernel holds in registers: a multiple of this many."""
SPARE_SUMS = SMALLEST_BLOCK - 1
"""The weights' gradient is summed for whole blocks of taps, so for up to this many too many."""

_UNROLL = 4
_FEWEST_REGISTERS = 16

Counts = Callable[[Value, int], Value]
"""Whether a term counts, from the index of its factor and that of its sum."""


class Taps(NamedTuple):
    """A filter's shape. The planner gives integers, and the kernel gets run-time values."""

    context: Any
    lookback: Any
    dilation: Any
    """The dilation is None where the taps are adjacent."""


@dataclass(frozen=True, eq=False)
class Reach:
    """The taps that reach some row of one sequence. A filter that is far longer costs no more than these."""

    first: Value
    count: Value
    before: Value
    after: Value
    """`before` and `after` say how many rows the taps reach on each side of a result."""
    dilation: Value | None
    block: int
    is_deep: bool
    """Whether there may be more than RUN."""
    links: Array | None = None
    """With a chunk in which some tap does not count, those of its rows."""
    state_rows: Value | None = None
    """How many of that chunk's first rows lie in the state. They have no results, and no links."""

    @staticmethod
    def of(
        taps: Taps, length: Value, *, has_state: bool, block: int = SMALLEST_BLOCK, is_deep: bool = False
    ) -> "Reach":
        step = 1 if taps.dilation is None else taps.dilation
        most = maximum(length - 1, 0) // step
        lookback = taps.lookback if has_state else minimum(taps.lookback, most)
        lookahead = minimum(taps.context - 1 - taps.lookback, most)
        count = lookback + 1 + lookahead
        first = taps.lookback - lookback
        return Reach(first, count, lookback * step, lookahead * step, taps.dilation, block, is_deep)

    def counts(self, row: Any, tap: Any) -> Value:
        """Whether one of these taps counts in the result of a row."""
        assert self.links is not None
        if self.state_rows is None:
            link = self.links.at(row).load_integers()
        else:
            link = where(self.state_rows > row, 0, self.links.at(maximum(row, self.state_rows)).load_integers())
        return (link >> (self.first + tap) & 1) != 0

    def clear_padding(self, column: Array, rows: Value) -> None:
        """A row in whose result not even its own tap counts is padding."""
        for row in () if self.links is None else loop(rows):
            with when(~self.counts(row, self.count - 1)):
                column[row, WHOLE] = 0.0


def links_for(
    reach: Reach, links: Array | None, sequence: Value, start: Value, stop: Value, *, in_state: bool = False
) -> Iterator[Reach]:
    """Emits the loop's body twice if there are links, since few chunks have a boundary and need to test each term.

    With `in_state`, `start` may be negative.
    """
    if links is None:
        yield reach
        return
    own, state_rows = links.at(sequence).narrow(0, start, 0), maximum(-start, 0) if in_state else None
    common = Var(-1 if state_rows is None else where(state_rows > 0, 0, -1))
    for row in loop(0 if state_rows is None else state_rows, stop - start):
        common.set(common & own.at(row).load_integers())
    every_tap = (1 << (reach.first + reach.count)) - 1
    for has_boundary in branches((common & every_tap) != every_tap):
        yield replace(reach, links=own, state_rows=state_rows) if has_boundary else reach


def filter_block(
    reach: Reach, weights: Array, window: Array, row: Value, initial: Value, *, mirrored: bool = False
) -> list[Value]:
    """The block of results whose windows begin at `row`. The mirrored filter gives dx from dz."""
    last, step = reach.count - 1, 1 if reach.dilation is None else reach.dilation
    taps = weights.narrow(0, reach.first + last if mirrored else reach.first, reach.count)
    if mirrored:
        taps = replace(taps, strides=(-taps.strides[0], 1))

    def counts(tap: Value, index: int) -> Value:
        return reach.counts(row + index + tap, last - tap) if mirrored else reach.counts(row + index, tap)

    def run(first: Any, count: Value, start: Value) -> list[Value]:
        factors, near = taps.narrow(0, first, count), window.narrow(0, row + first * step, 0)
        if reach.dilation is None and reach.links is None:
            return _correlate(factors, near, start, reach.block)
        return _correlate_apart(factors, near, start, reach.block, (step, 1), None if reach.links is None else counts)

    if not reach.is_deep:
        return run(0, reach.count, initial)
    totals = [Var(initial.astype(float64)) for _ in range(reach.block)]
    for tap in loop(0, reach.count, RUN):
        for total, part in zip(totals, run(tap, minimum(reach.count - tap, RUN), splat(0.0)), strict=True):
            total += part
    return [total.get() for total in totals]


def add_sums(reach: Reach, sums: Array, dz: Array, signal: Array, with_bias: bool) -> None:
    """The weights' gradient is the same correlation, with dz in the place of the taps. `sums` has the bias first."""
    for row in loop(0, dz.shape[0], RUN):
        run = dz.narrow(0, row, minimum(dz.shape[0] - row, RUN))
        for tap, parts in _products(reach, run, signal.narrow(0, row, 0), row):
            for index, part in enumerate(parts, 1):
                sums[reach.first + tap + index, WHOLE] = sums[reach.first + tap + index, WHOLE] + part
        if with_bias:
            total = Var(splat(0.0))
            for each in loop(run.shape[0]):
                total += run[each, WHOLE]
            sums[0, WHOLE] = sums[0, WHOLE] + total


def _products(reach: Reach, dz: Array, signal: Array, row: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Groups of taps, each as its first tap and the sum for each. `row` is where dz begins in the chunk."""
    if reach.dilation is None and reach.links is None:
        done: Any = 0
        for size in range(reach.block, 0, -SMALLEST_BLOCK):
            first, done = done, done + round_down(reach.count + SPARE_SUMS - done, size)
            for tap in loop(first, done, size):
                yield tap, _correlate(dz, signal.narrow(0, tap, 0), splat(0.0), size)
        return
    step = 1 if reach.dilation is None else reach.dilation
    for start, stop, size in unrolled(reach.count):
        for tap in loop(start, stop, size):

            def counts(each: Value, index: int, tap: Value = tap) -> Value:
                return reach.counts(row + each, tap + index)

            near, tests = signal.narrow(0, tap * step, 0), None if reach.links is None else counts
            yield tap, _correlate_apart(dz, near, splat(0.0), size, (1, step), tests)


def _correlate(factors: Array, window: Array, initial: Value, sums: int) -> list[Value]:
    """`initial + sum(factors[k] * window[k + i] for k)`, for each i below `sums`. Each load serves several terms."""
    totals = [Var(initial) for _ in range(sums)]
    # The sums, the factors and one value of the window each need a register.
    for start, stop, step in unrolled(factors.shape[0], min(_UNROLL, _FEWEST_REGISTERS - sums - 1)):
        for k in loop(start, stop, step):
            held, near = [factors[k + j, WHOLE] for j in range(step)], window.narrow(0, k, 0)
            for place in range(sums + step - 1):
                value = near[place, WHOLE]
                for j in range(max(place - sums + 1, 0), min(place + 1, step)):
                    totals[place - j].set(fma(held[j], value, totals[place - j]))
    return [total.get() for total in totals]


def _correlate_apart(
    factors: Array, window: Array, initial: Value, sums: int, steps: tuple[Any, Any], counts: Counts | None
) -> list[Value]:
    """The same, but k and i each have their step in the window, and some terms may not count."""
    factor_step, sum_step = steps
    totals = [Var(initial) for _ in range(sums)]
    for k in loop(factors.shape[0]):
        factor, near = factors[k, WHOLE], window.narrow(0, k * factor_step, 0)
        for index, total in enumerate(totals):
            more = fma(factor, near[index * sum_step, WHOLE], total)
            total.set(more if counts is None else where(counts(k, index), more, total))
    return [total.get() for total in totals]


def unrolled(count: Value, step: int = _UNROLL) -> tuple[tuple[Any, Any, int], ...]:
    """The start, stop and step of an unrolled loop, and then of the loop over what it leaves."""
    whole = round_down(count, step)
    return (0, whole, step), (whole, count, 1)


def round_down(count: Value, step: int) -> Value:
    """`count` is not negative, which LLVM cannot know, so a mask is cheaper than its division."""
    return count & -step if step.bit_count() == 1 else count // step * step
