"""The planners of the element-wise steps. They broadcast the operands, and merge the axes that the kernels walk."""

from collections.abc import Mapping

from eaves.ops.common.norm import ShapeAndType
from eaves.ops.elementwise.problem import Options, Wanted, gradient_shape, takes_operand
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import Shape, View, memory_order, merge_axes


@planned(writes=["out"])
def convert(plan: Plan, x: View, out: View | None, /, dtype: DType) -> View:
    checks.shape("out", out, x.shape)
    y = out or plan.empty_like(x, dtype)
    if not plan.is_outline:
        copy(plan, y, x)
    return y


@planned()
def multiply_add(
    plan: Plan, x: View, bias: View | None, factor: View | None, skip: View | None, /, options: Options, dtype: DType
) -> View:
    operands = {"x": x, "bias": bias, "factor": factor, "skip": skip}
    _check(operands, x.shape, options, needs_gradient=False)
    plan.compute_in(dtype, *[view.dtype for view in operands.values() if view])
    y = plan.empty(x.shape, dtype, options.order(x.ndim))
    if not plan.is_outline:
        views = _as_rows(plan, {**operands, "y": y}, x.shape, options)
        plan.back_end(__package__).multiply_add(plan, views, options.activation)
    return y


@planned()
def multiply_add_backward(
    plan: Plan, dy: View, x: View | None, bias: View | None, factor: View | None, /, options: Options, wanted: Wanted
) -> tuple[View | None, ...]:
    """Returns the gradients of x, bias, factor and skip. Only an activation and the factor's gradient need x."""
    operands = {"dy": dy, "x": x, "bias": bias, "factor": factor}
    gradients = {f"d{name}": _new_gradient(plan, form, dy, options) for name, form in wanted._asdict().items()}
    _check(operands, dy.shape, options, needs_gradient=False)
    _check(gradients, dy.shape, options, needs_gradient=True)
    plan.compute_in(*[view.dtype for view in (*operands.values(), *gradients.values()) if view])
    if not plan.is_outline and any(gradients.values()):
        views = _as_rows(plan, {**operands, **gradients}, dy.shape, options)
        plan.back_end(__package__).multiply_add_backward(plan, views, options.activation)
    return tuple(gradients.values())


@planned()
def rotate(plan: Plan, x: View, cos: View, sin: View, /, dtype: DType) -> View:
    return _rotate(plan, x, cos, sin, dtype, is_backward=False)


@planned()
def rotate_backward(plan: Plan, dy: View, cos: View, sin: View, /, dtype: DType) -> View:
    return _rotate(plan, dy, cos, sin, dtype, is_backward=True)


def _rotate(plan: Plan, x: View, cos: View, sin: View, dtype: DType, is_backward: bool) -> View:
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even number of channels, not {x.shape[-1]}")
    plan.compute_in(dtype, x.dtype, cos.dtype, sin.dtype)
    order = [*memory_order(x.shape[:-1], x.strides[:-1]), x.ndim - 1]
    y = plan.empty(x.shape, dtype, order)
    if not plan.is_outline:
        read = [view if view.strides[-1] == 1 else copy_of(plan, view, range(view.ndim)) for view in (x, cos, sin)]
        views, _ = merge_axes([_broadcast(view, x.shape) for view in (*read, y)], order[:-1], order[-1:])
        plan.back_end(__package__).rotate(plan, *views, is_backward)
    return y


def _check(views: Mapping[str, View | None], whole: Shape, options: Options, needs_gradient: bool) -> None:
    for name, view in views.items():
        if view and not takes_operand(view.shape, whole, options.channel_axis, needs_gradient):
            raise ValueError(f"{name} must have shape {whole}, or hold its channels, not have shape {view.shape}")


def _new_gradient(plan: Plan, form: ShapeAndType | None, dy: View, options: Options) -> View | None:
    if form is None or form.dtype is None:
        return None
    shape = gradient_shape(form, dy.shape)
    return plan.empty(shape, form.dtype, options.order(dy.ndim) if shape == dy.shape else None)


def _broadcast(view: View, shape: Shape) -> View:
    """The view with that shape, and a stride of 0 along each axis that it lacks."""
    missing = len(shape) - view.ndim
    axes = list(zip(view.shape, view.strides, shape[max(missing, 0) :], strict=False))
    if missing < 0 or any(length not in (1, wanted) for length, _, wanted in axes):
        raise ValueError(f"an array of shape {view.shape} cannot be broadcast to {shape}")
    return view.with_axes(shape, [*[0] * missing, *[step if length == wanted else 0 for length, step, wanted in axes]])


def _as_rows(plan: Plan, views: Mapping[str, View | None], shape: Shape, options: Options) -> dict[str, View]:
    """Those that are given, as `(samples, rows, channels)`. There is one sample wherever the strides allow that."""
    order = options.order(len(shape))
    given = {name: _rows_of(plan, _broadcast(view, shape).permute(order)) for name, view in views.items() if view}
    merged, (outer_axes, _) = merge_axes(list(given.values()), [0, 1], [2])
    return dict(zip(given, [view.unsqueeze(0) for view in merged], strict=True)) if outer_axes == 1 else given


def _rows_of(plan: Plan, view: View) -> View:
    """From a view whose channels come last. It is copied if they have gaps, or if its rows are unevenly spaced."""
    groups = [0], range(1, view.ndim - 1), [view.ndim - 1]
    (rows,), (_, row_axes, _) = merge_axes([view], *groups)
    if row_axes == 1 and rows.strides[-1] == 1:
        return rows
    distinct = [length if step else 1 for length, step in zip(view.shape[:-1], view.strides, strict=False)]
    is_repeated = all(length == 1 for length in distinct[1:])
    source = view.with_axes([*distinct, view.shape[-1]], view.strides) if is_repeated else view
    (rows,), _ = merge_axes([_broadcast(copy_of(plan, source, range(view.ndim)), view.shape)], *groups)
    return rows
