"""A batch norm call in canonical form: every tensor is (outer, groups, middle, width).

Channel `group * width + column` is reduced over `outer` and `middle`. Channels-first has a width of 1, channels-last
has one group, and the blocked layouts have more of both.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import index
from typing import NamedTuple

from eaves.ops.common.activations import IDENTITY, Activation
from eaves.ops.common.norm import check_parameter
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of, gapless
from eaves.runtime.dtypes import int8, int64
from eaves.runtime.plan import Plan, Scalar
from eaves.runtime.view import Shape, View, ceil_div, memory_order, merge_axes

STATISTICS = 6
MEAN, VARIANCE, INVERSE_DEVIATION, WEIGHT, BIAS, COUNT = range(STATISTICS)
"""The rows of the one array that forward saves, with a column for each channel."""


class Extents(NamedTuple):
    outer: int
    groups: int
    middle: int
    width: int


@dataclass(frozen=True)
class Problem:
    tensors: Mapping[str, View]
    """`x`, and whichever of `residual`, `out`, `dy`, `dx`, `dresidual`, the addends and `mask_bytes` there are.
    Where backward serves two norms, `second_x` and `second_dx` lie as `x` and `dx` do.
    Each has unit stride along its width, or along `middle` if the width is 1."""
    lengths: View | None = None
    """How much of `middle` is no padding, for each of `outer`."""
    activation: Activation = IDENTITY
    mask: View | None = None
    """The activation's bit for each element, in canonical order."""

    @property
    def x(self) -> View:
        return self.tensors["x"]

    @property
    def extents(self) -> Extents:
        return Extents(*self.x.shape)

    @property
    def channels(self) -> int:
        return self.extents.groups * self.extents.width

    @property
    def has_planes(self) -> bool:
        """Whether neighbours in memory belong to one channel."""
        return self.extents.width == 1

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
        return self.has_planes and self.extents.middle > 1 and self.is_contiguous and self.lengths is None

    def with_unpacked_mask(self, plan: Plan) -> "Problem":
        """Forward writes a byte for each bit of the mask, where its vectors would not fill whole bytes."""
        if self.mask is None:
            return self
        return replace(self, tensors={**self.tensors, "mask_bytes": plan.empty(self.x.shape, int8)}, mask=None)

    def as_samples(self) -> "Problem":
        """Gapless planes with each whole sample as one row, in which a channel has a run of columns."""
        outer, groups, middle, _ = self.x.shape
        return self.viewed((1, 1, outer, groups * middle), lambda _: (0, 0, groups * middle, 1))

    def most_folds(self, wanted: int) -> int:
        """How many rows, up to a power of two, can be laid side by side as one: see `folded`."""
        _, _, middle, width = self.extents
        abuts = self.lengths is None and all(view.strides[2] == width for view in self.tensors.values())
        return min(wanted, middle & -middle) if abuts else 1

    def folded(self, folds: int) -> "Problem":
        """Rows `folds` times as wide, so that they fill whole vectors. Each channel then has that many columns."""
        outer, groups, middle, width = self.extents
        shape = outer, groups, middle // folds, width * folds
        return self.viewed(shape, lambda strides: (*strides[:2], strides[2] * folds, 1))

    def viewed(self, shape: Shape, restride: Callable[[Shape], Shape]) -> "Problem":
        tensors = {name: view.with_axes(shape, restride(view.strides)) for name, view in self.tensors.items()}
        return replace(self, tensors=tensors)


@dataclass(frozen=True)
class Partials:
    """Sums over parts of the data, from which a channel's statistics or gradients follow. See gpu/partials.cl."""

    sums: View
    """(sources, 3, channels) in forward, and (sources, 2, channels) in backward."""
    counts: View | None = None
    """(sources, channels), in forward. Its last stride may be 0."""

    @staticmethod
    def single(plan: Plan, channels: int, is_backward: bool) -> "Partials":
        """Room for one partial of each channel."""
        sums = plan.empty((1, 2 if is_backward else 3, channels), plan.real)
        return Partials(sums, None if is_backward else plan.empty((1,), int64).with_axes((1, channels), (1, 0)))

    @staticmethod
    def message_size(channels: int, itemsize: int) -> int:
        """The reals that one rank sends in forward: an int64 count, then the sums, then up to 4 unused bytes."""
        words = 8 // itemsize
        return (1 + ceil_div(3 * channels, words)) * words

    @staticmethod
    def in_messages(messages: View, channels: int) -> "Partials":
        ranks, size = messages.shape
        words = 8 // messages.itemsize
        sums = messages.narrow(1, words, 3 * channels).with_axes((ranks, 3, channels), (size, channels, 1))
        return Partials(sums, replace(messages, dtype=int64).with_axes((ranks, channels), (size // words, 0)))

    @property
    def sources(self) -> int:
        return self.sums.shape[0]

    @property
    def channels(self) -> int:
        return self.sums.shape[-1]


@dataclass(frozen=True)
class Forward:
    """What forward reads and writes for each channel."""

    weight: View | None = None
    bias: View | None = None
    running_mean: View | None = None
    running_var: View | None = None
    """With `uses_batch`, these two are updated. Otherwise they are used as they are."""
    uses_batch: bool = True
    saved: View | None = None
    batches_tracked: View | None = None
    momentum: Scalar | float | None = 0.0
    """None is 1 / `batches_tracked`, once this batch is counted."""
    eps: Scalar | float = 0.0
    second_saved: View | None = None
    """On a GPU, the statistics of a second norm. The residual is then that one's input."""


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


def channel_axes(axes: Sequence[int], ndim: int, is_padded: bool) -> tuple[int, ...]:
    """The channel axes, counted from the front and in rising order."""
    if ndim < 2:
        raise ValueError(f"x must have at least 2 dimensions, not {ndim}")
    if not axes:
        raise ValueError("channel_axis must name at least one axis, not ()")
    # `index` makes constants of torch.compile's symbolic integers.
    counted = tuple(sorted(checks.axes("channel_axis", tuple([index(axis) for axis in axes]), ndim)))
    if is_padded and (ndim != 3 or counted not in ((1,), (2,))):
        raise ValueError(
            f"lengths needs x as (N, C, T) or (N, T, C), not with {ndim} dimensions and channel_axis={tuple(axes)}"
        )
    return counted


def time_axis(axes: Sequence[int], ndim: int) -> int:
    """The axis that `lengths` count along."""
    return 3 - channel_axes(axes, ndim, is_padded=True)[0]


def canonical_axes(shape: Shape, strides: Shape, axes: Shape, is_padded: bool) -> list[list[int]]:
    """Which axes make up outer, groups, middle and width: in the order of memory where that has the form."""
    order = [axis for axis in memory_order(shape, strides) if shape[axis] != 1]
    if is_padded:
        (channel,), time = axes, 3 - axes[0]
        return [[0], [], [time], [channel]] if order[-1:] == [channel] else [[0], [channel], [time], []]
    runs = [list(run) for _, run in groupby(order, axes.__contains__)]
    if not order or order[-1] not in axes:
        runs.append([])
    channels = [axis for axis in order if axis in axes]
    if len(runs) > 4 or channels != sorted(channels):
        return [[], [], [axis for axis in order if axis not in axes], sorted(channels)]
    return [[]] * (4 - len(runs)) + runs


def canonical_order(shape: Shape, strides: Shape, axes: Shape, is_padded: bool) -> list[int]:
    """All axes, from slowest to fastest."""
    order = [axis for part in canonical_axes(shape, strides, axes, is_padded) for axis in part]
    return [axis for axis in range(len(shape)) if axis not in order] + order


@dataclass
class Layout:
    """Brings the arrays of one call to the canonical form of forward's x, through a copy where they lie otherwise."""

    plan: Plan
    shape: Shape
    strides: Shape
    axes: Shape
    is_padded: bool

    def __post_init__(self) -> None:
        self.axes = channel_axes(self.axes, len(self.shape), self.is_padded)
        self._parts = canonical_axes(self.shape, self.strides, self.axes, self.is_padded)
        self._order = canonical_order(self.shape, self.strides, self.axes, self.is_padded)
        self._staged: list[tuple[View, View]] = []

    @property
    def parameter_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def channels(self) -> int:
        return math.prod(self.parameter_shape)

    def read(self, view: View) -> View:
        return self._canonical(view) or self._contiguous(copy_of(self.plan, view, self._order))

    def write(self, view: View) -> View:
        """The view in canonical form, which may be a copy that `finish` then writes back."""
        direct = self._canonical(view)
        if direct is not None:
            return direct
        self._staged.append((view, self.plan.empty(view.shape, view.dtype, self._order)))
        return self._contiguous(self._staged[-1][1])

    def check(self, name: str, parameter: View | None) -> None:
        if parameter is not None:
            check_parameter(name, parameter.shape, self.parameter_shape)

    def parameter(self, name: str, view: View | None, *, is_written: bool = False) -> View | None:
        """The parameter as a flat and gapless view."""
        if view is None:
            return None
        self.check(name, view)
        flat = gapless(self.plan, view)
        if is_written and flat is not view:
            self._staged.append((view, flat))
        return flat.reshape((self.channels,))

    def finish(self) -> None:
        for destination, source in self._staged:
            copy(self.plan, destination, source)

    def _canonical(self, view: View) -> View | None:
        if view.size == 0:
            return view.with_axes((0, 1, 1, self.channels), (self.channels,) * 3 + (1,))
        (merged,), _ = merge_axes([view], *self._parts)
        fastest = 2 if merged.shape[-1] == 1 else 3
        return merged if merged.ndim == 4 and merged.strides[fastest] == 1 else None

    def _contiguous(self, view: View) -> View:
        return view.permute(self._order).reshape(tuple(math.prod(self.shape[a] for a in part) for part in self._parts))
