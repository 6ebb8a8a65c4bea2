"""Local response normalization and its gradient: the public functions, and the declarations of the operations."""

from collections.abc import Sequence
from typing import Any

from eaves.ops.lrn import planner
from eaves.ops.lrn.problem import Options
from eaves.runtime import checks
from eaves.runtime.any_array import widened_type
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.signature import Call

Size = int | Sequence[int]


def lrn(
    x: Any,
    size: Size = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "across",
    channel_axis: int = 1,
    out: Any = None,
    return_scale: bool = False,
) -> Any:
    """`x * scale**-beta`, where `scale = k + alpha * mean(x**2)` over a window round each element.

    Outside the array counts as zero, and the mean's divisor does not shrink at an edge.

    Args:
        x: A NumPy, PyTorch, CuPy or PyOpenCL array of floats, with any strides.
        size: The window's length, or how far it reaches `(before, after)` an element. An even length reaches one
            further after.
        alpha: The factor of the mean of the squares.
        beta: The power of the scale.
        k: The constant term of the scale.
        region: "across" runs the window along the channels. "within" runs it along each spatial axis.
        channel_axis: The axis of the channels. The spatial axes are all others but axis 0.
        out: An array shaped like `x` to write the result to. It may overlap `x`.
        return_scale: Whether to return the scale too, in the type that is computed in.

    Returns:
        `y`, with the kind, device, type and memory order of `x`. With `return_scale`, `(y, scale)`.

    Raises:
        TypeError: An array or an option has a type that does not fit.
        ValueError: An option is out of range or not finite, `x` has too few or too many axes for `region`, or `out`
            cannot take the result.
    """
    options = _options(x, size, alpha, beta, k, region, channel_axis)
    # PyTorch's layer widens under autocast: at its power on a GPU, and at its 3-D pooling on the CPU.
    dtype = widened_type(x, on_cpu=getattr(x, "ndim", 0) > 3) if out is None else None
    y, scale = FORWARD.call((x, out), (options, dtype, bool(return_scale)))
    return (y, scale) if return_scale else y


def lrn_backward(
    dy: Any,
    x: Any,
    size: Size = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "across",
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """The gradient of `lrn` with respect to `x`. It computes the scale again.

    Args:
        dy: The gradient of the result, shaped like `x`.
        x: The input that `lrn` had.
        size: As for `lrn`, like `alpha`, `beta`, `k`, `region` and `channel_axis`.
        out: An array shaped like `x` to write the result to. It may overlap `x` or `dy`.

    Returns:
        `dx`, with the kind, device, type and memory order of `x`.

    Raises:
        TypeError: An array or an option has a type that does not fit.
        ValueError: As for `lrn`, or `dy` is not shaped like `x`.
    """
    options = _options(x, size, alpha, beta, k, region, channel_axis)
    checks.given("dy", dy)
    return BACKWARD.call((x, dy, out), (options,))


def _options(x: Any, size: Size, alpha: float, beta: float, k: float, region: str, channel_axis: int) -> Options:
    checks.choice("region", region, ("across", "within"))
    before, after = _reach(size)
    axis = channel_axis if type(channel_axis) is int else checks.integer("channel_axis", channel_axis)
    alpha = checks.finite("alpha", alpha, x)
    checks.finite("the square of alpha", alpha * alpha, x)  # Backward's terms fall with nearly that power of it.
    return Options(before, after, alpha, checks.finite("beta", beta, x), checks.normal("k", k, x), region, axis)


def _reach(size: Size) -> tuple[int, ...]:
    """How far the window reaches before and after an element."""
    reach = checks.integers("size", size)
    if not isinstance(size, (tuple, list)):
        (length,) = reach
        reach = (length - 1) // 2, length // 2
    if len(reach) != 2 or min(reach) < 0:
        raise ValueError(f"size must be at least 1, or a pair (before, after) of at least 0 each, not {size!r}")
    if max(reach) >= 2**64:
        raise ValueError(f"size must fit in 64 bits, not be {size!r}")
    return reach


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    return Backward(BACKWARD_WITH_SCALE if call.return_scale else BACKWARD, (call.options,))


@composed()
def _backward_with_scale(x: Any, dy: Any, dscale: Any, /, options: Options) -> Any:
    """The scale seldom has a gradient, so no kernel takes one."""
    from eaves.ops.lrn import decomposition

    dx = None if dy is None else BACKWARD.call((x, dy, None), (options,))
    if dscale is None:
        return dx
    through_scale = decomposition.scale_backward(x, dscale, options)
    return (through_scale if dx is None else dx + through_scale).to(x.dtype)


FORWARD = Operation(
    "lrn",
    planner.forward,
    ("y", "scale"),
    outs={"y": "out"},
    decomposition=f"{__package__}.decomposition:forward",
    gradient=_gradient,
)
BACKWARD = Operation(
    "lrn_backward",
    planner.backward,
    ("dx",),
    outs={"dx": "out"},
    converts_outs=True,
    decomposition=f"{__package__}.decomposition:backward",
)
BACKWARD_WITH_SCALE = Operation("lrn_backward_with_scale", _backward_with_scale, ("dx",))
