"""Depthwise convolution: the public functions, the call that modules make, and the declarations of the operations."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.depthwise_conv import planner
from eaves.ops.depthwise_conv.problem import Wanted, Window
from eaves.runtime import checks
from eaves.runtime.any_array import autocast_type
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.signature import Call

Steps = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class DepthwiseGradients(NamedTuple):
    """The result of `depthwise_conv_backward`. A gradient that was not asked for is None."""

    dx: Any
    dweight: Any
    dbias: Any


def depthwise_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    *,
    channel_axis: int = 1,
    activation: activations.Argument = None,
    out: Any = None,
) -> Any:
    """PyTorch's `conv1d`, `conv2d` or `conv3d` with one group for each channel, and then an activation.

    Padding is neither read nor multiplied, so a NaN reaches only the windows that hold it.

    Args:
        x: A NumPy, PyTorch, CuPy or PyOpenCL array of floats, with any strides. Axis 0 counts the samples, and there
            are one to three spatial axes.
        weight: `(channels, 1, *window)`, wherever the channels of `x` are.
        bias: `(channels,)`.
        stride: The distance between windows: one integer, or one for each spatial axis.
        padding: One integer, or an entry for each spatial axis, which is an integer or a pair `(before, after)`.
            "valid" is none. "same" keeps the lengths, and needs a stride of 1.
        dilation: The distance between taps, given as `stride` is.
        channel_axis: 1 or -1.
        activation: None, "relu", "relu6", "leaky_relu", `("leaky_relu", slope)`, "hardswish", "silu", "gelu" or
            "gelu_tanh".
        out: An array to write the result to. It may overlap `x`.

    Returns:
        `y`, with the kind, device, type and memory order of `x`. Under autocast it has the half type.

    Raises:
        TypeError: An array or an option has a type that does not fit.
        ValueError: A shape or an option is wrong, the window is longer than the padded input, or `out` cannot take
            the result.
    """
    window, record = Window.of(stride, padding, dilation, channel_axis), activations.lookup(activation)
    checks.given("weight", weight)
    return FORWARD.call((x, weight, bias, out), (window, record, autocast_type(x) if out is None else None))


def depthwise_conv_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    *,
    channel_axis: int = 1,
    activation: activations.Argument = None,
    wrt: Collection[str] | None = None,
) -> DepthwiseGradients:
    """Compute the gradients of `depthwise_conv`. The arguments not listed here are those that it was given.

    Args:
        dy: The gradient of the result.
        wrt: Which of "x", "weight" and "bias" get a gradient. By default, all that are given do.

    Returns:
        The named tuple `(dx, dweight, dbias)`. Each has the shape, type and memory order of its input, or is None.

    Raises:
        TypeError: An array or an option has a type that does not fit.
        ValueError: As for `depthwise_conv`; or `dy` is not shaped like the result, or `wrt` names a bias that is None.
    """
    window, record = Window.of(stride, padding, dilation, channel_axis), activations.lookup(activation)
    checks.given("dy", dy)
    checks.given("weight", weight)
    wanted = Wanted(True, True, bias is not None)
    if wrt is not None:
        wanted = _wanted(checks.subset("wrt", wrt, Wanted._fields))
        if wanted.bias and bias is None:
            raise ValueError("wrt names 'bias', so bias must be an array, not None")
    return DepthwiseGradients(*BACKWARD.call((x, weight, bias, dy), (window, record, wanted)))


def convolve(x: Any, weight: Any, bias: Any, window: Window, activation: Activation) -> Any:
    """Depthwise convolution as a module calls it, with checked options."""
    return FORWARD.call((x, weight, bias, None), (window, activation, autocast_type(x)))


def _wanted(names: Collection[str]) -> Wanted:
    return Wanted(*[name in names for name in Wanted._fields])


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    return Backward(BACKWARD, (call.window, call.activation, _wanted(wanted)))


def flops_of_one_pass(x: Any, weight: Any, window: Window) -> int:
    """A multiplication and an addition for each tap of each result."""
    return 2 * math.prod(weight.shape[2:]) * math.prod(window.result_shape(x, window.axes(x, weight)))


def _flops(call: Call) -> int:
    return flops_of_one_pass(call.x, call.weight, call.window)


FORWARD = Operation(
    "depthwise_conv",
    planner.forward,
    ("y",),
    outs={"y": "out"},
    parameter="weight",
    flops=_flops,
    decomposition=f"{__package__}.decomposition:forward",
    native=f"{__package__}.decomposition:native",
    gradient=_gradient,
)
BACKWARD = Operation(
    "depthwise_conv_backward",
    planner.backward,
    DepthwiseGradients._fields,
    parameter="weight",
    flops=lambda call: (call.wanted.x + call.wanted.weight) * _flops(call),
    decomposition=f"{__package__}.decomposition:backward",
)
