"""The public functions."""

from collections.abc import Sequence
from typing import Any

from eaves.ops.softmax import planner
from eaves.runtime import checks
from eaves.runtime.arrays import is_tensor
from eaves.runtime.dtypes import float_type

Axis = int | Sequence[int] | None

_ACCURATE = "accurate"


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    dim: Axis = None,
    dtype: Any = None,
    algorithm: str = "accurate",
    zero_masked_rows: bool = False,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """`exp(x) / sum(exp(x))` over `axis`: one axis, several, or None for all. `dim` is another name for it.

    `dtype` is the result's type. The "fast" algorithm does not subtract each row's maximum, so `exp(x)` and its sum
    must stay in the normal range. A row of nothing but `-inf` gives NaN, or zeros with `zero_masked_rows`.
    With `out`, the result is `out = out_scale * softmax + accumulate * out`.
    """
    if algorithm is not _ACCURATE:
        checks.choice("algorithm", algorithm, (_ACCURATE, "fast"))
    return _forward(x, axis, dim, dtype, algorithm, bool(zero_masked_rows), out, out_scale, accumulate)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    dim: Axis = None,
    dtype: Any = None,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """`x - log(sum(exp(x)))` over `axis`, accurate even at a dominant entry. The arguments are those of `softmax`."""
    return _forward(x, axis, dim, dtype, "log", False, out, out_scale, accumulate)


def softmax_backward(
    dy: Any,
    y: Any,
    axis: Axis = -1,
    *,
    dtype: Any = None,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """The gradient of x, `y * (dy - sum(dy * y))`, from the result `y` of `softmax` and its gradient `dy`."""
    return _backward(dy, y, axis, dtype, False, out, out_scale, accumulate)


def log_softmax_backward(
    dy: Any,
    y: Any,
    axis: Axis = -1,
    *,
    dtype: Any = None,
    out: Any = None,
    out_scale: float = 1.0,
    accumulate: float = 0.0,
) -> Any:
    """The gradient of x, `dy - exp(y) * sum(dy)`, from the result `y` of `log_softmax` and its gradient `dy`."""
    return _backward(dy, y, axis, dtype, True, out, out_scale, accumulate)


def _forward(
    x: Any,
    axis: Axis,
    dim: Axis,
    dtype: Any,
    mode: str,
    zero_masked: bool,
    out: Any,
    out_scale: float,
    accumulate: float,
) -> Any:
    axes = (axis,) if type(axis) is int and dim is None else _axes(axis, dim)
    blend = checks.blend(out_scale, accumulate, out)
    if is_tensor(x):
        import eaves.ops.softmax.autograd as autograd

        return autograd.forward(x, out, axes, dtype, mode, zero_masked, blend)
    return planner.forward(
        x, out, axes, None if dtype is None else float_type("dtype", dtype), mode, zero_masked, blend
    )


def _backward(dy: Any, y: Any, axis: Axis, dtype: Any, log: bool, out: Any, out_scale: float, accumulate: float) -> Any:
    axes, blend = _axes(axis), checks.blend(out_scale, accumulate, out)
    checks.given("dy", dy)
    if is_tensor(y):
        import eaves.ops.softmax.autograd as autograd

        return autograd.backward(y, dy, out, axes, dtype, log, blend)
    return planner.backward(y, dy, out, axes, None if dtype is None else float_type("dtype", dtype), log, blend)


def _axes(axis: Axis, dim: Axis = None) -> tuple[int, ...] | None:
    axes = None if axis is None else checks.integers("axis", axis)
    if dim is not None and axes != (-1,):
        raise TypeError(f"axis and dim are two names for one argument: give one, not axis={axis} and dim={dim}")
    return axes if dim is None else checks.integers("dim", dim)
