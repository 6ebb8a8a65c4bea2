"""Checks a call's shapes, brings it to a `Problem`, and hands that to the back end."""

from dataclasses import replace
from typing import Any

from eaves.ops.common.activations import Activation, Keeps
from eaves.ops.depthwise_conv.problem import Axis, Gradients, Problem, Wanted, Window, order_of
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of, fill
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View, ceil_div

_LONGEST_UNTRIMMED = 32
"""A window up to this long keeps the taps that reach nothing, so that a small image needs no kernel of its own."""


@planned(writes=["out"])
def forward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    out: View | None,
    /,
    window: Window,
    activation: Activation,
    dtype: DType | None,
) -> View:
    """`dtype` is the type of a new result, if it is not that of x."""
    return plan_forward(plan, x, weight, bias, out, window, activation, dtype)


def plan_forward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    out: View | None,
    window: Window,
    activation: Activation,
    dtype: DType | None,
    **norms: Any,
) -> View:
    """`norms` are the fields of a `Problem` that describe norms."""
    axes = window.axes(x, weight, bias)
    shape = window.result_shape(x, axes)
    checks.shape("out", out, shape)
    y = out or plan.empty(shape, x.dtype if dtype is None else dtype, order_of(x.shape, x.strides))
    plan.compute_in(x.dtype, y.dtype)
    if not plan.is_outline and y.size:
        problem = replace(_problem(plan, _image(x, window), weight, bias, axes, activation), **norms)
        image = _image(y, window)
        written = _writable(plan, problem, image)
        plan.back_end(__package__).forward(plan, problem, written)
        if written is not image:
            copy(plan, image, written)
    return y


@planned()
def backward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    dy: View,
    /,
    window: Window,
    activation: Activation,
    wanted: Wanted,
) -> tuple[View | None, View | None, View | None]:
    """Returns dx, dweight and dbias, each if it is `wanted`."""
    return plan_backward(plan, x, weight, bias, dy, window, activation, wanted)


def plan_backward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    dy: View,
    window: Window,
    activation: Activation,
    wanted: Wanted,
    norm_sums: View | None = None,
    **norms: Any,
) -> tuple[View | None, View | None, View | None]:
    axes = window.axes(x, weight, bias)
    checks.shape("dy", dy, window.result_shape(x, axes))
    dx = plan.empty_like(x) if wanted.x else None
    dweight = plan.empty_like(weight) if wanted.weight else None
    dbias = plan.empty_like(bias) if wanted.bias and bias else None
    if plan.is_outline:
        return dx, dweight, dbias
    plan.compute_in(x.dtype, dy.dtype)
    if not dy.size:
        for gradient in filter(None, (dweight, dbias)):
            fill(plan, gradient, 0.0)
    elif dx or dweight or dbias:
        problem = replace(_problem(plan, _image(x, window), weight, bias, axes, activation), **norms)
        if dweight and problem.weight.size < dweight.size:
            fill(plan, dweight, 0.0)
        image = dx and _image(dx, window)
        written = image and _writable(plan, problem, image)
        dy = _readable(plan, _image(dy, window), problem.is_channels_last)
        # The gradient before the activation is exact in the type of dy only where it is dy or 0.
        is_exact = activation.keeps is Keeps.MASK and activation.slope == 0
        dz = plan.empty(dy.shape, dy.dtype if is_exact else plan.real, problem.order) if activation else None
        gradients = Gradients(written, dweight and _trimmed(dweight, axes)[0], dbias, norm_sums)
        plan.back_end(__package__).backward(plan, problem, dy, dz, gradients)
        if image and written and written is not image:
            copy(plan, image, written)
    return dx, dweight, dbias


def _problem(plan: Plan, x: View, weight: View, bias: View | None, axes: list[Axis], activation: Activation) -> Problem:
    weight, trimmed = _trimmed(weight, axes)
    # The samples of a convolution in one dimension are the rows of one image.
    missing = [Axis(length, length) for length in x.shape[1 : 4 - len(axes)]]
    depth, height, width = missing + trimmed
    *_, columns, channels = x.shape
    *_, column_stride, channel_stride = x.strides
    is_channels_last = channels > 1 and (columns == 1 or 0 < abs(channel_stride) < abs(column_stride))
    x = _readable(plan, x, is_channels_last)
    return Problem(x, weight, bias, depth, height, width, activation, is_channels_last)


def _image(view: View, window: Window) -> View:
    """(samples, depth, height, width, channels)."""
    if window.channel_axis == 1:
        view = view.permute((0, *range(2, view.ndim), 1))
    if view.ndim == 3:
        view = view.unsqueeze(0)
    return view if view.ndim == 5 else view.unsqueeze(1)


def _trimmed(weight: View, axes: list[Axis]) -> tuple[View, list[Axis]]:
    """The weight as a `Problem` has it, and the axes. A long window loses the taps that meet only padding."""
    weight, trimmed = weight.select(1, 0).permute((*range(1, len(axes) + 1), 0)), []
    for index, axis in enumerate(axes):
        if axis.size > _LONGEST_UNTRIMMED:
            stop = min(ceil_div(axis.length + axis.padding, axis.dilation), axis.size)
            first = min(max(axis.padding - (axis.result_length - 1) * axis.stride, 0) // axis.dilation, stop - 1)
            weight = weight.narrow(index, first, stop - first)
            axis = axis._replace(size=stop - first, padding=axis.padding - first * axis.dilation)
        trimmed.append(axis)
    for _ in range(3 - len(axes)):
        weight = weight.unsqueeze(0)
    return weight, trimmed


def _has_unit_stride(image: View, is_channels_last: bool) -> bool:
    axis = -1 if is_channels_last else -2
    return image.strides[axis] == 1 or image.shape[axis] == 1


def _readable(plan: Plan, image: View, is_channels_last: bool) -> View:
    if _has_unit_stride(image, is_channels_last):
        return image
    return copy_of(plan, image, (0, 1, 2, 3, 4) if is_channels_last else (0, 4, 1, 2, 3))


def _writable(plan: Plan, problem: Problem, image: View) -> View:
    """The image itself if kernels can write it, else scratch space that must then be copied to it."""
    if _has_unit_stride(image, problem.is_channels_last):
        return image
    return plan.empty(image.shape, image.dtype, problem.order)
