"""From arrays of any shape and strides to the canonical form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import index

from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of, gapless
from eaves.runtime.plan import Plan
from eaves.runtime.view import Shape, View, memory_order, merge_axes


def channel_axes(axes: Sequence[int], ndim: int, is_padded: bool) -> tuple[int, ...]:
    """Counted from the front, and rising."""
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
    """Which axes make up outer, groups, middle and lanes: in the order of memory where that has the form."""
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

    def write(self, view: View, *, contiguous: bool = False) -> View:
        """Call `finish` once it has been written."""
        direct = self._canonical(view)
        if direct is not None and (direct.is_contiguous or not contiguous):
            return direct
        self._staged.append((view, self.plan.empty(view.shape, view.dtype, self._order)))
        return self._contiguous(self._staged[-1][1])

    def parameter(self, name: str, view: View | None, *, is_written: bool = False) -> View | None:
        """Flat and gapless."""
        if view is None:
            return None
        check_parameter(name, view.shape, self.parameter_shape)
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


def check_parameter(name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    flat = (math.prod(expected),)
    if tuple(shape) != flat and tuple(shape) != tuple(expected):
        also = f" or {tuple(expected)}" if len(expected) > 1 else ""
        raise ValueError(f"{name} must have shape {flat}{also}, one number for each channel, not {tuple(shape)}")
