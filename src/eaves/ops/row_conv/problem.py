"""A row convolution's arguments, and its canonical form, in which every array of rows is `(batch, time, width)`."""

from dataclasses import dataclass, replace
from math import floor
from typing import Any, NamedTuple

from eaves.ops.common import activations
from eaves.runtime.view import View, ceil_div

LONGEST_COMPILED_CONTEXT = 96
"""GPU kernels may be compiled for each context up to this one, and hold its taps in registers."""
LONGEST_SHORT_CONTEXT = 32
"""Up to this context, a GPU's thread has the registers for all the gradients at once."""
SCRATCH_SHARE = 0.08
"""The share of the input's size that a GPU's backward pass plans as scratch space. The manual promises under 0.1."""


class Inputs(NamedTuple):
    """The arrays of a call, as the caller holds them or as views. All but the first two may be None."""

    x: Any
    weight: Any
    bias: Any = None
    state: Any = None
    starts: Any = None
    lengths: Any = None
    seq_idx: Any = None
    """`(batch, time)`. A tap counts only where it has the number of its result, and a negative number marks padding.

    It goes with a causal filter of up to LONGEST_SHORT_CONTEXT taps, and no dilation or bounds. A state has the
    number of the first row.
    """


class Filter(NamedTuple):
    """The options that forward and backward share, in types that a PyTorch operator can take."""

    lookback: int
    activation: str | None = None
    slope: float = 0.0
    dilation: int = 1
    crops: bool = False
    """Whether the first rows of x are its state, and have no results, as in a convolution without padding."""
    time_last: bool = False
    """Whether x, the result and their gradients are `(batch, width, time)`. The result then need not be a view."""

    def record(self) -> activations.Activation:
        return activations.restore(self.activation, self.slope)

    def depth(self) -> int:
        """How many rows a state has."""
        return self.lookback * self.dilation


class Wanted(NamedTuple):
    """Which inputs get a gradient."""

    x: bool
    weight: bool
    bias: bool
    state: bool


class Targets(NamedTuple):
    """Where the gradients go, as arrays or as views. Those that are not wanted are None."""

    dx: Any = None
    dweight: Any = None
    dbias: Any = None
    dstate: Any = None

    @property
    def wants_rows(self) -> bool:
        return bool(self.dx or self.dstate)

    @property
    def wants_sums(self) -> bool:
        return bool(self.dweight or self.dbias)

    def only_rows(self) -> "Targets":
        return Targets(dx=self.dx, dstate=self.dstate)

    def only_sums(self) -> "Targets":
        return Targets(dweight=self.dweight, dbias=self.dbias)


@dataclass(frozen=True)
class Sequences:
    """How the rows divide into sequences. Packed ones share one time axis, and their arrays' batch stride is 0."""

    count: int
    time: int
    starts: View | None = None
    lengths: View | None = None

    @property
    def rows(self) -> int:
        """The rows of all sequences. Kernels cut this one range into tiles, regardless of where sequences end."""
        return self.time if self.starts else self.count * self.time

    @property
    def mean_length(self) -> int:
        """The rows of an average sequence, padding included. It is at least 1."""
        return max(self.rows // max(self.count, 1), 1)


@dataclass(frozen=True)
class Problem:
    """What the back ends get. The arrays may have any strides."""

    sequences: Sequences
    x: View
    weight: View
    """The weight has the shape `(context, width)`."""
    lookback: int
    bias: View | None = None
    state: View | None = None
    activation: activations.Activation = activations.IDENTITY
    dilation: int = 1
    links: View | None = None
    """`(batch, time)` integers that come from `seq_idx`. A row's has a bit for each tap that counts in its result."""
    levels: View | None = None
    """On a GPU, which taps reach a row of some sequence: see `Levels` in sequences.cl."""
    is_long: bool = False
    """Whether the context depends on the data's size, and so must not be compiled in."""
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
    def is_dilated(self) -> bool:
        return self.dilation > 1

    @property
    def is_short(self) -> bool:
        return not self.is_long and self.context <= LONGEST_SHORT_CONTEXT

    @property
    def stack_taps(self) -> int:
        """How many taps a GPU's thread sums the gradients of. A stack of threads covers a long filter."""
        if self.is_short:
            return self.context
        return min((32, 28, 24, 20), key=lambda taps: ceil_div(self.context, taps) * (taps + 2))

    def trimmed(self) -> "Problem":
        """Drop the taps that reach past all the data. Compiled contexts stay whole, so that they compile only once."""
        # A tap that lies further away than the last row might as well lie just past it.
        time = max(self.sequences.time, 1)
        dilation = 1 if self.context == 1 else self.dilation if self.state else min(self.dilation, time)
        if self.context <= LONGEST_COMPILED_CONTEXT:
            return replace(self, dilation=dilation)
        reach = (time - 1) // dilation
        lookback = self.lookback if self.state else min(self.lookback, reach)
        skipped = self.lookback - lookback
        weight = self.weight.narrow(0, skipped, lookback + 1 + min(self.lookahead, reach))
        return replace(self, weight=weight, lookback=lookback, dilation=dilation, is_long=True, skipped_taps=skipped)

    def without_activation(self) -> "Problem":
        return replace(self, activation=activations.IDENTITY)

    def mirrored(self, dz: View) -> "Problem":
        """The convolution that gives dx from the gradient before the activation."""
        weight = self.weight.flip(0)
        return Problem(self.sequences, dz, weight, self.lookahead, dilation=self.dilation, is_long=self.is_long)

    def scratch_bytes(self, share: float) -> int:
        """This share of the input's size, or the megabyte that any input may take."""
        return max(floor(self.x.nbytes * share), 1 << 20)

    def most_tiles(self, share: float, channel_bytes: int) -> int:
        """How many tiles fit that scratch space, if each keeps `channel_bytes` of sums for every channel."""
        return self.scratch_bytes(share) // (channel_bytes * self.width) or 1


@dataclass(frozen=True)
class Update:
    """A decoding step. `state` is `(slots, rows, width)`, and `weight` `(context, width)`."""

    x: View
    y: View
    state: View
    weight: View
    bias: View | None
    positions: View | None
    """With these the state is a ring. Each is the place of a sample's oldest row, modulo the state's rows."""
    slots: View | None
    activation: activations.Activation


def runs_along_time(view: View) -> bool:
    """Whether neighbours in memory are neighbours in time, as in the transpose of `(batch, width, time)`."""
    (time, width), (step, channel_step) = view.shape[-2:], map(abs, view.strides[-2:])
    return time > 1 and width > 1 and 0 < step < channel_step
