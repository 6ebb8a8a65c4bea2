"""Softmax's planners: they check the arrays, bring them to a `Problem`, and hand that to the back end.

`forward` and `backward` serve whole rows. For rows that are split over several devices, the two passes are planners of
their own: `summarise_shard` and `finish_shard`, between which the devices exchange their summaries.
"""

import math

from eaves.ops.softmax.problem import Options, Problem
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of, fill
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View, memory_order

_MOST_AXES = 4
"""A kernel takes this many axes that count rows, and as many along a row."""


@planned(writes=["out"], in_place=[("out", "x")])
def forward(
    plan: Plan, x: View, out: View | None, /, dtype: DType | None, options: Options, out_scale: float, accumulate: float
) -> View:
    out = _result(plan, x, out, dtype)
    _solve(plan, x, None, out, options, out_scale, accumulate)
    return out


@planned(writes=["out"], in_place=[("out", "y"), ("out", "dy")])
def backward(
    plan: Plan,
    y: View,
    dy: View,
    out: View | None,
    /,
    dtype: DType | None,
    options: Options,
    out_scale: float,
    accumulate: float,
) -> View:
    checks.shape("dy", dy, y.shape)
    out = _result(plan, y, out, dtype)
    _solve(plan, y, dy, out, options, out_scale, accumulate)
    return out


def _result(plan: Plan, x: View, out: View | None, dtype: DType | None) -> View:
    checks.shape("out", out, x.shape)
    if dtype is not None:
        checks.dtype("out", out, dtype)
    return out or plan.empty_like(x, dtype)


def _solve(
    plan: Plan, x: View, dy: View | None, out: View, options: Options, out_scale: float, accumulate: float
) -> None:
    axes = options.row_axes(x.ndim)
    if plan.is_outline or out.size == 0:
        return
    plan.compute_in(x.dtype, (dy or x).dtype, out.dtype)
    problem = Problem.of(x, dy, out, options, memory_order(out.shape, out.strides), (out_scale, accumulate))
    if max(problem.outer, problem.along) <= _MOST_AXES:
        plan.back_end(__package__).solve(plan, problem)
        return
    order = sorted(range(out.ndim), key=lambda axis: axis in axes)
    staged = copy_of(plan, out, order) if accumulate else plan.empty(out.shape, out.dtype, order)
    _solve(plan, copy_of(plan, x, order), dy and copy_of(plan, dy, order), staged, options, out_scale, accumulate)
    copy(plan, out, staged)


@planned()
def summarise_shard(plan: Plan, x: View, dy: View | None, /, dtype: DType, options: Options) -> View:
    """Each row's maximum and total, as `(rows, 1, 2)`. With `dy`, this is backward and `x` is the forward result.

    Shards may differ in layout, so rows are numbered in the order of the axes, and not in that of memory.
    """
    plan.compute_in(x.dtype, dtype)
    if x.size:
        x, dy = _shard_inputs(plan, x, dy)
        # The first pass writes no results, so x can stand in for the output.
        return plan.back_end(__package__).summarise(plan, Problem.of(x, dy, x, options, range(x.ndim)))
    axes = options.row_axes(x.ndim)
    summaries = plan.empty((math.prod(n for axis, n in enumerate(x.shape) if axis not in axes), 1, 2), plan.real)
    fill(plan, summaries.select(2, 0), -math.inf)
    fill(plan, summaries.select(2, 1), 0)
    return summaries


@planned()
def finish_shard(plan: Plan, x: View, dy: View | None, summaries: View, /, dtype: DType, options: Options) -> View:
    """This shard's result, from the summaries of all shards: `(shards, rows, 1, 2)`."""
    plan.compute_in(x.dtype, dtype)
    out = plan.empty_like(x, dtype)
    if x.size:
        source, dy = _shard_inputs(plan, x, dy)
        staged = out if source is x else plan.empty_like(source, dtype)
        problem = Problem.of(source, dy, staged, options, range(x.ndim))
        plan.back_end(__package__).finish(plan, problem, summaries.select(2, 0).permute((1, 0, 2)))
        if staged is not out:
            copy(plan, out, staged)
    return out


def _shard_inputs(plan: Plan, x: View, dy: View | None) -> tuple[View, View | None]:
    """The inputs, or contiguous copies where they may have more axes than a kernel takes."""
    if x.ndim <= _MOST_AXES + 1 or (x.is_contiguous and (dy or x).is_contiguous):
        return x, dy
    return copy_of(plan, x, range(x.ndim)), dy and copy_of(plan, dy, range(x.ndim))
