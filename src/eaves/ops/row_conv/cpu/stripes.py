"""Under a large dilation, a chunk's halo would be far larger than the cache, so a sequence is cut into *stripes*.

A stripe holds the rows whose times lie in one short range, modulo the dilation. No tap leaves its stripe. With the gaps
closed, a stripe is therefore a sequence of its own, under a filter whose dilation is the length of that range.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.runtime.cpu.simd import Value, ceil_div, loop, maximum, minimum, where


class Striping(NamedTuple):
    """The planner gives integers, and the kernel gets run-time values."""

    size: Any
    """How many neighbouring rows a stripe has. The last stripe may have fewer."""
    groups: Any
    """How many tiles share out the stripes of the same rows."""


@dataclass(frozen=True, eq=False)
class Stripe:
    """The `size` rows from `offset` on, in every `period` rows. Its own times count only those rows."""

    offset: Value
    size: Value
    period: Value

    def own_time(self, t: Value) -> Value:
        """The stripe's time of its first row at or after a time of the sequence."""
        periods = _floor_div(t, self.period)
        return periods * self.size + minimum(maximum(t - periods * self.period - self.offset, 0), self.size)


def pieces(stripe: Stripe | None, start: Any, stop: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Cut a range of a stripe's times where it has gaps. Each piece comes with what turns it into the sequence's."""
    if stripe is None:
        yield start, stop, 0
        return
    for period in loop(_floor_div(start, stripe.size), -_floor_div(-stop, stripe.size)):
        first, shift = period * stripe.size, period * (stripe.period - stripe.size) + stripe.offset
        piece_start = maximum(first, start)
        yield piece_start, maximum(minimum(first + stripe.size, stop), piece_start), shift


def stripes(striping: Striping, group: Value, dilation: Value, rows: Value) -> Iterator[Stripe]:
    """One group's share of the stripes that meet the first `rows` rows of a sequence."""
    count = ceil_div(minimum(dilation, rows), striping.size)
    for index in loop(group * count // striping.groups, (group + 1) * count // striping.groups):
        offset = index * striping.size
        yield Stripe(offset, minimum(striping.size, dilation - offset), dilation)


def _floor_div(number: Value, divisor: Value) -> Value:
    return where(number < 0, number - divisor + 1, number) // divisor
