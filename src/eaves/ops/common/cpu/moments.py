"""The mean and variance of a set of values, built from those of its parts. ../gpu/moments.cl is the GPU's form.

A kernel adds up a short run of values in the compute type, and folds that into moments that are kept in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from eaves.runtime.cpu.simd import Value, Var, across, fma, maximum, real, where
from eaves.runtime.dtypes import float64


class Moments(NamedTuple):
    """The sums of (x - pivot) and of its square, over `size` values. Each lane of a vector has moments of its own."""

    sum: Value
    squares: Value
    pivot: Value
    size: Value

    def extended(self, total: Value, squares: Value, pivot: Value, size: Value) -> Moments:
        """With more values, summed about `pivot`: our own, unless we have no values yet.

        The pivot then moves to the mean, so that later squares do not cancel. `sum` keeps what rounding it loses.
        """
        both = Moments(self.sum + total, self.squares + squares, wide(pivot), self.size + size)
        return both.about(both.pivot + both.sum / maximum(both.size, 1.0))

    def merged(self, other: Moments) -> Moments:
        base, size = where(self.size == 0, other.pivot, self.pivot), self.size + other.size
        mean = base + fma(other.size, other.pivot - base, self.sum + other.sum) / maximum(size, 1.0)
        a, b = self.about(mean), other.about(mean)
        return Moments(a.sum + b.sum, a.squares + b.squares, a.pivot, size)

    def across_lanes(self) -> Moments:
        """The moments of all the lanes together, as scalars."""
        total, base = partial(across, Value.__add__), self.pivot[0]
        size = total(self.size)
        pivot = wide(real(base + total(fma(self.size, self.pivot - base, self.sum)) / maximum(size, 1.0)))
        moved = self.about(pivot)
        return Moments(total(moved.sum), total(moved.squares), pivot, size)

    def mean_and_variance(self, size: Value) -> tuple[Value, Value]:
        """The variance is the biased one. `size` may be a scalar where all lanes have the same."""
        excess = self.sum / size
        squares = fma(-excess, self.sum, self.squares)
        # After an overflow, an infinite variance would normalize every value to a plausible 0.
        return self.pivot + excess, where(abs(squares) == math.inf, math.nan, where(squares < 0, 0.0, squares / size))

    def about(self, near: Value) -> Moments:
        """The same moments, with the nearest real as their pivot."""
        pivot = wide(real(near))
        shift = pivot - self.pivot
        moved = fma(-self.size, shift, self.sum)
        return Moments(moved, fma(-shift, self.sum + moved, self.squares), pivot, self.size)


def wide(value: Value) -> Value:
    return value.astype(float64)


def assign(variables: Sequence[Value], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        assert isinstance(variable, Var)
        variable.set(value)
