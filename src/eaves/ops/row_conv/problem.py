"""A row convolution in canonical form: every array of rows is `(batch, time, width)`, with any strides."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from eaves.runtime.view import View, ceil_div

LONGEST_COMPILED_CONTEXT = 96
"""GPU kernels may be compiled for each context up to this one, and hold its taps in registers."""
SCRATCH_SHARE = 0.08
"""Of the input, that a GPU's backward pass plans for. It leaves room under the tenth that is promised."""


@dataclass(frozen=True)
class Sequences:
    """Packed sequences share one time axis, and the arrays' batch stride is 0."""

    count: int
    time: int
    starts: View | None = None
    lengths: View | None = None

    @property
    def rows(self) -> int:
        """Kernels cut this one range into tiles, regardless of where sequences end."""
        return self.time if self.starts else self.count * self.time

    @property
    def mean_length(self) -> int:
        """With any padding, and at least 1."""
        return max(self.rows // max(self.count, 1), 1)


class Targets(NamedTuple):
    """Where the gradients go. Those that are not wanted are None."""

    dx: View | None
    dweight: View | None
    dbias: View | None
    dstate: View | None

    @property
    def wants_rows(self) -> bool:
        return bool(self.dx or self.dstate)

    @property
    def wants_sums(self) -> bool:
        return bool(self.dweight or self.dbias)


@dataclass(frozen=True)
class Problem:
    sequences: Sequences
    x: View
    weight: View
    """`(context, width)`."""
    lookback: int
    bias: View | None = None
    state: View | None = None
    silu: bool = False
    is_long: bool = False
    """Whether the context depends on the data, and so must not be compiled in."""
    skipped_taps: int = 0
    """How many of the caller's first taps are left out of `weight`."""

    @property
    def context(self) -> int:
        return self.weight.shape[0]

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    @property
    def lookahead(self) -> int:
        return self.context - 1 - self.lookback

    @property
    def is_short(self) -> bool:
        """Whether a GPU's thread has the registers for all the gradients at once."""
        return not self.is_long and self.context <= 32

    @property
    def stack_taps(self) -> int:
        """How many taps a GPU's thread sums the gradients of. A stack of threads covers a long filter."""
        if self.is_short:
            return self.context
        return min((32, 28, 24, 20), key=lambda taps: ceil_div(self.context, taps) * (taps + 2))

    def trimmed(self) -> "Problem":
        """Without the taps that reach past all the data. Compiled contexts stay whole, so as to compile only once."""
        if self.context <= LONGEST_COMPILED_CONTEXT:
            return self
        reach = max(self.sequences.time - 1, 0)
        lookback = self.lookback if self.state else min(self.lookback, reach)
        skipped = self.lookback - lookback
        weight = self.weight.narrow(0, skipped, lookback + 1 + min(self.lookahead, reach))
        return replace(self, weight=weight, lookback=lookback, is_long=True, skipped_taps=skipped)

    def mirrored(self, dz: View) -> "Problem":
        """The convolution that gives dx from the gradient before the activation."""
        return Problem(self.sequences, dz, self.weight.flip(0), self.lookahead, is_long=self.is_long)

    def scratch_bytes(self, share: float) -> int:
        """This share of the input, or what a small one may take."""
        return max(int(self.x.nbytes * share), 1 << 20)

    def most_tiles(self, share: float, channel_bytes: int) -> int:
        """That fit that scratch space, if each keeps so many bytes of sums for every channel."""
        return self.scratch_bytes(share) // (channel_bytes * self.width) or 1


def runs_along_time(view: View) -> bool:
    """Whether neighbours in memory are neighbours in time, as in the transpose of `(batch, width, time)`."""
    (time, width), (step, channel_step) = view.shape[-2:], map(abs, view.strides[-2:])
    return time > 1 and width > 1 and 0 < step < channel_step
