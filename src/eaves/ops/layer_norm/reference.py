"""Layer and RMS normalization and their gradients in float64: the definition that every kernel is judged against."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from eaves.ops.common.activations import Argument, lookup
from eaves.ops.common.reference import Layer, Sets
from eaves.runtime.accuracy import Expected, as_float64
from eaves.runtime.dtypes import compute_type, native, promoted


class Saved(NamedTuple):
    """The statistics have the shape of x without the normalized axes."""

    mean: Expected | None
    var: Expected
    layer: Layer
    normalized_shape: tuple[int, ...]


class Gradients(NamedTuple):
    dx: Expected
    dweight: Expected
    dbias: Expected


@np.errstate(all="ignore")
def layer_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float | None = 1e-5,
    *,
    axis: int | None = None,
    skip: ArrayLike | None = None,
    activation: Argument = None,
    dtype: DTypeLike | None = None,
    return_sum: bool = False,
    return_saved: bool = False,
    centres: bool = True,
) -> Any:
    """Returns y, then the sum as an array with `return_sum`, and `Saved` with `return_saved`."""
    stored = np.asarray(x)
    if skip is not None:
        sum_type = promoted(native(stored.dtype)[0], native(np.asarray(skip).dtype)[0])
        stored = (as_float64(stored) + as_float64(skip)).astype(sum_type)
    s, shape = as_float64(stored), tuple(np.atleast_1d(normalized_shape).tolist())
    first = s.ndim - len(shape) if axis is None else axis % s.ndim
    axes = tuple(range(first, first + len(shape)))
    others = tuple(each for each in range(s.ndim) if each not in axes)
    width, rows = math.prod(shape), math.prod(s.shape[each] for each in others)
    sets = Sets(
        total=lambda values: values.sum(axes, keepdims=True),
        size=width,
        channel_total=lambda values: values.transpose(*others, *axes).reshape(rows, width),
    )
    mean, var = sets.moments(s) if centres else (np.zeros_like(sets.total(s)), sets.total(s * s) / width)
    var = np.where(np.isinf(var), np.nan, var)  # An infinite variance would normalize the row to a plausible 0.
    own_type = native(stored.dtype)[0]
    eps = float(np.finfo(compute_type(own_type)).eps) if eps is None else eps
    layer = Layer(
        sets,
        mean,
        np.sqrt(var + eps),
        weight=1.0 if weight is None else np.expand_dims(as_float64(weight), others),
        bias=0.0 if bias is None else np.expand_dims(as_float64(bias), others),
        residual=0.0,
        activation=lookup(activation),
        compute_type=compute_type(own_type, own_type if dtype is None else np.dtype(dtype)),
        centres=centres,
    )
    mean, var, deviation, drift = (each.squeeze(axes) for each in (mean, var, layer.deviation, layer.drift))
    expected_mean = Expected(mean, deviation, drift) if centres else None
    saved = Saved(expected_mean, Expected(var, var + eps, drift**2), layer, shape)
    more = [stored] * return_sum + [saved] * return_saved
    return (layer.forward(s), *more) if more else layer.forward(s)


def rms_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    **options: Any,
) -> Any:
    return layer_norm(x, normalized_shape, weight, eps=eps, centres=False, **options)


@np.errstate(all="ignore")
def layer_norm_backward(
    dy: ArrayLike, s: ArrayLike, saved: Saved, *, dsum: ArrayLike | None = None, y: ArrayLike | None = None
) -> Gradients:
    """`saved` comes from either definition above. `Layer.backward` says what `y` is for."""
    dx, *sums, _ = saved.layer.backward(as_float64(dy), as_float64(s), y)
    dweight, dbias = (
        Expected(*(np.reshape(field, saved.normalized_shape) for field in (each.value, each.size, each.slack)))
        for each in sums
    )
    return Gradients(dx if dsum is None else dx.blended(dsum, accumulate=1), dweight, dbias)


rms_norm_backward = layer_norm_backward
