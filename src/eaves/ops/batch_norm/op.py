"""Batch norm: the public functions, the call that modules make, and the declarations of the operations."""

from collections.abc import Collection, Sequence
from typing import Any

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import BackwardOptions, Options, is_int8
from eaves.ops.batch_norm.problem import MEAN, VARIANCE, channel_axes, time_axis
from eaves.ops.common import activations, sequences
from eaves.ops.common.activations import Activation
from eaves.ops.common.norm import Gradients, as_number, check_parameter, checked_eps, gradients, wanted_of
from eaves.runtime import checks
from eaves.runtime.arrays import as_array, is_tensor
from eaves.runtime.operation import Backward, Operation, Updates
from eaves.runtime.saved import Saved
from eaves.runtime.signature import Call, Operands, replaced
from eaves.runtime.view import contiguous_strides, memory_order

State = tuple[Any, Any, Any, Any, Any, Any, Any]
"""A module's weight, bias, running mean, running variance, count of batches, momentum and eps.

Any tensor may be None. A momentum of None stands for 1 / the count of batches, or for 0 without a count, as in PyTorch.
"""


class BatchNormSaved(Saved):
    """What `batch_norm_backward` needs beside x. `mean` and `var` are the statistics that were used."""

    @property
    def mean(self) -> Any:
        return self._operands["statistics"][MEAN]

    @property
    def var(self) -> Any:
        return self._operands["statistics"][VARIANCE]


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
        running_var: Like `running_mean`. Training updates it with the unbiased variance.
        weight: One number for each channel, flat or with the shape of the channel axes.
        bias: Like `weight`.
        training: Whether to use the batch's statistics, and update the running ones.
        momentum: The batch's share in that update.
        eps: Added to the variance.
        channel_axis: The axis, or the axes, that make up the channels.
        residual: An array like `x`, added before the activation.
        activation: None, "relu", "relu6", "leaky_relu", `("leaky_relu", slope)`, "hardswish", "silu", "gelu" or
            "gelu_tanh".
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
    options = checked_options(channel_axis, activation, training)
    is_quantized = out is not None and is_int8(out)
    if is_quantized and (training or running_mean is None or not is_int8(x) or return_saved):
        raise ValueError("an int8 out needs an int8 x, running statistics, training=False and return_saved=False")
    state = weight, bias, running_mean, running_var, None, momentum, eps
    operation = QUANTIZED if is_quantized else TRAINING if training else INFERENCE
    return forward(
        operation, (*checked_operands(x, out, residual, lengths, state, options), None), options, return_saved
    )


def batch_norm_backward(dy: Any, x: Any, saved: BatchNormSaved, *, wrt: Collection[str] | None = None) -> Gradients:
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
    if not isinstance(saved, BatchNormSaved):
        raise TypeError(f"saved must come from batch_norm(..., return_saved=True), not be a {type(saved).__name__}")
    return gradients(saved, dy, x, wrt)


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
) -> BatchNormSaved:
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
    options = checked_options(channel_axis, activation, False)
    x, mean, var = as_array("x", x), as_array("mean", mean), as_array("var", var)
    parameter_shape = [x.shape[axis] for axis in channel_axes(options.axes, x.ndim, lengths is not None)]
    check_parameter("mean", mean.shape, parameter_shape)
    check_parameter("var", var.shape, parameter_shape)
    operands = checked_operands(x, None, residual, lengths, (weight, bias, mean, var, None, 0.0, eps), options)
    _, saved = BatchNormSaved.forward(FROM_MOMENTS, operands, (options, bool(training)))
    return saved


def normalize(x: Any, residual: Any, state: State, activation: Activation, training: bool, lengths: Any = None) -> Any:
    """Batch norm as a module calls it, with the channels on axis 1. Training updates the state."""
    operands, options = module_call(x, residual, state, activation, training, lengths)
    return (TRAINING if training else INFERENCE).on_tensors.call(operands, (options, False))[0]


def module_call(
    x: Any, residual: Any, state: State, activation: Activation, training: bool, lengths: Any = None
) -> tuple[Operands, Options]:
    """The operands of `TRAINING` or `INFERENCE`, and its `Options`. A model comes here hundreds of times a step."""
    weight, bias, mean, var, count, momentum, eps = state
    count = count if training else None
    has_usual_scalars = type(momentum) is type(eps) is float and 0 <= momentum <= 1 and 1e-30 <= eps <= 1
    if has_usual_scalars and lengths is None and (mean is None) is (var is None) and not activation.slope:
        options = (_TRAINING_OPTIONS if training else _INFERENCE_OPTIONS)[activation.name]
        return (x, None, residual, None, weight, bias, mean, var, count, momentum, eps, None), options
    options = Options((1,), activation, bool(training), momentum is None and count is not None)
    state = weight, bias, mean, var, count, 0.0 if momentum is None else momentum, eps
    return (*checked_operands(x, None, residual, lengths, state, options), None), options


_INFERENCE_OPTIONS, _TRAINING_OPTIONS = (
    {name: Options((1,), activations.restore(name, 0.0), training) for name in activations.ACTIVATIONS}
    for training in (False, True)
)


def checked_options(channel_axis: Any, activation: Any, training: Any) -> Options:
    return Options(checks.integers("channel_axis", channel_axis), activations.lookup(activation), bool(training))


def checked_operands(x: Any, out: Any, residual: Any, lengths: Any, state: State, options: Options) -> Operands:
    """The fields of `planner.Operands`."""
    weight, bias, mean, var, count, momentum, eps = state
    if (mean is None) != (var is None):
        given = "running_var" if mean is None else "running_mean"
        raise ValueError(f"running_mean and running_var must come as a pair, but only {given} came")
    momentum = checks.number("momentum", momentum if type(momentum) is float else as_number(momentum))
    # A momentum that the call does not use may be any number.
    momentum = checks.finite("momentum", momentum, x) if options.training and mean is not None else 0.0
    if lengths is not None:
        x = as_array("x", x, keep_integers=is_int8(out))
        operand = sequences.as_operand("lengths", lengths, x, time_axis(options.axes, x.ndim))
        # The caller may reuse a host array before backward runs.
        lengths = operand.clone() if operand is lengths and is_tensor(operand) and operand.is_cpu else operand
    return x, out, residual, lengths, weight, bias, mean, var, count, momentum, checked_eps(eps, x)


def forward(operation: Operation, operands: Operands, options: Options, return_saved: bool) -> Any:
    """Returns y, or y and `saved`."""
    if not return_saved:
        return operation.call(operands, (options, False))[0]
    (y, _, _), saved = BatchNormSaved.forward(operation, operands, (options, True))
    return y, saved


def backward_options(x: Any, axes: tuple[int, ...], activation: Activation, uses_batch: bool) -> BackwardOptions:
    order = memory_order(x.shape, x.stride() if is_tensor(x) else x.strides)
    # Only the order matters, and with these strides all sizes have the same options.
    return BackwardOptions(contiguous_strides([2] * x.ndim, order), axes, activation, uses_batch)


def gradient(call: Call, wanted: Collection[str], *, may_pass_dy: bool = True) -> Backward:
    axes, activation, training, _ = call.options
    uses_batch = getattr(call, "uses_batch", training or call.running_mean is None)
    # With nothing after the sum, the residual's gradient is dy itself.
    gives = {"residual": "dy"} if may_pass_dy and not activation and call.lengths is None else {}
    reads: dict[str, str | None] = {}
    if not planner.keeps_addends(activation):
        reads = {"residual": None, "bias": None}
        if not uses_batch and "weight" not in wanted:
            reads["x"] = "dy"  # A frozen layer's dx is dy times a constant, so it needs only the shape of x.
    made = wanted_of(call, [name for name in wanted if name not in gives])
    return Backward(BACKWARD, (backward_options(call.x, axes, activation, uses_batch), made, False), reads, gives)


def _with_checked_lengths(call: Call) -> Call:
    return replaced(call, lengths=planner.checked_lengths(call.lengths, call.x, call.options.axes))


UPDATES = Updates((*planner.TRACKED, "momentum"), f"{__package__}.decomposition:update_running_statistics")


def _forward_operation(name: str, training: bool, is_quantized: bool = False) -> Operation:
    return Operation(
        name,
        planner.forward(training, is_quantized),
        ("y", "statistics", "mask"),
        outs={"y": "out"},
        updates=UPDATES if training else None,
        constants=("running_mean", "running_var"),
        exact=("statistics",),
        checked=_with_checked_lengths,
        parameter="weight",
        decomposition=f"{__package__}.decomposition:forward",
        native=f"{__package__}.decomposition:native",
        gradient=None if is_quantized else gradient,
    )


TRAINING = _forward_operation("batch_norm_training", training=True)
INFERENCE = _forward_operation("batch_norm", training=False)
QUANTIZED = _forward_operation("batch_norm_quantized", training=False, is_quantized=True)
BACKWARD = Operation(
    "batch_norm_backward",
    planner.backward,
    ("dx", "dweight", "dbias", "dresidual", "message"),
    second_order=("weight", "bias"),  # The kernels find their values among the statistics.
    exact=("statistics",),
    checked=_with_checked_lengths,
    parameter="weight",
    lacks_kernels=lambda call: call.x.is_cpu and (call.dy_addend is not None or call.dx_addend is not None),
    decomposition=f"{__package__}.decomposition:backward",
)
FROM_MOMENTS = Operation(
    "batch_norm_from_moments",
    planner.from_moments,
    ("statistics", "mask"),
    is_constant=True,
    exact=("statistics",),
    checked=_with_checked_lengths,
    decomposition=f"{__package__}.decomposition:from_moments",
    gradient=gradient,
)
