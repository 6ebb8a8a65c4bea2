"""The layers as one would write them in NumPy: in the input's own type, with no care for special values."""

from collections.abc import Callable
from functools import singledispatch
from itertools import pairwise

import numpy as np

from eaves.bench.devices.base import Array
from eaves.bench.layers import Arrays, BatchNorm, Layer, Lrn, RowConv, Softmax
from eaves.bench.trial import Contender, Trial

# `y`, and the function from `dy` to the gradients.
Step = tuple[Array, Callable[[Array], Arrays]]


def contenders(trial: Trial) -> list[Contender]:
    if trial.layer.dtype not in ("float32", "float64"):  # NumPy sums half types in half precision
        return []
    inputs = {name: trial.device.download(array) for name, array in trial.inputs.items()}

    def train() -> Arrays:
        y, backward = _step(trial.layer, inputs)
        return {"y": y, **backward(inputs["dy"])}

    return [Contender(lambda: _step(trial.layer, inputs)[0], train)]


@singledispatch
def _step(layer: Layer, inputs: Arrays) -> Step:
    raise NotImplementedError(type(layer).__name__)


@_step.register
def _softmax(layer: Softmax, inputs: Arrays) -> Step:
    def total(values: Array) -> Array:
        return values.sum(layer.axes, keepdims=True)

    y = inputs["x"] - inputs["x"].max(layer.axes, keepdims=True)
    if layer.log:
        y -= np.log(total(np.exp(y)))
        return y, lambda dy: {"dx": dy - np.exp(y) * total(dy)}
    np.exp(y, out=y)
    y /= total(y)
    return y, lambda dy: {"dx": y * (dy - total(dy * y))}


@_step.register
def _lrn(layer: Lrn, inputs: Arrays) -> Step:
    def window_sum(values: Array, before: int) -> Array:
        for axis in layer.window_axes:
            edges = [(before, layer.size - 1 - before) if other == axis else (0, 0) for other in range(values.ndim)]
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, edges), layer.size, axis)
            values = sum(windows[..., offset] for offset in range(layer.size))
        return values

    x, a = inputs["x"], layer.alpha / layer.size ** len(layer.window_axes)
    scale = layer.k + a * window_sum(x * x, (layer.size - 1) // 2)
    power = scale**-layer.beta
    y = x * power
    return y, lambda dy: {"dx": dy * power - 2 * a * layer.beta * x * window_sum(dy * y / scale, layer.size // 2)}


@_step.register
def _batch_norm(layer: BatchNorm, inputs: Arrays) -> Step:
    x = inputs["x"]
    others = tuple(axis for axis in range(x.ndim) if axis not in layer.independent_axes)
    shape = [1 if axis in others else length for axis, length in enumerate(x.shape)]
    mean, var, weight, bias = (
        inputs[name].reshape(shape) for name in ("running_mean", "running_var", "weight", "bias")
    )
    normal = x - (x.mean(others, keepdims=True) if layer.training else mean)
    deviation = np.sqrt((np.square(normal).mean(others, keepdims=True) if layer.training else var) + 1e-5)
    normal /= deviation
    z = normal * weight
    z += bias
    if layer.residual:
        z += inputs["residual"]
    y, activation_backward = _activate(z, layer.activation)

    def backward(dy: Array) -> Arrays:
        dz = activation_backward(dy)
        dbias, dweight = dz.sum(others, keepdims=True), (dz * normal).sum(others, keepdims=True)
        count = x.size // weight.size
        dx = weight / deviation * (dz - dbias / count - normal * (dweight / count))
        return {"dx": dx, "dweight": dweight, "dbias": dbias}

    return y, backward


@_step.register
def _row_conv(layer: RowConv, inputs: Arrays) -> Step:
    x, weight = inputs["x"], inputs["weight"]
    # For each sequence and tap: the rows that it adds to, and the rows that it reads.
    reads = [
        (
            tap,
            np.s_[..., max(first, first - shift) : min(stop, stop - shift), :],
            np.s_[..., max(first, first + shift) : min(stop, stop + shift), :],
        )
        for first, stop in pairwise(map(int, inputs.get("starts", [0, x.shape[-2]])))
        for tap, shift in enumerate(range(-layer.lookback, layer.context - layer.lookback))
        if abs(shift) < stop - first
    ]
    z = np.full_like(x, inputs.get("bias", 0))
    for tap, targets, sources in reads:
        z[targets] += weight[tap] * x[sources]
    y, activation_backward = _activate(z, layer.activation)

    def backward(dy: Array) -> Arrays:
        dz, dx, dweight = activation_backward(dy), np.zeros_like(x), np.zeros_like(weight)
        rows = tuple(range(x.ndim - 1))
        for tap, targets, sources in reads:
            dx[sources] += weight[tap] * dz[targets]
            dweight[tap] += (dz[targets] * x[sources]).sum(rows)
        return {"dx": dx, "dweight": dweight, "dbias": dz.sum(rows) if layer.bias else None}

    return y, backward


def _activate(z: Array, activation: str | None) -> tuple[Array, Callable[[Array], Array]]:
    if activation == "relu":
        return np.maximum(z, 0, out=z), lambda dy: dy * (z > 0)
    if activation == "silu":
        sigmoid = 1 / (1 + np.exp(-z))
        return z * sigmoid, lambda dy: dy * sigmoid * (1 + z * (1 - sigmoid))
    return z, lambda dy: dy
