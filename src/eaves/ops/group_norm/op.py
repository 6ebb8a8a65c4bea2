"""Group norm: the public functions, the call that modules make, and the declarations of the operations."""

from collections.abc import Collection
from typing import Any

from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.common.norm import Gradients, checked_eps, gradients, shape_and_type, wanted_of
from eaves.ops.group_norm import planner
from eaves.ops.group_norm.planner import Options
from eaves.runtime import checks
from eaves.runtime.any_array import float_type, widened_type
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.saved import Saved
from eaves.runtime.signature import Call


class GroupNormSaved(Saved):
    """What `group_norm_backward` needs beside x. `mean` and `var` are (samples, num_groups)."""

    @property
    def mean(self) -> Any:
        return self._moment(0)

    @property
    def var(self) -> Any:
        return self._moment(1)

    def _moment(self, index: int) -> Any:
        """The statistics lie as `Statistics` in problem.py describes."""
        call = self._call()
        samples, groups = self._shape[0], call.options.groups
        return call.statistics[index * samples * groups : (index + 1) * samples * groups].reshape(samples, groups)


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
        num_groups: Into how many groups of adjacent channels x is split. One for each channel is instance norm.
        weight: One number for each channel.
        bias: Like `weight`.
        eps: Added to the variance.
        channel_axis: The axis of the channels.
        residual: An array with the result's shape and type, added before the activation.
        activation: None, "relu", "relu6", "leaky_relu", `("leaky_relu", slope)`, "hardswish", "silu", "gelu" or
            "gelu_tanh".
        dtype: The result's type. By default it is that of `out`, else float32 under CUDA autocast, else that of `x`.
        out: Receives the result, and may overlap the inputs.
        return_saved: Whether to return what `group_norm_backward` needs.

    Returns:
        `y`, with the kind, device and memory order of `x`; or `(y, saved)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape, device or value, or the groups do not divide the channels.
    """
    operands, options = (
        (x, out, residual, weight, bias, checked_eps(eps, x)),
        checked_options(num_groups, channel_axis, activation),
    )
    dtype = widened_type(x) if dtype is None and out is None else float_type("dtype", dtype, x)
    if not return_saved:
        return FORWARD.call(operands, (options, dtype, False))[0]
    (y, _), saved = GroupNormSaved.forward(FORWARD, operands, (options, dtype, True))
    return y, saved


def group_norm_backward(dy: Any, x: Any, saved: GroupNormSaved, *, wrt: Collection[str] | None = None) -> Gradients:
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
    if not isinstance(saved, GroupNormSaved):
        raise TypeError(f"saved must come from group_norm(..., return_saved=True), not be a {type(saved).__name__}")
    return gradients(saved, dy, x, wrt)


def normalize(
    x: Any, residual: Any, weight: Any, bias: Any, groups: int, eps: float, activation: Activation, dtype: Any
) -> Any:
    """Group norm as a module calls it, with the channels on axis 1."""
    options = checked_options(groups, 1, activation)
    return FORWARD.on_tensors.call((x, None, residual, weight, bias, checked_eps(eps, x)), (options, dtype, False))[0]


def default_type(x: Any) -> Any:
    """The type of the result of PyTorch's group norm."""
    return widened_type(x) or x.dtype


def checked_options(num_groups: Any, channel_axis: Any, activation: Any) -> Options:
    groups = checks.integer("num_groups", num_groups)
    if groups < 1:
        raise ValueError(f"num_groups must be 1 or more, not {groups}")
    return Options(groups, checks.integer("channel_axis", channel_axis), activations.lookup(activation))


def gradient(call: Call, wanted: frozenset[str]) -> Backward:
    dtype = call.dtype
    if dtype is None:
        dtype = shape_and_type("out", call.x if call.out is None else call.out, call.x).dtype
    if call.options.activation:
        return Backward(BACKWARD, (call.options, dtype, wanted_of(call, wanted)))
    # With nothing after the sum, the residual's gradient is dy itself.
    options = call.options, dtype, wanted_of(call, [name for name in wanted if name != "residual"])
    return Backward(BACKWARD, options, reads={"residual": None, "bias": None}, gives={"residual": "dy"})


FORWARD = Operation(
    "group_norm",
    planner.forward,
    ("y", "statistics"),
    outs={"y": "out"},
    exact=("statistics",),
    parameter="weight",
    decomposition=f"{__package__}.decomposition:forward",
    native=f"{__package__}.decomposition:native",
    gradient=gradient,
)
BACKWARD = Operation(
    "group_norm_backward",
    planner.backward,
    ("dx", "dweight", "dbias", "dresidual"),
    second_order=("weight", "bias"),  # The kernels find their values among the statistics.
    exact=("statistics",),
    parameter="weight",
    lacks_kernels=lambda call: call.dx_addend is not None and call.x.is_cpu,
    decomposition=f"{__package__}.decomposition:backward",
)
