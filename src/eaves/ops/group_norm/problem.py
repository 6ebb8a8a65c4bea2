"""A group norm call in canonical form: every tensor is (samples, channels, positions).

Either the positions have unit stride (*planes*, as in NCHW) or the channels do (*columns*, as in NHWC).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import index
from typing import Any, NamedTuple

from eaves.ops.common.activations import IDENTITY, Activation
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.plan import Plan, Scalar
from eaves.runtime.symbolic import gcd
from eaves.runtime.view import View, memory_order, merge_axes


class Statistics(NamedTuple):
    """The parts of the one flat array that forward saves."""

    mean: View
    var: View
    """The mean and the variance have a number for each group of each sample."""
    weight: View
    bias: View
    """The weight and the bias are copies, so a later step of an optimizer does not change them."""

    @staticmethod
    def size(samples: int, groups: int, channels: int) -> int:
        return 2 * (samples * groups + channels)

    @staticmethod
    def within(saved: View, channels: int) -> "Statistics":
        count = saved.size // 2 - channels
        mean, var = saved.narrow(0, 0, count), saved.narrow(0, count, count)
        weight, bias = saved.narrow(0, 2 * count, channels), saved.narrow(0, 2 * count + channels, channels)
        return Statistics(mean, var, weight, bias)


@dataclass(frozen=True)
class Problem:
    """The tensors of one direction, and the formula that links them."""

    tensors: Mapping[str, View]
    """`x`, and whichever of `residual`, `out`, `dy`, `dx_addend`, `dx` and `dresidual` there are."""
    groups: int
    """In one sample."""
    has_planes: bool
    eps: Scalar | float
    activation: Activation = IDENTITY

    @property
    def x(self) -> View:
        return self.tensors["x"]

    @property
    def samples(self) -> int:
        return self.x.shape[0]

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def positions(self) -> int:
        return self.x.shape[2]

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_size(self) -> int:
        """The values that share a mean."""
        return self.group_channels * self.positions

    @property
    def is_backward(self) -> bool:
        return "dy" in self.tensors

    @property
    def has_results(self) -> bool:
        """Whether a tensor is written. A backward for the parameters alone writes none."""
        return not {"out", "dx", "dresidual"}.isdisjoint(self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self.tensors.values())

    def only(self, *names: str) -> "Problem":
        return replace(self, tensors={name: view for name, view in self.tensors.items() if name in names})

    def without_addend(self) -> "Problem":
        """What backward's first pass needs."""
        return self.only(*self.tensors.keys() - {"dx_addend"})

    def as_rows(self) -> dict[str, View] | None:
        """The tensors as (samples, channels * positions), if each sample lies in that order without gaps."""
        merged, counts = merge_axes(list(self.tensors.values()), [0], [1, 2])
        is_gapless = counts[1] == 1 and all(view.strides[1] == 1 for view in merged)
        return dict(zip(self.tensors, merged, strict=True)) if is_gapless else None

    def as_columns(self, folds: int = 1) -> dict[str, View]:
        """The tensors as (samples, positions / folds, channels * folds): `folds` positions side by side in a row."""
        shape = self.samples, self.positions // folds, self.channels * folds
        return {
            name: view.with_axes(shape, (view.strides[0], view.strides[2] * folds, 1))
            for name, view in self.tensors.items()
        }

    def most_folds(self, wanted: int) -> int:
        """How many positions `as_columns` can put in a row, up to the power of two `wanted`."""
        has_gaps = any(view.strides[2] != self.channels for view in self.tensors.values())
        return 1 if has_gaps else gcd(wanted, self.positions)


@dataclass(frozen=True)
class Forward:
    """What forward reads and writes beside the tensors."""

    weight: View | None
    bias: View | None
    saved: Statistics | None


@dataclass(frozen=True)
class Backward:
    """What backward reads and writes beside the tensors."""

    saved: Statistics
    dweight: View | None
    dbias: View | None

    @property
    def has_parameter_gradients(self) -> bool:
        return self.dweight is not None or self.dbias is not None


def checked_axis(shape: Sequence[int], channel_axis: int, groups: int) -> int:
    """The channel axis, counted from the front.

    Raises:
        ValueError: The axis is missing or is that of the samples, or the groups do not divide its channels.
    """
    if len(shape) < 2:
        raise ValueError(f"x must have at least 2 dimensions, not {len(shape)}")
    # `index` makes a constant of a symbolic integer under torch.compile.
    (axis,) = checks.axes("channel_axis", (index(channel_axis),), len(shape))
    if axis == 0:
        raise ValueError(f"channel_axis must name another axis than the samples' axis 0, not be {channel_axis}")
    if shape[axis] % groups:
        raise ValueError(f"num_groups must divide the {shape[axis]} channels of x, not be {groups}")
    return axis


def usable_eps(eps: Any, group_size: int) -> Any:
    """A group of one value gives the bias, whatever eps is. With 1 that also holds at 0, and no rounding grows."""
    return 1.0 if group_size == 1 else eps


class Layout:
    """Brings the arrays of one call to the canonical form of x, through a copy where they lie otherwise."""

    def __init__(self, plan: Plan, x: View, axis: int) -> None:
        order = [each for each in memory_order(x.shape, x.strides) if each != 0]
        others = [each for each in order if each != axis]
        moving = [each for each in order if x.shape[each] > 1]
        self.has_planes = bool(moving) and moving[-1] != axis
        self._plan, self._parts = plan, ([0], [axis], others)
        self._order = [0, axis, *others] if self.has_planes else [0, *others, axis]
        self._staged: list[tuple[View, View]] = []

    def read(self, view: View) -> View:
        return self._merged(view if self._is_canonical(view) else copy_of(self._plan, view, self._order))

    def write(self, view: View) -> View:
        """The view to write in place of this one. Call `finish` once it has been written."""
        if self._is_canonical(view):
            return self._merged(view)
        stand_in = self._plan.empty(view.shape, view.dtype, self._order)
        self._staged.append((view, stand_in))
        return self._merged(stand_in)

    def finish(self) -> None:
        for destination, source in self._staged:
            copy(self._plan, destination, source)

    def _merged(self, view: View) -> View:
        (merged,), _ = merge_axes([view], *self._parts)
        return merged

    def _is_canonical(self, view: View) -> bool:
        merged = self._merged(view)
        return merged.ndim == 3 and merged.strides[2 if self.has_planes else 1] == 1
