"""Softmax, log-softmax and their gradients: the public functions, and the declarations of the operations."""

from collections.abc import Sequence
from typing import Any

from eaves.ops.softmax import planner
from eaves.ops.softmax.problem import Options
from eaves.runtime import checks
from eaves.runtime.any_array import float_type, widened_type
from eaves.runtime.operation import Backward, Operation

Axis = int | Sequence[int] | None

_ACCURATE = "accurate"


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    dim: Axis = None,
    dtype: Any = None,
    scale: float = 1.0,
    algorithm: str = "accurate",
    zero_masked_rows: bool = False,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """Compute `exp(x) / sum(exp(x))` over each row: the elements along `axis`.

    Args:
        x: An array of floats, with any strides. Its kind chooses the back end.
        axis: One axis, several, or None for all.
        dim: PyTorch's name for `axis`.
        dtype: The result's type. By default it is that of `out`, else that of `x`.
        scale: Multiplies x first, in the compute type: one over the temperature.
        algorithm: "accurate" subtracts each row's maximum. "fast" does not, so `exp(x)` and its sum must stay in the
            normal range.
        zero_masked_rows: Whether a row of nothing but `-inf` gives zeros in place of NaN.
        out: An array to receive `out_scale * result + accumulate * out`. It may overlap `x`.
        out_scale: See `out`.
        accumulate: See `out`. At 0, `out` is not read.

    Returns:
        `out`, or a new array with the kind, shape and memory order of `x`.

    Raises:
        TypeError: An array or an option has the wrong type, or both `axis` and `dim` are given.
        ValueError: An option is out of range, `out` does not fit, or `out` is given while autograd is recording.
    """
    if algorithm is not _ACCURATE:
        checks.choice("algorithm", algorithm, (_ACCURATE, "fast"))
    options = Options(
        row_axes(axis, dim), False, algorithm == "fast", bool(zero_masked_rows), checks.positive("scale", scale, x)
    )
    return _forward(x, out, dtype, options, checks.blend(out_scale, accumulate, out, x))


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    dim: Axis = None,
    dtype: Any = None,
    scale: float = 1.0,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """Compute `x - log(sum(exp(x)))` over each row, with full relative accuracy even at a dominant entry.

    Args:
        x: An array of floats, with any strides. Its kind chooses the back end.
        axis: One axis, several, or None for all.
        dim: PyTorch's name for `axis`.
        dtype: The result's type. By default it is that of `out`, else that of `x`.
        scale: Multiplies x first, in the compute type: one over the temperature.
        out: An array to receive `out_scale * result + accumulate * out`. It may overlap `x`.
        out_scale: See `out`.
        accumulate: See `out`. At 0, `out` is not read.

    Returns:
        `out`, or a new array with the kind, shape and memory order of `x`.

    Raises:
        TypeError: An array or an option has the wrong type, or both `axis` and `dim` are given.
        ValueError: An option is out of range, `out` does not fit, or `out` is given while autograd is recording.
    """
    options = Options(row_axes(axis, dim), True, False, False, checks.positive("scale", scale, x))
    return _forward(x, out, dtype, options, checks.blend(out_scale, accumulate, out, x))


def softmax_backward(
    dy: Any,
    y: Any,
    axis: Axis = -1,
    *,
    dtype: Any = None,
    scale: float = 1.0,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """Compute the gradient of softmax's input: `y * (dy - sum(dy * y))`.

    Args:
        dy: The gradient of `y`, in any float type and layout.
        y: The result of `softmax`. Its kind chooses the back end.
        axis: As it was in forward.
        dtype: The result's type. By default it is that of `out`, else that of `y`.
        scale: As it was in forward. It multiplies the result.
        out: An array to receive `out_scale * result + accumulate * out`. It may overlap `y` or `dy`.
        out_scale: See `out`.
        accumulate: See `out`. At 0, `out` is not read.

    Returns:
        `out`, or a new array with the kind, shape and memory order of `y`.

    Raises:
        TypeError: An array or an option has the wrong type.
        ValueError: An option is out of range, the shapes differ, or `out` is given while autograd is recording.
    """
    options = Options(row_axes(axis), False, False, False, checks.positive("scale", scale, y))
    return _backward(y, dy, out, dtype, options, checks.blend(out_scale, accumulate, out, y))


def log_softmax_backward(
    dy: Any,
    y: Any,
    axis: Axis = -1,
    *,
    dtype: Any = None,
    scale: float = 1.0,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """Compute the gradient of log-softmax's input: `dy - exp(y) * sum(dy)`.

    Args:
        dy: The gradient of `y`, in any float type and layout.
        y: The result of `log_softmax`. Its kind chooses the back end.
        axis: As it was in forward.
        dtype: The result's type. By default it is that of `out`, else that of `y`.
        scale: As it was in forward. It multiplies the result.
        out: An array to receive `out_scale * result + accumulate * out`. It may overlap `y` or `dy`.
        out_scale: See `out`.
        accumulate: See `out`. At 0, `out` is not read.

    Returns:
        `out`, or a new array with the kind, shape and memory order of `y`.

    Raises:
        TypeError: An array or an option has the wrong type.
        ValueError: An option is out of range, the shapes differ, or `out` is given while autograd is recording.
    """
    options = Options(row_axes(axis), True, False, False, checks.positive("scale", scale, y))
    return _backward(y, dy, out, dtype, options, checks.blend(out_scale, accumulate, out, y))


def row_axes(axis: Axis, dim: Axis = None) -> tuple[int, ...] | None:
    """The axes that `axis` or `dim` names, as a tuple, or None for all."""
    if type(axis) is int and dim is None:
        return (axis,)
    axes = None if axis is None else checks.integers("axis", axis)
    if dim is not None and axes != (-1,):
        raise TypeError(f"axis and dim are two names for one argument: give one, not axis={axis} and dim={dim}")
    return axes if dim is None else checks.integers("dim", dim)


def _forward(x: Any, out: Any, dtype: Any, options: Options, blend: tuple[float, float]) -> Any:
    dtype = widened_type(x) if dtype is None and out is None else float_type("dtype", dtype, x)
    return FORWARD.call((x, out), (dtype, options, *blend))


def _backward(y: Any, dy: Any, out: Any, dtype: Any, options: Options, blend: tuple[float, float]) -> Any:
    checks.given("dy", dy)
    return BACKWARD.call((y, dy, out), (float_type("dtype", dtype, y), options, *blend))


FORWARD = Operation(
    "softmax",
    planner.forward,
    ("y",),
    outs={"y": "out"},
    decomposition=f"{__package__}.decomposition:forward",
    native=f"{__package__}.decomposition:native",
    gradient=lambda call, _: Backward(BACKWARD, (call.x.dtype, call.options, *checks.NO_BLEND)),
)
BACKWARD: Operation = Operation(
    "softmax_backward",
    planner.backward,
    ("dx",),
    outs={"dx": "out"},
    decomposition=f"{__package__}.decomposition:backward",
)
