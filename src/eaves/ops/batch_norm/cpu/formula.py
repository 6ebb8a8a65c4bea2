"""Batch norm's work on each channel, between the passes over x. A channel is an integer, or a `Span` of several."""

from dataclasses import dataclass
from typing import Any

from eaves.ops.batch_norm.problem import BIAS, COUNT, INVERSE_DEVIATION, MEAN, WEIGHT
from eaves.ops.common.cpu.epilogue import Coefficients, GradientSums
from eaves.ops.common.cpu.moments import Moments, wide
from eaves.runtime.cpu.simd import Array, Span, Value, real, sqrt, when, where


def write_partial(sums: Any, counts: Any, source: Any, channel: Any, partial: Moments | GradientSums) -> None:
    """Write where `Partials` in problem.py has it. All channels have the same count, so only the first writes that."""
    for row, value in enumerate(partial[:3]):
        sums[source, row, channel] = value
    if isinstance(partial, Moments):
        with when((channel.start if isinstance(channel, Span) else channel) == 0):
            counts[source, 0] = partial.size


def read_gradient_sums(sums: Array, source: Any, channel: Any) -> GradientSums:
    return GradientSums(sums[source, 0, channel], sums[source, 1, channel])


def coefficients_of(saved: Array, channel: Any) -> Coefficients:
    gain = saved[WEIGHT, channel] * saved[INVERSE_DEVIATION, channel]
    return Coefficients(saved[MEAN, channel], gain, saved[BIAS, channel])


def coupled(coefficients: Coefficients, saved: Array, channel: Any, sums: GradientSums) -> Coefficients:
    """With the terms that dx has when the statistics are the batch's own."""
    inverse_deviation, count = saved[INVERSE_DEVIATION, channel], saved[COUNT, channel]
    projection = real(sums.products * inverse_deviation / count * inverse_deviation)
    return coefficients._replace(offset=real(sums.dz / count), projection=projection)


@dataclass(frozen=True, eq=False)
class Channels:
    """The arrays with a number for each channel. Each direction has only some."""

    saved: Array
    weight: Array | None = None
    bias: Array | None = None
    running_mean: Any = None
    running_var: Any = None
    batches_tracked: Array | None = None
    """The count of batches is given only if the momentum is 1 / that count."""
    momentum: Any = None
    eps: Any = None
    dweight: Array | None = None
    dbias: Array | None = None

    def finalize_given(self, channel: Any) -> None:
        self._save(channel, self.running_mean[channel], self.running_var[channel], real(1))

    def finalize_batch(self, channel: Any, moments: Moments, count: Value) -> None:
        """`count` is a scalar, since all channels have the same."""
        mean, variance = moments.mean_and_variance(count)
        self._save(channel, real(mean), variance, count)
        if self.running_mean is None:
            return
        share = wide(self.momentum) if self.batches_tracked is None else 1 / wide(self.batches_tracked[0])
        unbiased = variance * (count / (count - 1))
        for running, new, fewest in ((self.running_mean, mean, 1), (self.running_var, unbiased, 2)):
            with when(count >= fewest):
                running[channel] = (1 - share) * running.wide()[channel] + share * new

    def finalize_gradients(self, channel: Any, sums: GradientSums) -> None:
        if self.dweight is not None:
            self.dweight[channel] = sums.products * self.saved[INVERSE_DEVIATION, channel]
        if self.dbias is not None:
            self.dbias[channel] = sums.dz

    def _save(self, channel: Any, mean: Value, variance: Value, count: Value) -> None:
        inverse_deviation = where(count == 0, 0.0, 1 / sqrt(variance + self.eps))
        weight = 1.0 if self.weight is None else self.weight[channel]
        bias = 0.0 if self.bias is None else self.bias[channel]
        for row, value in enumerate((mean, variance, inverse_deviation, weight, bias, count)):
            self.saved[row, channel] = value
