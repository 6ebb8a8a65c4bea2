"""The public functions. They check the options, and hand tensors to pytorch/ and other arrays to the planner."""

from collections.abc import Collection
from typing import Any

from eaves.ops.common import activations
from eaves.ops.common.norm import Gradients, Wanted, checked_eps, form_of, snapshot
from eaves.ops.group_norm import planner
from eaves.ops.group_norm.planner import Arrays, BackwardArrays, Options
from eaves.ops.group_norm.saved import Saved
from eaves.runtime import checks
from eaves.runtime.arrays import as_array, check_kind_of_forward, is_tensor
from eaves.runtime.dtypes import float_type, native


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    residual: Any = None,
    activation: activations.Argument = None,
    dtype: Any = None,
    out: Any = None,
    return_saved: bool = False,
) -> Any:
    """`activation(weight * (x - mean) / sqrt(var + eps) + bias + residual)`, for each group of each sample.

    Args:
        x: An array with at least two axes. Axis 0 counts the samples.
        num_groups: Into how many groups of neighbours the channels fall. One for each channel is instance norm.
        weight: One number for each channel.
        bias: Like `weight`.
        eps: Added to the variance.
        channel_axis: The axis of the channels.
        residual: An array with the result's shape and type, added before the activation.
        activation: None, "relu", "relu6", "leaky_relu", `("leaky_relu", slope)`, "hardswish", "silu" or "gelu".
        dtype: The result's type. By default it is that of `out`, else float32 under CUDA autocast, else that of `x`.
        out: Receives the result, and may overlap the inputs.
        return_saved: Whether to return what `group_norm_backward` needs.

    Returns:
        `y`, with the kind, device and memory order of `x`; or `(y, saved)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or the groups do not divide the channels.
    """
    options, eps = checked_options(num_groups, channel_axis, activation), checked_eps(eps)
    if is_tensor(x):
        import eaves.ops.group_norm.pytorch.autograd as autograd

        return autograd.forward(Arrays(x, out, residual, weight, bias, eps), options, dtype, bool(return_saved))

    x, dtype = as_array("x", x), None if dtype is None else float_type("dtype", dtype)
    # This comes first, since `out` may overwrite the residual.
    kept = (
        snapshot(as_array("residual", residual))
        if return_saved and options.activation and residual is not None
        else None
    )
    y, statistics = planner.forward(x, out, residual, weight, bias, eps, options, dtype, bool(return_saved))
    if not return_saved:
        return y
    had = Wanted(True, form_of("weight", weight), form_of("bias", bias), residual is not None)
    return y, Saved(statistics, kept, x.shape, options, eps, native(as_array("out", y).dtype)[0], had)


def group_norm_backward(dy: Any, x: Any, saved: Saved, *, wrt: Collection[str] | None = None) -> Gradients:
    """The gradients of `group_norm`.

    Args:
        dy: The gradient of its result.
        x: Its input.
        saved: What it returned with `return_saved=True`.
        wrt: The gradients to make, out of "x", "weight", "bias" and "residual". By default they are that of x, and
            those of whatever else forward had.

    Returns:
        The named tuple `(dx, dweight, dbias, dresidual)`, with None for each that was not asked for.

    Raises:
        TypeError: `saved` is something else, or `x` has another kind or dtype than in forward.
        ValueError: `x` or `dy` has the wrong shape or device, or `wrt` holds another name.
    """
    checks.given("dy", dy)
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must come from group_norm(..., return_saved=True), not be a {type(saved).__name__}")
    wanted = saved._had.narrowed(wrt)
    check_kind_of_forward(x, saved._statistics)
    if is_tensor(x):
        import eaves.ops.group_norm.pytorch.autograd as autograd

        return Gradients(*autograd.backward(x, dy, saved, wanted))
    checks.shape("x", x := as_array("x", x), saved._shape)
    arrays = BackwardArrays(x, dy, saved._statistics, saved._residual, saved._eps)
    return Gradients(*planner.backward(*arrays, saved._options, saved._dtype, wanted))


def checked_options(num_groups: Any, channel_axis: Any, activation: Any) -> Options:
    groups = checks.integer("num_groups", num_groups)
    if groups < 1:
        raise ValueError(f"num_groups must be 1 or more, not {groups}")
    return Options(groups, checks.integer("channel_axis", channel_axis), activations.lookup(activation))
