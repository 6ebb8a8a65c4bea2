"""From arrays and options to a problem, and on to the back end."""

from typing import Any

from eaves.ops.batch_norm.layout import Layout
from eaves.ops.batch_norm.problem import STATISTICS, Backward, Forward, Problem, Tallies
from eaves.runtime import checks, sequences
from eaves.runtime.copy import copy_of, fill, gapless
from eaves.runtime.dtypes import float64, int8, int64, uint8
from eaves.runtime.plan import Plan
from eaves.runtime.program import Planned, planned
from eaves.runtime.view import Shape, View, ceil_div

Options = tuple[tuple[int, ...], str | None, bool, float | None, float]
"""Channel axes, activation, training, momentum and eps."""

Context = tuple[Any, Any, tuple[int, ...], str | None, bool]
"""Forward's shape and strides of x, channel axes and activation, and whether the statistics were the batch's own."""

Form = tuple[Any, ...]
"""The shape and type of a parameter, and so of its gradient. Empty for a flat gradient in the compute type."""

Wanted = tuple[bool, Form | None, Form | None, bool]
"""Which of dx, dweight, dbias and dresidual to make."""


def keeps_mask(activation: str | None, has_residual: bool) -> bool:
    """Without a residual, backward finds ReLU's step from x again, for less than a mask would cost to move."""
    return activation == "relu" and has_residual


def keeps_addends(activation: str | None) -> bool:
    """Whether backward works out the whole sum again, from the bias and the residual."""
    return activation not in (None, "relu")


def refuse_single_value(shape: Shape, size: int, channels: int) -> None:
    if size == channels and channels:
        raise ValueError(f"x must have more than 1 value per channel in training, but has shape {tuple(shape)}")


def _forward(
    plan: Plan,
    x: View,
    out: View | None,
    residual: View | None,
    lengths: View | None,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_var: View | None,
    batches_tracked: View | None,
    messages: View | None,
    /,
    options: Options,
    saves: bool,
) -> tuple[View | None, ...]:
    """Returns y and, with `saves`, the statistics and ReLU's mask. `messages` stand in for a pass over x."""
    axes, activation, training, momentum, eps = options
    layout = _layout(plan, x, x.strides, axes, lengths)
    lengths = sequences.for_kernels(plan, "lengths", lengths)
    for name, view in (("residual", residual), ("out", out)):
        checks.shape(name, view, x.shape)
        checks.dtype(name, view, x.dtype)
    if training and messages is None:
        refuse_single_value(x.shape, x.size, layout.channels)
    if batches_tracked is not None and (batches_tracked.dtype != int64 or batches_tracked.size != 1):
        came = f"{batches_tracked.size} of {batches_tracked.dtype}"
        raise TypeError(f"batches_tracked must hold one int64, not {came}")

    y = out or plan.empty_like(x)
    saved = plan.empty((STATISTICS, layout.channels), plan.real) if saves else None
    has_mask = saves and keeps_mask(activation, residual is not None)
    mask = plan.empty((ceil_div(x.size, 8),), uint8) if has_mask else None
    step = Forward(
        layout.parameter("weight", weight),
        layout.parameter("bias", bias),
        layout.parameter("running_mean", running_mean, is_written=training),
        layout.parameter("running_var", running_var, is_written=training),
        training or running_mean is None,
        saved,
        batches_tracked,
        momentum,
        eps,
    )
    if layout.channels:
        tensors = {"x": layout.read(x), "out": layout.write(y, contiguous=has_mask)}
        tensors |= {"residual": layout.read(residual)} if residual else {}
        tallies = messages and Tallies.in_messages(messages, layout.channels)
        plan.back_end(__package__).forward(plan, Problem(tensors, lengths, activation, mask), step, tallies)
        layout.finish()
    return y, saved, mask


_IN_PLACE = [("out", "x"), ("out", "residual")]
_TRACKED = ["running_mean", "running_var", "batches_tracked"]
_training = planned(writes=["out", *_TRACKED], integers=["lengths", "batches_tracked"], in_place=_IN_PLACE)(_forward)
_inference = planned(writes=["out"], integers=["lengths"], in_place=_IN_PLACE)(_forward)
_quantized = planned(writes=["out"], integers=["lengths", "x", "out", "residual"], in_place=_IN_PLACE)(_forward)


def forward(training: bool, is_quantized: bool = False) -> Planned:
    """One planner, whose arrays play different roles."""
    return _quantized if is_quantized else _training if training else _inference


@planned(integers=["lengths"])
def summarise(plan: Plan, x: View, lengths: View | None, /, axes: Shape) -> View:
    """The first pass of forward alone, as a message to the other ranks."""
    layout = _layout(plan, x, x.strides, axes, lengths)
    lengths = sequences.for_kernels(plan, "lengths", lengths)
    message = plan.empty((Tallies.message_size(layout.channels, plan.real.itemsize),), plan.real)
    if layout.channels:
        tallies = Tallies.in_messages(message.unsqueeze(0), layout.channels)
        plan.back_end(__package__).summarise(plan, Problem({"x": layout.read(x)}, lengths), tallies)
    return message


@planned(integers=["lengths", "mask"])
def backward(
    plan: Plan,
    x: View,
    dy: View,
    saved: View,
    mask: View | None,
    residual: View | None,
    lengths: View | None,
    messages: View | None,
    /,
    context: Context,
    wanted: Wanted,
    summarises: bool,
) -> tuple[View | None, ...]:
    """Returns dx, dweight, dbias, dresidual and, if it `summarises`, this rank's message for a second call."""
    shape, strides, axes, activation, uses_batch = context
    checks.shape("x", x, shape)
    checks.shape("dy", dy, shape)
    layout = _layout(plan, x, strides, axes, lengths)
    lengths = sequences.for_kernels(plan, "lengths", lengths)
    if saved.dtype != plan.real:
        raise TypeError(f"x must have the dtype that it had in forward, not {x.dtype}")
    checks.dtype("residual", residual, x.dtype)
    wants_x, weight_form, bias_form, wants_residual = wanted
    dx, dresidual = (plan.empty_like(x) if wants else None for wants in (wants_x, wants_residual))
    dweight, dbias = (_gradient(plan, form, layout.channels) for form in (weight_form, bias_form))
    message = plan.empty((1, 2, layout.channels), plan.real) if summarises else None
    results = dx, dweight, dbias, dresidual, message

    if x.size == 0:
        for sums in filter(None, (dweight, dbias, message)):
            fill(plan, sums, 0.0)
    elif any(results):
        tensors = {name: layout.read(view) for name, view in (("x", x), ("dy", dy), ("residual", residual)) if view}
        tensors |= {name: layout.write(view) for name, view in (("dx", dx), ("dresidual", dresidual)) if view}
        problem = Problem(tensors, lengths, activation, mask and gapless(plan, mask))
        flat = [view and view.reshape((layout.channels,)) for view in (dweight, dbias)]
        step = Backward(gapless(plan, saved), flat[0], flat[1], uses_batch and wants_x)
        tallies = messages and Tallies(messages.reshape((messages.shape[0], 2, layout.channels)))
        plan.back_end(__package__).backward(plan, problem, step, tallies, message and Tallies(message))
        layout.finish()
    return results


@planned()
def snapshot(plan: Plan, array: View, /) -> View:
    return copy_of(plan, array)


def _layout(plan: Plan, x: View, strides: Shape, axes: Shape, lengths: View | None) -> Layout:
    if x.dtype.kind in "iu" and x.dtype != int8:
        raise TypeError(f"x must have dtype int8 beside an int8 out, not {x.dtype}")
    layout = Layout(plan, x.shape, strides, axes, lengths is not None)
    checks.shape("lengths", lengths, x.shape[:1])
    plan.compute_in(x.dtype)
    return layout


def _gradient(plan: Plan, form: Form | None, channels: int) -> View | None:
    if form is None:
        return None
    shape, dtype = form or ((channels,), plan.real)
    return plan.empty(tuple(shape), plan.real if dtype == float64 and not plan.target.fp64 else dtype)
