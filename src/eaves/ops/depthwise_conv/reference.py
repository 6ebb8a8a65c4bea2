"""Depthwise convolution and its gradients in float64: the definition that every kernel is judged against."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from eaves.ops.common import activations
from eaves.ops.depthwise_conv.problem import Axis, Window
from eaves.runtime.accuracy import Expected, Floats, as_float64, tolerance

Index = tuple[Any, ...]


class Gradients(NamedTuple):
    dx: Expected
    dweight: Expected
    dbias: Expected


@np.errstate(all="ignore")
def depthwise_conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    channel_axis: int = 1,
    activation: activations.Argument = None,
) -> Expected:
    x, weight, record = as_float64(x), as_float64(weight), activations.lookup(activation)
    axes = Window.of(stride, padding, dilation, channel_axis).axes(x, weight)
    z = _convolve(np.moveaxis(x, channel_axis, -1), weight, bias, axes)
    value, size = record.reference.forward(np, z.value, record.slope), z.size * max(abs(record.slope), 1)
    return Expected(np.moveaxis(value, -1, channel_axis), np.moveaxis(size, -1, channel_axis))


@np.errstate(all="ignore")
def depthwise_conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    channel_axis: int = 1,
    activation: activations.Argument = None,
) -> Gradients:
    rounding, weight, record = tolerance(np.asarray(x).dtype), as_float64(weight), activations.lookup(activation)
    axes = Window.of(stride, padding, dilation, channel_axis).axes(np.asarray(x), weight)
    dy, x = (np.moveaxis(as_float64(image), channel_axis, -1) for image in (dy, x))
    z = _convolve(x, weight, bias, axes)
    dz = record.reference.backward(np, dy, z.value, record.slope)
    # Where z is within rounding of a step in the activation's gradient, either side is right.
    jumps = record.jump_near(dy, z.value, rounding * z.size)
    pixels = tuple(range(x.ndim - 1))

    def gradients(dz: Floats, x: Floats, weight: Floats) -> list[Floats]:
        dx, dweight = np.zeros_like(x), np.zeros_like(weight)
        for tap, targets, sources in _reads(axes):
            dx[sources] += weight[tap] * dz[targets]
            dweight[tap] = (dz[targets] * x[sources]).sum(pixels)
        return [np.moveaxis(dx, -1, channel_axis), dweight, dz.sum(pixels)]

    # Every gradient is a sum of products, so the same sums over absolute values give the sizes.
    sizes, slacks = (gradients(each, np.abs(x), np.abs(weight)) for each in (dz.size, jumps))
    return Gradients(*map(Expected, gradients(dz.value, x, weight), sizes, slacks))


def _convolve(x: Floats, weight: Floats, bias: ArrayLike | None, axes: list[Axis]) -> Expected:
    """The channels of x and of the result are last."""
    z = np.zeros((len(x), *(axis.result_length for axis in axes), x.shape[-1]))
    z += 0.0 if bias is None else as_float64(bias)
    size = np.abs(z)
    for tap, targets, sources in _reads(axes):
        terms = weight[tap] * x[sources]
        z[targets] += terms
        size[targets] += np.abs(terms)
    return Expected(z, size)


def _reads(axes: list[Axis]) -> Iterator[tuple[Index, Index, Index]]:
    """Indices of each tap in the weight, the results that it adds to, and the inputs that it reads: never padding."""
    for reads in product(*map(_reads_along, axes)):
        taps, targets, sources = zip(*reads, strict=True)
        yield (slice(None), 0, *taps), (slice(None), *targets), (slice(None), *sources)


def _reads_along(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    for tap in range(axis.size):
        sources = np.arange(axis.result_length) * axis.stride + tap * axis.dilation - axis.padding
        targets = np.flatnonzero((sources >= 0) & (sources < axis.length))
        if targets.size:
            first, last = targets[[0, -1]]
            yield tap, slice(first, last + 1), slice(sources[first], sources[last] + 1, axis.stride)
