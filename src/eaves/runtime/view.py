"""An array's layout without its data: all that a planner sees."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eaves.runtime.dtypes import DType, uint8

ALIGNMENT = 64
"""Addresses are known modulo this many bytes. New arrays start on a multiple of it."""

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class View:
    """A strided part of one of a call's arrays. Its methods are named as PyTorch names them."""

    slot: int
    """Which of the call's arrays this looks into."""
    dtype: DType
    shape: Shape
    strides: Shape
    """In elements. They may be zero or negative."""
    offset: int = 0
    """Bytes from that array's first element to this view's."""
    base_misalignment: int = 0
    """That array's address, modulo ALIGNMENT."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill one gapless, ascending block, in some order of the axes."""
        return is_dense(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        return self.strides_match(contiguous_strides(self.shape))

    def strides_match(self, strides: Sequence[int]) -> bool:
        return all(n == 1 or ours == theirs for n, ours, theirs in zip(self.shape, self.strides, strides, strict=True))

    def misalignment(self, width: int) -> int:
        """How many elements the first one lies past the start of an aligned vector of `width`."""
        return (self.base_misalignment + self.offset) // self.itemsize % width

    def has_vectors(self, width: int) -> bool:
        """Whether the last axis is a whole number of aligned vectors of `width` elements, wherever it starts."""
        others = (stride for n, stride in zip(self.shape[:-1], self.strides, strict=False) if n > 1)
        return width == 1 or (
            self.strides[-1] == 1
            and all(step % width == 0 for step in (self.misalignment(width), self.shape[-1], *others))
        )

    def with_axes(self, shape: Iterable[int], strides: Iterable[int]) -> View:
        # Planning makes dozens of views, and `replace` takes several times as long.
        return View(self.slot, self.dtype, tuple(shape), tuple(strides), self.offset, self.base_misalignment)

    def moved(self, slot: int, offset: int) -> View:
        """The same layout in that slot, so many bytes further on."""
        return View(slot, self.dtype, self.shape, self.strides, self.offset + offset, self.base_misalignment)

    def permute(self, axes: Sequence[int]) -> View:
        return self.with_axes((self.shape[a] for a in axes), (self.strides[a] for a in axes))

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        return self.with_axes(shape, self.strides).moved(self.slot, start * self.strides[axis] * self.itemsize)

    def select(self, axis: int, index: int) -> View:
        return self.narrow(axis, index, 1).permute([a for a in range(self.ndim) if a != axis % self.ndim])

    def unsqueeze(self, axis: int) -> View:
        shape, strides = self.shape, self.strides
        return self.with_axes((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def flip(self, axis: int) -> View:
        strides = list(self.strides)
        strides[axis] *= -1
        return self.narrow(axis, self.shape[axis] - 1, 1).with_axes(self.shape, strides)

    def reshape(self, shape: Shape) -> View:
        assert self.is_contiguous
        assert math.prod(shape) == self.size
        return self.with_axes(shape, contiguous_strides(shape))

    def as_bytes(self) -> View:
        """The same memory, with a last axis that runs over each element's bytes."""
        strides = (*(stride * self.itemsize for stride in self.strides), 1)
        return replace(self, dtype=uint8, shape=(*self.shape, self.itemsize), strides=strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes from slowest to fastest. Those of one element and broadcast ones keep their position."""
    movable = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis] != 0]
    ranked: list[int] = []
    for axis in movable:  # An insertion sort also takes PyTorch's symbolic strides.
        ranked.insert(sum(1 for other in ranked if abs(strides[other]) >= abs(strides[axis])), axis)
    order = list(range(len(shape)))
    for position, axis in zip(movable, ranked, strict=True):
        order[position] = axis
    return order


def contiguous_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless array whose axes run in `order`, slowest first."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * (shape[axis] if shape[axis] > 0 else 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dense = contiguous_strides(shape, memory_order(shape, strides))
    return all(n == 1 or ours == theirs for n, ours, theirs in zip(shape, strides, dense, strict=True))


def strides_like(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The strides of a new array with the same memory order."""
    if is_dense(shape, strides) and all(stride > 0 for stride in strides):
        return tuple(strides)  # PyTorch reads the memory format from the strides of single-element axes too.
    return contiguous_strides(shape, memory_order(shape, strides))


class _Axis(NamedTuple):
    length: int
    strides: list[int]
    """Its stride in each of several views."""


def merge_axes(views: Sequence[View], *groups: Sequence[int]) -> tuple[list[View], list[int]]:
    """Put the groups of axes one after another, and merge within each group wherever all the views allow.

    Args:
        views: Views of one shape.
        *groups: Lists of axes, each from slowest to fastest.

    Returns:
        The new views, and how many axes each group became, which is at least one.
    """
    shape = views[0].shape
    axes: list[_Axis] = []
    counts = []
    for group in groups:
        merged: list[_Axis] = []
        for axis in group:
            n, strides = shape[axis], [view.strides[axis] for view in views]
            if n == 1:
                continue
            if merged and merged[-1].strides == [stride * n for stride in strides]:
                n *= merged.pop().length
            merged.append(_Axis(n, strides))
        axes += merged or [_Axis(1, [1] * len(views))]
        counts.append(len(merged) or 1)
    sizes = [axis.length for axis in axes]
    return [view.with_axes(sizes, (axis.strides[i] for axis in axes)) for i, view in enumerate(views)], counts


def ceil_div(numerator: Any, denominator: Any) -> Any:
    """Divide by a positive number and round up. This form also suits CPU kernels, whose division truncates."""
    return (numerator + (denominator - 1)) // denominator


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
