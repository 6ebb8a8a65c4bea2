"""A layer norm call in canonical form: its options, its formula, and its arrays as rows.

A *row* is a set of values that share their statistics, and a *channel* is a position within a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from eaves.ops.common.activations import Activation
from eaves.runtime.copy import copy, copy_of, gapless
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan, Scalar
from eaves.runtime.signature import Sizes
from eaves.runtime.view import Shape, View, contiguous_strides, memory_order, merge_axes

_MOST_OUTER_AXES = 4
"""A kernel takes this many axes that count rows."""


class Options(NamedTuple):
    """The checked options that forward and backward have in common."""

    normalized_shape: Sizes
    axis: int | None
    """Where the normalized axes begin, or None if they are the last."""
    centres: bool
    """Whether the mean is subtracted. It is not in RMS norm."""
    activation: Activation
    modulates: bool = False
    """Whether each sample has a weight and a bias of its own. Only `convert` asks for that, of a contiguous x."""

    def parameter_shape(self, shape: Sequence[int]) -> Shape:
        return (shape[0], *self.normalized_shape) if self.modulates else tuple(self.normalized_shape)

    def normalized_axes(self, shape: Sequence[int]) -> range:
        """The normalized axes of an x with this shape. It raises `ValueError` if they have other lengths."""
        count, ndim = len(self.normalized_shape), len(shape)
        first = ndim - count if self.axis is None else self.axis + ndim * (self.axis < 0)
        if first < 0 or tuple(shape[first : first + count]) != tuple(self.normalized_shape):
            place = "its last axes" if self.axis is None else f"its axes from axis={self.axis} on"
            raise ValueError(
                f"x must have the normalized_shape {tuple(self.normalized_shape)} in {place}, "
                f"but has shape {tuple(shape)}"
            )
        return range(first, first + count)

    def statistics_shape(self, shape: Sequence[int]) -> Shape:
        """The first axis holds the means, if there are any, and then the variances."""
        axes = self.normalized_axes(shape)
        return (1 + self.centres, *shape[: axes.start], *shape[axes.stop :])


@dataclass(frozen=True)
class Problem:
    """The arrays that are shaped like x have one or more axes that count rows, and a last that counts channels."""

    tensors: dict[str, View]
    """Forward has `x` and `out`, and may have `skip` and `s`. Backward has `s` and `dy`, and may have `dsum`, `dx` and
    `cast_dx`, which is dx in a second type."""
    is_columns: bool
    """Whether adjacent elements belong to adjacent rows, as with the channels of NCHW. Otherwise they share a row."""
    weight: View | None
    bias: View | None
    mean: View | None
    var: View | None
    """Like the mean and one sample's parameters, it is flat and gapless. Forward writes the statistics, if given."""
    options: Options
    sum_type: DType
    """The type to which `x + skip` is rounded."""
    eps: Scalar

    @property
    def is_backward(self) -> bool:
        return "dy" in self.tensors

    @property
    def shape(self) -> Shape:
        return next(iter(self.tensors.values())).shape

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def samples(self) -> int:
        """How many sets of parameters there are. Each serves an equal run of rows."""
        return self.weight.shape[0] if self.weight and self.options.modulates else 1

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self.tensors.values())

    def in_memory_order(self, view: View) -> View:
        """One of the tensors, with the axis whose stride is 1 last."""
        *planes, rows, channels = range(view.ndim)
        return view.permute([*planes, channels, rows]) if self.is_columns else view


class Layout:
    """Brings the arrays of one call to canonical form in the memory order of x, through a copy where they need one."""

    def __init__(self, plan: Plan, x: View, axes: range, modulates: bool) -> None:
        if modulates and not (plan.is_outline or (x.is_contiguous and len(axes) == 1 and axes[0] == x.ndim - 1 > 0)):
            raise ValueError("x must be contiguous, with samples first and channels last, to be modulated")
        self._modulates = modulates
        order = memory_order(x.shape, x.strides)
        self._outer = [axis for axis in order if axis not in axes]
        self._normalized = [axis for axis in order if axis in axes]
        moving = [axis for axis in order if x.shape[axis] > 1]
        if sum(is_normalized for is_normalized, _ in groupby(moving, axes.__contains__)) > 1:
            # Rows lie between the normalized axes, so no single stride leads from one channel to the next.
            order = [*self._outer, *self._normalized]
            moving = [axis for axis in order if x.shape[axis] > 1]
        self.is_columns = bool(moving) and moving[-1] not in axes
        self._plan, self._order, self._fastest = plan, order, moving[-1:]
        self._staged: list[tuple[View, View]] = []

    @property
    def statistics_order(self) -> list[int]:
        """The axes of the statistics, from slowest to fastest, that number the rows as the kernels do."""
        return [0, *(1 + rank for rank in _ranks(self._outer))]

    def tensors(self, read: dict[str, View | None], written: dict[str, View | None]) -> dict[str, View]:
        """Those of the arrays that are given, with merged axes. Call `finish` once the kernels have been planned."""
        given = {name: view for name, view in (read | written).items() if view}
        usable = [view for view in given.values() if self._is_canonical(view)]
        if usable and merge_axes(usable, self._outer)[1][0] > _MOST_OUTER_AXES:
            usable = [view for view in usable if view.strides_match(contiguous_strides(view.shape, self._order))]
        for name, view in given.items():
            if not any(view is other for other in usable):
                is_read = name in read
                given[name] = copy_of(self._plan, view, self._order) if is_read else self._stand_in(view, self._order)
        merged, _ = merge_axes(list(given.values()), self._outer, self._normalized)
        return dict(zip(given, merged, strict=True))

    def statistics(self, view: View | None) -> tuple[View | None, View | None]:
        """The means and the variances."""
        if view is None:
            return None, None
        fields = view.shape[0]
        flat = gapless(self._plan, view.permute(self.statistics_order)).reshape((fields, view.size // fields))
        return flat.select(0, 0) if fields > 1 else None, flat.select(0, fields - 1)

    def parameter(self, view: View | None) -> View | None:
        """A weight or a bias, with its channels in the order that they have in a row."""
        if view and self._modulates:
            return view if view.strides[-1] == 1 else gapless(self._plan, view)
        return view and gapless(self._plan, view.permute(_ranks(self._normalized))).reshape((view.size,))

    def gradient(self, view: View | None) -> View | None:
        """The same for a parameter's gradient, which the kernels write."""
        if view is None or self._modulates:
            return view
        order = _ranks(self._normalized)
        target = view if view.permute(order).is_contiguous else self._stand_in(view, order)
        return target.permute(order).reshape((view.size,))

    def finish(self) -> None:
        for destination, stand_in in self._staged:
            copy(self._plan, destination, stand_in)

    def _stand_in(self, view: View, order: Sequence[int]) -> View:
        stand_in = self._plan.empty(view.shape, view.dtype, order)
        self._staged.append((view, stand_in))
        return stand_in

    def _is_canonical(self, view: View) -> bool:
        _, (channel_axes,) = merge_axes([view], self._normalized)
        return channel_axes == 1 and all(view.strides[axis] == 1 for axis in self._fastest)


def _ranks(axes: Sequence[int]) -> list[int]:
    """The same axes, numbered as in an array that has no others."""
    return [sorted(axes).index(axis) for axis in axes]
