"""A batch norm call in canonical form: every tensor is (outer, groups, middle, lanes).

Channel `group * lanes + lane` is reduced over `outer` and `middle`. Channels-first has one lane, channels-last has one
group, and the blocked layouts have several of each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from eaves.runtime.dtypes import int64
from eaves.runtime.plan import Plan
from eaves.runtime.view import Shape, View, ceil_div

ACTIVATIONS = (None, "relu", "silu")

STATISTICS = 6
MEAN, VARIANCE, INVERSE_DEVIATION, WEIGHT, BIAS, COUNT = range(STATISTICS)
"""The rows of the one array that forward saves, with a column for each channel."""


@dataclass(frozen=True)
class Problem:
    tensors: Mapping[str, View]
    """`x`, and whichever of `residual`, `out`, `dy`, `dx` and `dresidual` there are. Each has unit stride along its
    lanes, or along `middle` if there is one lane."""
    lengths: View | None = None
    """How much of `middle` is no padding, for each of `outer`."""
    activation: str | None = None
    mask: View | None = None
    """Whether ReLU let each element through: one bit each, in canonical order. Forward's `out` is then contiguous."""

    @property
    def x(self) -> View:
        return self.tensors["x"]

    @property
    def channels(self) -> int:
        return self.x.shape[1] * self.x.shape[3]

    @property
    def has_planes(self) -> bool:
        """Whether neighbours in memory belong to one channel."""
        return self.x.shape[3] == 1

    @property
    def is_backward(self) -> bool:
        return "dy" in self.tensors

    @property
    def is_contiguous(self) -> bool:
        return all(view.is_contiguous for view in self.tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self.tensors.values())

    @property
    def has_gapless_planes(self) -> bool:
        return self.has_planes and self.x.shape[2] > 1 and self.is_contiguous and self.lengths is None

    def as_samples(self) -> "Problem":
        """Gapless planes with each whole sample as one row, in which a channel has a run of columns."""
        outer, groups, middle, _ = self.x.shape
        return self.viewed((1, 1, outer, groups * middle), lambda _: (0, 0, groups * middle, 1))

    def most_folds(self, wanted: int) -> int:
        """How many rows, up to a power of two, can be laid side by side as one: see `folded`."""
        _, _, middle, lanes = self.x.shape
        abuts = self.lengths is None and all(view.strides[2] == lanes for view in self.tensors.values())
        return min(wanted, middle & -middle) if abuts else 1

    def folded(self, folds: int) -> "Problem":
        """Rows `folds` times as wide, so that they fill whole vectors. Each channel then has that many columns."""
        outer, groups, middle, lanes = self.x.shape
        shape = outer, groups, middle // folds, lanes * folds
        return self.viewed(shape, lambda strides: (*strides[:2], strides[2] * folds, 1))

    def viewed(self, shape: Shape, restride: Callable[[Shape], Shape]) -> "Problem":
        tensors = {name: view.with_axes(shape, restride(view.strides)) for name, view in self.tensors.items()}
        return replace(self, tensors=tensors)


@dataclass(frozen=True)
class Tallies:
    """Sums over parts of the data, from which a channel's statistics or gradients follow. See tally.cl."""

    sums: View
    """(sources, 3, channels) in forward, and (sources, 2, channels) in backward."""
    counts: View | None = None
    """(sources, channels), in forward. Its last stride may be 0."""

    @staticmethod
    def single(plan: Plan, channels: int, is_backward: bool) -> "Tallies":
        """Room for one tally of each channel."""
        sums = plan.empty((1, 2 if is_backward else 3, channels), plan.real)
        return Tallies(sums, None if is_backward else plan.empty((1,), int64).with_axes((1, channels), (1, 0)))

    @staticmethod
    def message_size(channels: int, itemsize: int) -> int:
        """The reals that one rank sends in forward: an int64 count, then the sums, then up to 4 unused bytes."""
        words = 8 // itemsize
        return (1 + ceil_div(3 * channels, words)) * words

    @staticmethod
    def in_messages(messages: View, channels: int) -> "Tallies":
        ranks, size = messages.shape
        words = 8 // messages.itemsize
        sums = messages.narrow(1, words, 3 * channels).with_axes((ranks, 3, channels), (size, channels, 1))
        return Tallies(sums, replace(messages, dtype=int64).with_axes((ranks, channels), (size // words, 0)))

    @property
    def sources(self) -> int:
        return self.sums.shape[0]


@dataclass(frozen=True)
class Forward:
    """What forward reads and writes for each channel."""

    weight: View | None
    bias: View | None
    mean: View | None
    var: View | None
    """With `uses_batch`, these two are the running statistics. Otherwise they are used as they are."""
    uses_batch: bool
    saved: View | None
    batches: View | None
    momentum: float | None
    """None is 1 / `batches`, once this batch is counted."""
    eps: float


@dataclass(frozen=True)
class Backward:
    """What backward reads and writes for each channel."""

    saved: View
    dweight: View | None
    dbias: View | None
    is_coupled: bool
    """Whether dx is wanted and depends on the channel's sums, as it does with batch statistics."""

    @property
    def has_parameter_gradients(self) -> bool:
        return self.dweight is not None or self.dbias is not None
