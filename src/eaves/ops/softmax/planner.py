"""From arrays and options to a problem, and on to the back end."""

from collections.abc import Sequence

from eaves.ops.softmax.problem import Formula, Problem
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View, memory_order

Axes = tuple[int, ...] | None
Blend = tuple[float, float]

MOST_AXES = 4


def reduced_axes(axes: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    # As in PyTorch, a scalar answers to axis 0 and -1.
    counted = tuple(range(ndim)) if axes is None else checks.axes("axis", tuple(axes), max(ndim, 1))
    return counted if ndim else ()


@planned(writes=["out"], in_place=[("out", "x")])
def forward(
    plan: Plan,
    x: View,
    out: View | None,
    /,
    axes: Axes,
    dtype: DType | None,
    mode: str,
    zero_masked_rows: bool,
    blend: Blend,
) -> View:
    formula = Formula(log=mode == "log", subtracts_peak=mode != "fast", blends=blend != checks.NO_BLEND)
    out = _result(plan, x, out, dtype)
    _solve(plan, [x, out], reduced_axes(axes, x.ndim), formula, zero_masked_rows, blend)
    return out


@planned(writes=["out"], in_place=[("out", "y"), ("out", "dy")])
def backward(
    plan: Plan, y: View, dy: View, out: View | None, /, axes: Axes, dtype: DType | None, log: bool, blend: Blend
) -> View:
    checks.shape("dy", dy, y.shape)
    formula = Formula(backward=True, log=log, blends=blend != checks.NO_BLEND)
    out = _result(plan, y, out, dtype)
    _solve(plan, [y, dy, out], reduced_axes(axes, y.ndim), formula, False, blend)
    return out


def _result(plan: Plan, x: View, out: View | None, dtype: DType | None) -> View:
    checks.shape("out", out, x.shape)
    if dtype is not None:
        checks.dtype("out", out, dtype)
    return out or plan.empty_like(x, dtype)


def _solve(
    plan: Plan, views: list[View], axes: tuple[int, ...], formula: Formula, zero_masked_rows: bool, blend: Blend
) -> None:
    *inputs, out = views
    if out.size == 0:
        return
    plan.compute_in(*(view.dtype for view in views))
    problem = Problem.of(views, axes, memory_order(out.shape, out.strides), formula, zero_masked_rows, blend)
    if max(problem.outer, problem.along) > MOST_AXES:
        order = sorted(range(out.ndim), key=lambda axis: axis in axes)
        staged = copy_of(plan, out, order) if blend[1] else plan.empty(out.shape, out.dtype, order)
        _solve(plan, [*(copy_of(plan, view, order) for view in inputs), staged], axes, formula, zero_masked_rows, blend)
        copy(plan, out, staged)
    else:
        plan.back_end(__package__).solve(plan, problem)
