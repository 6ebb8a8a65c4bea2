"""Layer and RMS norm: the public functions, the call that modules make, and the declarations of the operations."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from eaves.ops.common import activations
from eaves.ops.common.norm import ShapeAndType, checked_eps, shape_and_type
from eaves.ops.layer_norm import planner
from eaves.ops.layer_norm.planner import Arrays, Result, Wanted
from eaves.ops.layer_norm.problem import Options
from eaves.runtime import checks
from eaves.runtime.any_array import float_type, widened_type
from eaves.runtime.arrays import as_array, is_tensor
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.saved import Saved
from eaves.runtime.signature import Call

_FLOAT32_EPS, _FLOAT64_EPS = 2.0**-23, 2.0**-52


class LayerNormGradients(NamedTuple):
    """The result of backward. `dx` is the gradient of x and of skip alike. One that was not asked for is None."""

    dx: Any
    dweight: Any
    dbias: Any


class LayerNormSaved(Saved):
    """What backward needs beside s. `mean` and `var` have the shape of x without the normalized axes."""

    @property
    def mean(self) -> Any:
        """It is None for RMS norm."""
        call = self._call()
        return call.statistics[0, ...] if call.options.centres else None

    @property
    def var(self) -> Any:
        """The biased variance, or for RMS norm the mean of the squares."""
        return self._call().statistics[-1, ...]


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    skip: Any = None,
    activation: activations.Argument = None,
    dtype: Any = None,
    out: Any = None,
    return_sum: bool = False,
    return_saved: bool = False,
) -> Any:
    """`activation(weight * (s - mean) / sqrt(var + eps) + bias)` over the normalized axes of `s = x + skip`.

    Args:
        x: An array that has the normalized axes.
        normalized_shape: The lengths of those axes.
        weight: An array of that shape.
        bias: Like `weight`.
        eps: Added to the variance.
        axis: Where the normalized axes begin. By default they are the last ones.
        skip: An array with the shape of `x` and any float type. The sum is rounded to their promoted type.
        activation: None, a name such as "silu", or `("leaky_relu", slope)`.
        dtype: The type of `y`. By default it is that of `out`, else what PyTorch's own function gives for `s`.
        out: Receives `y`, and may overlap the inputs.
        return_sum: Whether to return `s`.
        return_saved: Whether to return what `layer_norm_backward` needs.

    Returns:
        `y`, with the kind, device and memory order of `x`; or a tuple of `y`, and `s` and `saved` as asked for.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value.
    """
    options = checked_options(normalized_shape, axis, True, activation)
    return normalize(Arrays(x, out, skip, weight, bias, checked_eps(eps, x)), options, dtype, return_sum, return_saved)


def rms_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    eps: float | None = None,
    *,
    bias: Any = None,
    axis: int | None = None,
    skip: Any = None,
    activation: activations.Argument = None,
    dtype: Any = None,
    out: Any = None,
    return_sum: bool = False,
    return_saved: bool = False,
) -> Any:
    """`activation(weight * s / sqrt(mean(s**2) + eps) + bias)` over the normalized axes of `s = x + skip`.

    The arguments, results and errors are those of `layer_norm`. As in PyTorch, `eps` is by default the machine epsilon
    of the type in which `s` is normalized: float64 for that type, and float32 for all others.
    """
    options = checked_options(normalized_shape, axis, False, activation)
    arrays = Arrays(x, out, skip, weight, bias, rms_eps(eps, x, skip))
    return normalize(arrays, options, dtype, return_sum, return_saved)


def layer_norm_backward(
    dy: Any, s: Any, saved: LayerNormSaved, *, dsum: Any = None, wrt: Collection[str] | None = None
) -> LayerNormGradients:
    """The gradients of `layer_norm`.

    Args:
        dy: The gradient of `y`.
        s: The sum that forward returned with `return_sum=True`, or `x` if there was no `skip`.
        saved: What forward returned with `return_saved=True`.
        dsum: The gradient that reaches `s` from its other consumers. It is added to `dx`.
        wrt: The gradients to make, out of "x", "weight" and "bias". By default they are that of x, and those of the
            parameters that forward had.

    Returns:
        The named tuple `(dx, dweight, dbias)`, with None for each that was not asked for. `dx` has the type of `s`.

    Raises:
        TypeError: `saved` is something else, or `s` has another kind than in forward or needs a wider compute type.
        ValueError: An array has the wrong shape or device, or `wrt` holds another name.
    """
    return _gradients("layer_norm", dy, s, saved, dsum, wrt)


def rms_norm_backward(
    dy: Any, s: Any, saved: LayerNormSaved, *, dsum: Any = None, wrt: Collection[str] | None = None
) -> LayerNormGradients:
    """The gradients of `rms_norm`. The arguments, results and errors are those of `layer_norm_backward`."""
    return _gradients("rms_norm", dy, s, saved, dsum, wrt)


def checked_options(normalized_shape: Any, axis: Any, centres: bool, activation: Any) -> Options:
    shape = checks.integers("normalized_shape", normalized_shape)
    if not shape:
        raise ValueError(f"normalized_shape must have at least one length, not be {normalized_shape!r}")
    first = None if axis is None else checks.integer("axis", axis)
    return Options(shape, first, centres, activations.lookup(activation))


def rms_eps(eps: Any, x: Any, skip: Any) -> float:
    if eps is not None:
        return checked_eps(eps, x)
    return _FLOAT64_EPS if _is_float64("x", x) or _is_float64("skip", skip) else _FLOAT32_EPS


def default_type(x: Any, skip: Any, centres: bool) -> Any:
    """The type that PyTorch's function gives under autocast, or None where that is the type of s."""
    widened = widened_type(x)
    if widened is None or _is_float64("skip", skip):
        return None
    import eaves.ops.layer_norm.decomposition as decomposition

    return widened if centres or decomposition.AUTOCAST_WIDENS_RMS_NORM else None


def normalize(
    arrays: Arrays,
    options: Options,
    dtype: Any,
    return_sum: bool,
    return_saved: bool = False,
    is_contiguous: bool = False,
) -> Any:
    """Either norm, with its `eps` and options checked. `is_contiguous` gives y that order in place of x's."""
    x, out, skip = arrays.x, arrays.out, arrays.skip
    dtype = default_type(x, skip, options.centres) if dtype is None and out is None else float_type("dtype", dtype, x)
    # Without a skip, x is its own sum, unless `out` may overwrite it.
    result = Result(bool(return_sum) and not (skip is None and out is None), is_contiguous)
    if return_saved:
        (y, s, _), saved = LayerNormSaved.forward(FORWARD, tuple(arrays), (options, dtype, result, True))
    else:
        y, s, _ = FORWARD.call(tuple(arrays), (options, dtype, result, False))
    if not return_sum:
        return (y, saved) if return_saved else y
    s = s if result.has_sum else as_array("x", x)
    return (y, s, saved) if return_saved else (y, s)


def _is_float64(name: str, array: Any) -> bool:
    return array is not None and (array if is_tensor(array) else as_array(name, array)).dtype.itemsize == 8


def _gradients(function: str, dy: Any, s: Any, saved: Any, dsum: Any, wrt: Any) -> LayerNormGradients:
    if not isinstance(saved, LayerNormSaved):
        raise TypeError(f"saved must come from {function}(..., return_saved=True), not be a {type(saved).__name__}")
    call = saved._call()
    if call.options.centres != (function == "layer_norm"):
        raise TypeError(f"saved must come from {function}(..., return_saved=True), not from the other norm")
    checks.given("dy", dy)
    checks.shape("s", s := as_array("s", s), saved._shape)
    had = Wanted(True, call.wanted.weight, call.wanted.bias)
    if wrt is not None:
        names, absent = checks.subset("wrt", wrt, ("x", "weight", "bias")), ShapeAndType()
        weight = (had.weight or absent) if "weight" in names else None
        had = Wanted("x" in names, weight, (had.bias or absent) if "bias" in names else None)
    dx, dweight, dbias, _ = saved._backward(s, dy=dy, dsum=dsum, wanted=had)
    return LayerNormGradients(dx, dweight, dbias)


def gradient(call: Call, wanted: frozenset[str]) -> Backward:
    forms = {name: shape_and_type(name, getattr(call, name), call.x) for name in ("weight", "bias") if name in wanted}
    reads: dict[str, str | None] = {"dsum": None} if call.skip is None else {"x": "s", "dsum": "ds"}
    if not call.options.activation:
        reads["bias"] = None
    # Both terms of the sum get its gradient. The kernel also makes it in the type of the narrower term, if one is.
    gives: dict[str, str] = {name: "dx" for name in ("x", "skip") if name in wanted}
    cast = None
    if call.skip is not None:
        x_type, skip_type = (shape_and_type(name, getattr(call, name), call.x).dtype for name in ("x", "skip"))
        assert x_type is not None
        assert skip_type is not None
        name, narrower = ("x", x_type) if x_type.itemsize < skip_type.itemsize else ("skip", skip_type)
        if x_type.itemsize != skip_type.itemsize and name in gives:
            gives[name], cast = "cast_dx", narrower
    options = call.options, Wanted("dx" in gives.values(), forms.get("weight"), forms.get("bias"), cast)
    return Backward(BACKWARD, options, reads=reads, gives=gives)


def _lacks_kernels(call: Call) -> bool:
    return call.options.modulates and call.x.is_cpu


FORWARD = Operation(
    "layer_norm",
    planner.forward,
    ("y", "s", "statistics"),
    outs={"y": "out"},
    exact=("statistics",),
    parameter="weight",
    lacks_kernels=_lacks_kernels,
    decomposition=f"{__package__}.decomposition:forward",
    native=f"{__package__}.decomposition:native",
    gradient=gradient,
)
BACKWARD = Operation(
    "layer_norm_backward",
    planner.backward,
    ("dx", "dweight", "dbias", "cast_dx"),
    exact=("statistics",),
    parameter="weight",
    lacks_kernels=_lacks_kernels,
    decomposition=f"{__package__}.decomposition:backward",
)
