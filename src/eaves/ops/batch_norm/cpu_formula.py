"""The arithmetic of batch norm on the CPU, apart from any order of walking memory.

tally.cl and activation.cl are its twins. A channel is an integer, or a `Span` of several.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.batch_norm.problem import BIAS, COUNT, INVERSE_DEVIATION, MEAN, WEIGHT
from eaves.runtime.cpu.simd import Array, Span, Value, Var, fma, maximum, real, silu, silu_slope, sqrt, when, where
from eaves.runtime.dtypes import float64


class Tally(NamedTuple):
    """In float64. Forward: the sums of (x - pivot) and of its square. Backward: those of dz and dz * (x - mean)."""

    sum: Value
    products: Value
    pivot: Value
    values: Value
    """How many."""

    def extended(self, total: Value, products: Value, pivot: Value, values: Value) -> Tally:
        """With more values, summed about `pivot`: our own, unless we have no values yet.

        The pivot then moves to the mean, so that later squares do not cancel. `sum` keeps what rounding it loses.
        """
        both = Tally(self.sum + total, self.products + products, wide(pivot), self.values + values)
        return both._about(both.pivot + both.sum / maximum(both.values, 1.0))

    def merged(self, other: Tally) -> Tally:
        base, count = where(self.values == 0, other.pivot, self.pivot), self.values + other.values
        mean = base + fma(other.values, other.pivot - base, self.sum + other.sum) / maximum(count, 1.0)
        a, b = self._about(mean), other._about(mean)
        return Tally(a.sum + b.sum, a.products + b.products, a.pivot, count)

    def _about(self, near: Value) -> Tally:
        pivot = wide(real(near))
        shift = pivot - self.pivot
        moved = fma(-self.values, shift, self.sum)
        return Tally(moved, fma(-shift, self.sum + moved, self.products), pivot, self.values)


def wide(value: Value) -> Value:
    return value.astype(float64)


def assign(variables: Sequence[Var], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)


def publish(sums: Any, counts: Array | None, source: Any, channel: Any, tally: Sequence[Value]) -> None:
    """Write a tally where `Tallies` in problem.py has it. All channels have the same count, so only the first does."""
    for row in range(2 if counts is None else 3):
        sums[source, row, channel] = tally[row]
    if counts is not None:
        with when((channel.start if isinstance(channel, Span) else channel) == 0):
            counts[source, 0] = tally[3]


def passes_relu(z: Value) -> Value:
    """ReLU lets NaN through."""
    return ~(z <= 0)


def activate(activation: str | None, z: Value) -> Value:
    if activation == "relu":
        return where(passes_relu(z), z, 0.0)
    return silu(z) if activation == "silu" else z


def activation_gradient(activation: str | None, dy: Value, z: Value) -> Value:
    if activation == "relu":
        return where(passes_relu(z), dy, 0.0)
    return dy * silu_slope(z) if activation == "silu" else dy


class Coefficients(NamedTuple):
    """z = gain * (x - mean) + bias, and dx = gain * (dz - offset - slope * (x - mean))."""

    mean: Value
    gain: Value
    bias: Value
    offset: Any = None
    slope: Any = None

    @staticmethod
    def of(saved: Array, channel: Any) -> Coefficients:
        gain = saved[WEIGHT, channel] * saved[INVERSE_DEVIATION, channel]
        return Coefficients(saved[MEAN, channel], gain, saved[BIAS, channel])

    def coupled(self, saved: Array, channel: Any, total: Value, products: Value) -> Coefficients:
        inverse_deviation, count = saved[INVERSE_DEVIATION, channel], saved[COUNT, channel]
        slope = real(products * inverse_deviation / count * inverse_deviation)
        return self._replace(offset=real(total / count), slope=slope)


@dataclass(frozen=True, eq=False)
class Channels:
    """The arrays with a number for each channel. Each direction has only some."""

    saved: Array
    weight: Array | None = None
    bias: Array | None = None
    mean: Array | None = None
    var: Array | None = None
    batches: Array | None = None
    """Given only if the momentum is 1 / this."""
    momentum: Any = None
    eps: Any = None
    dweight: Array | None = None
    dbias: Array | None = None

    def settle_given(self, channel: Any) -> None:
        assert self.mean is not None
        assert self.var is not None
        self._save(channel, self.mean[channel], self.var[channel], real(1))

    def settle_batch(self, channel: Any, tally: Tally, count: Value) -> None:
        """`count` is a scalar, since all channels have the same."""
        excess = tally.sum / count
        squares = fma(-excess, tally.sum, tally.products)
        mean, variance = tally.pivot + excess, where(squares < 0, 0.0, squares / count)
        self._save(channel, real(mean), variance, count)
        if self.mean is None or self.var is None:
            return
        share = wide(self.momentum) if self.batches is None else 1 / wide(self.batches[0])
        for running, new, fewest in ((self.mean, mean, 1), (self.var, variance * (count / (count - 1)), 2)):
            with when(count >= fewest):
                running[channel] = (1 - share) * running.wide()[channel] + share * new

    def settle_gradients(self, channel: Any, total: Value, products: Value) -> None:
        if self.dweight is not None:
            self.dweight[channel] = products * self.saved[INVERSE_DEVIATION, channel]
        if self.dbias is not None:
            self.dbias[channel] = total

    def _save(self, channel: Any, mean: Value, variance: Value, count: Value) -> None:
        inverse_deviation = where(count == 0, 0.0, 1 / sqrt(variance + self.eps))
        weight = 1.0 if self.weight is None else self.weight[channel]
        bias = 0.0 if self.bias is None else self.bias[channel]
        for row, value in enumerate((mean, variance, inverse_deviation, weight, bias, count)):
            self.saved[row, channel] = value
