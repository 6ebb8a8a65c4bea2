"""The public functions. They check the options, and hand tensors to pytorch/ and other arrays to the planner."""

from collections.abc import Collection, Sequence
from typing import Any

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import Context, Operands, Options, is_int8
from eaves.ops.batch_norm.problem import channel_axes
from eaves.ops.batch_norm.saved import Exchange, Saved
from eaves.ops.common import activations
from eaves.ops.common.norm import Gradients, Wanted, check_parameter, checked_eps, form_of, snapshot
from eaves.runtime import checks
from eaves.runtime.arrays import as_array, is_tensor


def batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int | Sequence[int] = 1,
    residual: Any = None,
    activation: activations.Argument = None,
    lengths: Any = None,
    out: Any = None,
    return_saved: bool = False,
) -> Any:
    """`activation(weight * (x - mean) / sqrt(var + eps) + bias + residual)`, for each channel.

    The statistics are the batch's own in training, or if no running ones are given.

    Args:
        x: An array with at least two axes.
        running_mean: One number for each channel. Training updates it in place.
        running_var: Its partner. Training updates it with the unbiased variance.
        weight: One number for each channel, flat or with the shape of the channel axes.
        bias: Like `weight`.
        training: Whether to use the batch's statistics, and update the running ones.
        momentum: The batch's share in that update.
        eps: Added to the variance.
        channel_axis: The axis, or the axes, that make up the channels.
        residual: An array like `x`, added before the activation.
        activation: None, "relu", "relu6", "leaky_relu", `("leaky_relu", slope)`, "hardswish", "silu" or "gelu".
        lengths: Each sample's length, for `x` of shape (N, C, T) or (N, T, C). Padding is left out of the statistics,
            and gives zeros.
        out: Receives the result, and may overlap the inputs. With an int8 `x`, an int8 `out` makes a quantized call.
        return_saved: Whether to return what `batch_norm_backward` needs.

    Returns:
        `y`, with the kind, device, dtype and memory order of `x`; or `(y, saved)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or training has one value for each channel.
    """
    scalars = checked_momentum(momentum, training, running_mean), checked_eps(eps)
    operands = Operands(x, out, residual, lengths, weight, bias, running_mean, running_var, None, *scalars)
    return normalize(operands, checked_options(channel_axis, activation, training), return_saved)


def batch_norm_backward(dy: Any, x: Any, saved: Saved, *, wrt: Collection[str] | None = None) -> Gradients:
    """The gradients of `batch_norm`.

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
        raise TypeError(f"saved must come from batch_norm(..., return_saved=True), not be a {type(saved).__name__}")
    wanted = saved._had.narrowed(wrt)
    if is_tensor(x):
        import eaves.ops.batch_norm.pytorch.autograd as autograd

        return Gradients(*autograd.backward(x, dy, saved, wanted))
    kept = saved._statistics, saved._mask, saved._residual, saved._lengths
    *gradients, _ = planner.backward(x, dy, *kept, None, None, None, saved._context, wanted, False)
    return Gradients(*gradients)


def batch_norm_saved(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool,
    eps: float = 1e-5,
    channel_axis: int | Sequence[int] = 1,
    residual: Any = None,
    activation: activations.Argument = None,
    lengths: Any = None,
) -> Saved:
    """Make the `saved` of `batch_norm_backward` from statistics that came from elsewhere, such as cuDNN or oneDNN.

    Args:
        x: The input of forward. The arguments not listed here are those of `batch_norm`.
        mean: One number for each channel.
        var: The biased variance of each channel.
        training: Whether the statistics are this batch's own, so that the gradient flows through them.

    Returns:
        `saved`. It does not change when any argument later does.

    Raises:
        TypeError: An argument has the wrong type or dtype, or a statistic is None.
        ValueError: An argument has the wrong shape, device or value.
    """
    checks.given("mean", mean)
    checks.given("var", var)
    options, eps = checked_options(channel_axis, activation, False), checked_eps(eps)
    x, mean, var = as_array("x", x), as_array("mean", mean), as_array("var", var)
    operands = Operands(x, None, residual, lengths, weight, bias, mean, var, eps=eps)
    parameter_shape = [x.shape[axis] for axis in channel_axes(options.axes, x.ndim, lengths is not None)]
    check_parameter("mean", mean.shape, parameter_shape)
    check_parameter("var", var.shape, parameter_shape)
    if is_tensor(x):
        import eaves.ops.batch_norm.pytorch.autograd as autograd

        return autograd.adopt(operands, options, bool(training))
    operands = operands._replace(lengths=planner.checked_lengths(lengths, x, options.axes))
    statistics, mask = planner.adopt(*operands, options, bool(training))
    return _saved(operands, options, bool(training), statistics, mask, _kept_residual(operands, options))


def checked_momentum(momentum: Any, training: Any, running_mean: Any) -> float:
    """A momentum that the call does not use may be any number, and is 0 from here on."""
    if training and running_mean is not None:
        return checks.finite("momentum", momentum)
    checks.number("momentum", momentum)
    return 0.0


def checked_options(channel_axis: Any, activation: Any, training: Any) -> Options:
    return Options(checks.integers("channel_axis", channel_axis), activations.lookup(activation), bool(training))


def normalize(
    operands: Operands, options: Options, return_saved: bool = False, exchange: Exchange | None = None
) -> Any:
    """What all forms of forward share. With `exchange`, which needs tensors, batch statistics are over all ranks."""
    is_frozen = operands.running_mean is not None and not options.training
    if (operands.running_mean is None) != (operands.running_var is None):
        given = "running_var" if operands.running_mean is None else "running_mean"
        raise ValueError(f"running_mean and running_var must come as a pair, but only {given} came")
    is_quantized = operands.out is not None and is_int8(operands.out)
    if is_quantized and not (is_frozen and is_int8(operands.x) and not return_saved):
        raise ValueError("an int8 out needs an int8 x, running statistics, training=False and return_saved=False")
    if is_tensor(operands.x):
        import eaves.ops.batch_norm.pytorch.autograd as autograd

        return autograd.forward(operands, options, bool(return_saved), exchange)

    x = as_array("x", operands.x, keep_integers=is_quantized)
    operands = operands._replace(x=x, lengths=planner.checked_lengths(operands.lengths, x, options.axes))
    # This comes first, since `out` may overwrite the residual.
    kept = _kept_residual(operands, options) if return_saved else None
    y, statistics, mask = planner.forward(options.training, is_quantized)(*operands, None, options, bool(return_saved))
    return (y, _saved(operands, options, not is_frozen, statistics, mask, kept)) if return_saved else y


def _kept_residual(operands: Operands, options: Options) -> Any:
    """A copy of the residual, if backward needs it: the caller may reuse its memory."""
    if operands.residual is None or not planner.keeps_addends(options.activation):
        return None
    return snapshot(as_array("residual", operands.residual))


def _saved(operands: Operands, options: Options, uses_batch: bool, statistics: Any, mask: Any, residual: Any) -> Saved:
    context = Context(operands.x.shape, operands.x.strides, options.axes, options.activation, uses_batch)
    had = Wanted(
        True, form_of("weight", operands.weight), form_of("bias", operands.bias), operands.residual is not None
    )
    lengths = None if operands.lengths is None else snapshot(operands.lengths)
    return Saved(statistics, mask, residual, lengths, context, had, None)
