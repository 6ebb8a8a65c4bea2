"""Batch norm's planners: they check the arrays, bring them to a `Problem`, and hand that to the back end."""

from functools import partial
from typing import Any, NamedTuple

from eaves.ops.batch_norm.problem import COUNT, STATISTICS, Backward, Forward, Layout, Partials, Problem, time_axis
from eaves.ops.common import sequences
from eaves.ops.common.activations import IDENTITY, Activation, Keeps
from eaves.ops.common.norm import ShapeAndType, Wanted, new_gradient
from eaves.runtime import checks
from eaves.runtime.copy import copy, fill, gapless
from eaves.runtime.dtypes import int8, int64, uint8
from eaves.runtime.plan import Plan
from eaves.runtime.program import Planned, planned
from eaves.runtime.view import Shape, View, ceil_div


class Operands(NamedTuple):
    """Forward's arrays, of any kind, and its scalars, in the order in which its planner takes them."""

    x: Any
    out: Any = None
    residual: Any = None
    lengths: Any = None
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    batches_tracked: Any = None
    """A module's count of batches, to which training adds one."""
    momentum: Any = 0.0
    eps: Any = 0.0


class BackwardArrays(NamedTuple):
    """Backward's arrays, of any kind, in the order in which its planner takes them."""

    x: Any
    dy: Any
    statistics: Any
    mask: Any
    residual: Any
    lengths: Any
    dy_addend: Any = None
    dx_addend: Any = None
    """The gradient of an alias of y or of x. Only a GPU takes one, and only where dx depends on the batch's sums."""


class Options(NamedTuple):
    """Forward's other arguments, checked."""

    axes: tuple[int, ...]
    """The channel axes."""
    activation: Activation
    training: bool
    is_cumulative: bool = False
    """Whether 1 / `batches_tracked`, once this batch is counted, takes the place of the momentum."""


class BackwardOptions(NamedTuple):
    """What backward must know of forward's call."""

    strides: Shape
    """Strides with the memory order that x had in forward, which decides the order of the mask's bits."""
    axes: tuple[int, ...]
    activation: Activation
    uses_batch: bool
    """Whether the statistics were the batch's own, so that the gradient flows through them."""


def keeps_mask(activation: Activation, has_residual: bool, *, uses_batch: bool) -> bool:
    """Whether forward saves a mask. Where backward reads x anyway and z needs no more, computing z again is cheaper."""
    return activation.keeps is Keeps.MASK and (has_residual or not uses_batch)


def keeps_addends(activation: Activation) -> bool:
    """Whether backward needs the residual and the bias, to compute all of z again."""
    return activation.keeps is Keeps.INPUT


def gradient_strides(given: Shape, in_forward: Shape) -> Shape:
    """Strides with the memory order that dx gets. A broadcast dy may stand in for x, and has no order of its own."""
    return in_forward if any(stride == 0 for stride in given) else given


def is_int8(array: Any) -> bool:
    return array is not None and str(getattr(array, "dtype", None)) in ("int8", "torch.int8")


def checked_lengths(lengths: Any, x: Any, axes: tuple[int, ...]) -> Any:
    return None if lengths is None else sequences.checked("lengths", lengths, x.shape[time_axis(axes, x.ndim)])


def refuse_single_value(shape: Shape, size: int, channels: int) -> None:
    if size == channels and channels:
        raise ValueError(f"x must have more than 1 value per channel in training, but has shape {tuple(shape)}")


def _forward(
    plan: Plan, operands: Operands, messages: View | None, /, options: Options, saves: bool
) -> tuple[View | None, ...]:
    """Returns y and, with `saves`, the statistics and the activation's mask. `messages` stand in for a pass over x."""
    return _normalize(plan, operands, messages, None, options, saves)


def _normalize(
    plan: Plan, operands: Operands, messages: View | None, second_saved: View | None, options: Options, saves: bool
) -> tuple[View | None, ...]:
    x, out, residual, lengths, weight, bias, running_mean, running_var, batches_tracked, momentum, eps = operands
    axes, activation, training, is_cumulative = options
    layout = _layout(plan, x, x.strides, axes, lengths)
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
    uses_batch = training or running_mean is None
    has_mask = saves and keeps_mask(activation, residual is not None, uses_batch=uses_batch)
    mask = plan.empty((ceil_div(x.size, 8),), uint8) if has_mask else None
    if plan.is_outline:
        for name in ("weight", "bias", "running_mean", "running_var"):
            layout.check(name, getattr(operands, name))
        return y, saved, mask
    lengths = sequences.for_kernels(plan, "lengths", lengths)
    step = Forward(
        layout.parameter("weight", weight),
        layout.parameter("bias", bias),
        layout.parameter("running_mean", running_mean, is_written=training),
        layout.parameter("running_var", running_var, is_written=training),
        uses_batch,
        saved,
        batches_tracked,
        None if is_cumulative and batches_tracked else momentum,
        eps,
        second_saved,
    )
    if layout.channels:
        tensors = {"x": layout.read(x), "out": layout.write(y)}
        tensors |= {"residual": layout.read(residual)} if residual else {}
        partials = messages and Partials.in_messages(messages, layout.channels)
        plan.back_end(__package__).forward(plan, Problem(tensors, lengths, activation, mask), step, partials)
        layout.finish()
    return y, saved, mask


SCALARS = ("momentum", "eps")
_RUNNING = ("running_mean", "running_var")
TRACKED = (*_RUNNING, "batches_tracked")
_planned = partial(planned, in_place=[("out", "x"), ("out", "residual")], scalars=SCALARS)
# PyTorch's batch norm saves the running statistics for backward, and counts on no later call bumping their version.
_tracking = _planned(writes=["out", *TRACKED], integers=["lengths", "batches_tracked"], unversioned=_RUNNING)
_training = _tracking(_forward)
_inference = _planned(writes=["out"], integers=["lengths"])(_forward)
_quantized = _planned(writes=["out"], integers=["lengths", "x", "out", "residual"])(_forward)


def forward(training: bool, is_quantized: bool = False) -> Planned:
    """One planner, whose arrays play different roles."""
    return _quantized if is_quantized else _training if training else _inference


@planned(integers=["lengths"], scalars=SCALARS)
def from_moments(plan: Plan, operands: Operands, /, options: Options, uses_batch: bool) -> tuple[View | None, ...]:
    """The statistics and the mask that forward would have saved, had it found these moments itself."""
    x, lengths = operands.x, operands.lengths
    layout = _layout(plan, x, x.strides, options.axes, lengths)
    checks.shape("residual", operands.residual, x.shape)
    checks.dtype("residual", operands.residual, x.dtype)
    needs_mask = operands.residual is not None and keeps_mask(options.activation, True, uses_batch=uses_batch)
    others = [axis for axis in range(x.ndim) if axis not in layout.axes]
    if others and not needs_mask:
        # Without a mask to make, forward need not see any values.
        operands = operands._replace(x=x.narrow(others[0], 0, 0), residual=None, lengths=None)
    plain = options if needs_mask else options._replace(activation=IDENTITY)
    _, statistics, mask = _forward(plan, operands, None, plain, True)
    assert statistics is not None
    if plan.is_outline:
        return statistics, mask
    if uses_batch and lengths is None:
        fill(plan, statistics.select(0, COUNT), x.size // max(layout.channels, 1))
    elif uses_batch:
        # Only the device can count what `lengths` leaves.
        alone = Operands(x, lengths=lengths, eps=operands.eps)
        _, counted, _ = _forward(plan, alone, None, options._replace(activation=IDENTITY), True)
        assert counted is not None
        copy(plan, statistics.select(0, COUNT), counted.select(0, COUNT))
    return statistics, mask


@planned(integers=["lengths"])
def summarise(plan: Plan, x: View, lengths: View | None, /, axes: Shape) -> View:
    """The first pass of forward alone, as a message to the other ranks."""
    layout = _layout(plan, x, x.strides, axes, lengths)
    lengths = sequences.for_kernels(plan, "lengths", lengths)
    message = plan.empty((Partials.message_size(layout.channels, plan.real.itemsize),), plan.real)
    if layout.channels:
        partials = Partials.in_messages(message.unsqueeze(0), layout.channels)
        plan.back_end(__package__).summarise(plan, Problem({"x": layout.read(x)}, lengths), partials)
    return message


@planned(writes=TRACKED, integers=["batches_tracked"], scalars=SCALARS, unversioned=_RUNNING)
def measure(plan: Plan, operands: Operands, /, options: Options) -> View | None:
    """Training's statistics, and its update of the running ones, without y. The batch must be the first axis."""
    if plan.is_outline:
        return _forward(plan, operands, None, options, True)[1]
    refuse_single_value(operands.x.shape, operands.x.size, operands.x.shape[1])
    message = summarise.planner(plan, operands.x, None, options.axes)
    assert isinstance(message, View)
    no_samples = operands._replace(x=operands.x.narrow(0, 0, 0))
    _, statistics, _ = _forward(plan, no_samples, message.unsqueeze(0), options, True)
    return statistics


@_tracking
def paired_forward(
    plan: Plan, operands: Operands, second_statistics: View, /, options: Options
) -> tuple[View | None, ...]:
    """Training on a GPU, where the residual is the input of a second norm with the statistics that `measure` gave."""
    return _normalize(plan, operands, None, second_statistics, options, True)


class PairedArrays(NamedTuple):
    """The arrays of `paired_backward`. The two inputs have the same strides."""

    x: Any
    second_x: Any
    dy: Any
    dy_addend: Any
    statistics: Any
    second_statistics: Any
    mask: Any


@planned(integers=["mask"])
def paired_backward(
    plan: Plan, arrays: PairedArrays, /, options: BackwardOptions, parameter: ShapeAndType
) -> tuple[View | None, ...]:
    """On a GPU, dx, dweight and dbias of the first norm and then of the second. `parameter` describes all four."""
    layout = _layout(plan, arrays.x, options.strides, options.axes, None)
    dx, second_dx = plan.empty_like(arrays.x), plan.empty_like(arrays.x)
    new = partial(new_gradient, plan, parameter, layout.channels)
    first, second = (Backward(saved, new(), new(), True) for saved in (arrays.statistics, arrays.second_statistics))
    results = dx, first.dweight, first.dbias, second_dx, second.dweight, second.dbias
    if plan.is_outline:
        return results
    tensors = {name: layout.read(getattr(arrays, name)) for name in ("x", "second_x", "dy", "dy_addend")}
    tensors |= {"dx": layout.write(dx), "second_dx": layout.write(second_dx)}
    plan.back_end(__package__).paired_backward(
        plan, Problem(tensors, None, options.activation, arrays.mask), first, second
    )
    layout.finish()
    return results


@planned(integers=["lengths", "mask"])
def backward(
    plan: Plan,
    arrays: BackwardArrays,
    messages: View | None,
    /,
    options: BackwardOptions,
    wanted: Wanted,
    summarises: bool,
) -> tuple[View | None, ...]:
    """Returns dx, dweight, dbias, dresidual and, if it `summarises`, this rank's message for a second call."""
    x, dy, saved, mask, residual, lengths, dy_addend, dx_addend = arrays
    shape, (strides, axes, activation, uses_batch) = x.shape, options
    checks.shape("dy", dy, shape)
    layout = _layout(plan, x, strides, axes, lengths)
    if saved.dtype != plan.real:
        raise TypeError(f"x must have the dtype that it had in forward, not {x.dtype}")
    read = {"residual": residual, "dy_addend": dy_addend, "dx_addend": dx_addend}
    for name, view in read.items():
        checks.shape(name, view, shape)
        checks.dtype(name, view, x.dtype)
    like = x.with_axes(shape, gradient_strides(x.strides, strides))
    dx, dresidual = (plan.empty_like(like) if wants else None for wants in (wanted.x, wanted.residual))
    dweight, dbias = (new_gradient(plan, each, layout.channels) for each in (wanted.weight, wanted.bias))
    message = plan.empty((1, 2, layout.channels), plan.real) if summarises else None
    results = dx, dweight, dbias, dresidual, message

    if plan.is_outline:
        return results
    lengths = sequences.for_kernels(plan, "lengths", lengths)
    if x.size == 0:
        for sums in filter(None, (dweight, dbias, message)):
            fill(plan, sums, 0.0)
    elif any(results):
        tensors = {name: layout.read(view) for name, view in {"x": x, "dy": dy, **read}.items() if view}
        tensors |= {name: layout.write(view) for name, view in (("dx", dx), ("dresidual", dresidual)) if view}
        problem = Problem(tensors, lengths, activation, mask and gapless(plan, mask))
        flat_dweight, flat_dbias = (view and view.reshape((layout.channels,)) for view in (dweight, dbias))
        step = Backward(gapless(plan, saved), flat_dweight, flat_dbias, is_coupled=uses_batch and wanted.x)
        partials = messages and Partials(messages.reshape((messages.shape[0], 2, layout.channels)))
        plan.back_end(__package__).backward(plan, problem, step, partials, message and Partials(message))
        layout.finish()
    return results


def _layout(plan: Plan, x: View, strides: Shape, axes: Shape, lengths: View | None) -> Layout:
    if x.dtype.kind in "iu" and x.dtype != int8:
        raise TypeError(f"x must have dtype int8 beside an int8 out, not {x.dtype}")
    layout = Layout(plan, x.shape, strides, axes, lengths is not None)
    checks.shape("lengths", lengths, x.shape[:1])
    plan.compute_in(x.dtype)
    return layout
