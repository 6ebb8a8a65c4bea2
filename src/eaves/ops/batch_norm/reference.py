"""Batch normalization and its gradients in float64: the definition that every kernel is judged against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eaves.runtime.accuracy import Expected, Floats, as_float64, last_place, silu, silu_backward


@dataclass(frozen=True)
class _Channels:
    """Which values of `x` make up each channel."""

    axes: tuple[int, ...]
    real: NDArray[np.bool_]  # shaped like x, and false in the padding

    @property
    def count(self) -> int:
        return int(self.sum(self.real.astype(np.float64)).max(initial=0))

    def spread(self, parameter: ArrayLike) -> Floats:
        """One number per channel, shaped to broadcast against x."""
        shape = [length if axis in self.axes else 1 for axis, length in enumerate(self.real.shape)]
        return as_float64(parameter).reshape(shape)

    def masked(self, values: Floats) -> Floats:
        return np.where(self.real, values, 0.0)

    def sum(self, values: Floats) -> Floats:
        others = tuple(axis for axis in range(self.real.ndim) if axis not in self.axes)
        return self.masked(values).sum(others, keepdims=True)


@dataclass(frozen=True)
class _Layer:
    """Everything but x and the mean, broadcast against x."""

    channels: _Channels
    deviation: Floats  # sqrt(var + eps)
    weight: Floats | float
    bias: Floats | float
    residual: Floats | float
    activation: str | None
    uses_batch: bool

    def z(self, centred: Floats) -> Floats:
        return self.weight * centred / self.deviation + self.bias + self.residual

    def y(self, centred: Floats) -> Floats:
        z = self.z(centred)
        return self.channels.masked(
            np.maximum(z, 0) if self.activation == "relu" else silu(z) if self.activation else z
        )


class Saved(NamedTuple):
    """The statistics used, and the running ones after the call (`None` unless training was given some). All flat."""

    mean: Expected
    var: Expected
    running_mean: Expected | None
    running_var: Expected | None
    layer: _Layer


class WithSaved(NamedTuple):
    y: Expected
    saved: Saved


class Gradients(NamedTuple):
    """`dweight` and `dbias` are flat."""

    dx: Expected
    dweight: Expected
    dbias: Expected
    dresidual: Expected


@np.errstate(all="ignore")
def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int | tuple[int, ...] = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    lengths: ArrayLike | None = None,
    return_saved: bool = False,
) -> Expected | WithSaved:
    """No argument is changed: the updated running statistics are in `saved`."""
    compute_type = np.float64 if np.asarray(x).dtype.type is np.float64 else np.float32
    x = as_float64(x)
    channels = _find_channels(x.shape, channel_axis, lengths)
    count = channels.count
    if running_mean is None or running_var is None or training:
        mean = channels.sum(x) / count
        mean += channels.sum(x - mean) / count  # takes out the first sum's own rounding
        var, uses_batch = channels.sum((x - mean) ** 2) / count, True
    else:
        mean, var, uses_batch = channels.spread(running_mean), channels.spread(running_var), False

    layer = _Layer(
        channels,
        np.sqrt(var + eps),
        1.0 if weight is None else channels.spread(weight),
        0.0 if bias is None else channels.spread(bias),
        0.0 if residual is None else as_float64(residual),
        activation,
        uses_batch,
    )
    centred, drift = x - mean, 2 * last_place(mean, compute_type)
    y = layer.y(centred)
    size = np.abs(layer.weight) * (1 + np.abs(centred) / layer.deviation) + np.abs(layer.bias) + np.abs(layer.residual)
    expected = Expected(y, channels.masked(size), _furthest(y, [layer.y(centred + shift) for shift in (drift, -drift)]))
    if not return_saved:
        return expected

    mean, var, drift, deviation = mean.ravel(), var.ravel(), drift.ravel(), layer.deviation.ravel()
    saved = Saved(Expected(mean, deviation, drift), Expected(var, var + eps, drift**2), None, None, layer)
    if training and running_mean is not None and running_var is not None:
        unbiased = count / max(count - 1, 1)
        new_var = Expected(var * unbiased, (var + eps) * unbiased, drift**2 * unbiased)
        saved = saved._replace(
            running_mean=_updated(running_mean, Expected(mean, np.abs(mean) + deviation, drift), momentum, count > 0),
            running_var=_updated(running_var, new_var, momentum, count > 1),
        )
    return WithSaved(expected, saved)


@np.errstate(all="ignore")
def batch_norm_backward(dy: ArrayLike, x: ArrayLike, saved: Saved, *, y: ArrayLike | None = None) -> Gradients:
    """`saved` comes from the definition above.

    Where z is within rounding of 0, either side of ReLU's step is right. Pass the `y` under test to take its side.
    """
    layer = saved.layer
    dy, centred = as_float64(dy), as_float64(x) - layer.channels.spread(saved.mean.value)
    if layer.activation == "relu":
        dy = np.where((layer.z(centred) if y is None else as_float64(y)) <= 0, 0.0, dy)

    drift = layer.channels.spread(saved.mean.slack)
    exact, *drifted = (_gradients(dy, centred + shift, layer) for shift in (0.0, drift, -drift))
    return Gradients._make(
        Expected(gradient.value, gradient.size, _furthest(gradient.value, [other.value for other in others]))
        for gradient, *others in zip(exact, *drifted, strict=True)
    )


def _gradients(dy: Floats, centred: Floats, layer: _Layer) -> Gradients:
    total, masked = layer.channels.sum, layer.channels.masked
    normal = centred / layer.deviation
    dz = silu_backward(dy, layer.z(centred)) if layer.activation == "silu" else Expected(dy, np.abs(dy))
    dbias, dbias_size = total(dz.value), total(dz.size)
    dweight, dweight_size = total(dz.value * normal), total(dz.size * np.abs(normal))

    dnormal, dnormal_size = dz.value, dz.size
    if layer.uses_batch:
        count = layer.channels.count
        dnormal = dnormal - (dbias + normal * dweight) / count
        dnormal_size = dnormal_size + (dbias_size + np.abs(normal) * dweight_size) / count
    gain = layer.weight / layer.deviation
    return Gradients(
        Expected(masked(gain * dnormal), masked(np.abs(gain) * dnormal_size)),
        Expected(dweight.ravel(), dweight_size.ravel()),
        Expected(dbias.ravel(), dbias_size.ravel()),
        Expected(masked(dz.value), masked(dz.size)),
    )


def _find_channels(shape: tuple[int, ...], channel_axis: int | tuple[int, ...], lengths: ArrayLike | None) -> _Channels:
    axes = tuple(int(axis) % len(shape) for axis in np.atleast_1d(channel_axis))
    if lengths is None:
        return _Channels(axes, np.broadcast_to(True, shape))
    time = shape[2] if axes == (1,) else shape[1]
    real = np.arange(time) < np.asarray(lengths)[:, None]
    return _Channels(axes, np.broadcast_to(np.expand_dims(real, axes), shape))


def _updated(running: ArrayLike, new: Expected, momentum: float, is_defined: bool) -> Expected:
    old = as_float64(running).ravel()
    return new.blended(old, momentum, 1 - momentum) if is_defined else Expected(old, np.zeros_like(old))


def _furthest(value: Floats, drifted: Sequence[Floats]) -> Floats:
    """How far a result moves when the mean is two units off in its last place, either way."""
    return np.max([np.abs(other - value) for other in drifted], axis=0)
