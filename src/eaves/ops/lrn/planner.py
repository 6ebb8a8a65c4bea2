"""From arrays and options to a problem, and on to the back end.

A small window takes one kernel. A large one takes a pass over memory for each of its axes, and two in backward.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, groupby

from eaves.ops.lrn.problem import Options, Pass, Problem, Stage, interpret
from eaves.runtime import checks
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import DType, compute_type
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View, memory_order, merge_axes


# Neither works in place, since a tile reads the edges of its neighbours: the runtime copies an input that `out` meets.
@planned(writes=["out"])
def forward(
    plan: Plan, x: View, out: View | None, /, options: Options, dtype: DType | None, return_scale: bool
) -> tuple[View, View | None]:
    checks.shape("out", out, x.shape)
    out = out or plan.empty_like(x, dtype)
    scale = plan.empty_like(x, compute_type(x.dtype)) if return_scale else None
    _solve(plan, Problem(x, None, out, scale, *interpret(options, x.ndim)))
    return out, scale


@planned(writes=["out"])
def backward(plan: Plan, x: View, dy: View, out: View | None, /, options: Options) -> View:
    checks.shape("dy", dy, x.shape)
    checks.shape("out", out, x.shape)
    out = out or plan.empty_like(x)
    _solve(plan, Problem(x, dy, out, None, *interpret(options, x.ndim)))
    return out


def canonical(problem: Problem) -> Problem:
    """Sort the axes as they lie in `out`, merge those that the window does not run along, and cut it to the data."""
    shape, window = problem.shape, problem.window
    window = window.within(max(shape[axis] for axis in window.axes))
    windowed = window.axes if window.size > 1 else ()
    order = [axis for axis in memory_order(shape, problem.out.strides) if shape[axis] > 1]
    groups = [list(run) for _, run in groupby(order, lambda axis: axis if axis in windowed else None)] or [[0]]
    merged, counts = merge_axes(problem.views, *groups)
    axes = tuple(stop - 1 for group, stop in zip(groups, accumulate(counts), strict=True) if group[0] in windowed)
    problem = problem.with_merged(merged)
    return replace(problem, window=replace(window, axes=axes))


def _solve(plan: Plan, problem: Problem) -> None:
    if plan.is_outline or problem.out.size == 0:
        return
    plan.compute_in(*(view.dtype for view in problem.views))
    merged = canonical(problem)
    if merged.x.ndim > MOST_DIMS:
        _solve_on_copies(plan, problem)
        return
    back_end = plan.back_end(__package__)
    if not back_end.launch_fused(plan, merged):
        for each in _passes(plan, merged):
            back_end.launch_pass(plan, each)


def _passes(plan: Plan, problem: Problem) -> Iterator[Pass]:
    """The passes for a window that no single kernel takes. Each reads what the one before wrote."""
    x, scratch = problem.x, list[View]()

    def scratch_other_than(busy: View) -> View:
        if all(view == busy for view in scratch):
            scratch.append(plan.empty(x.shape, plan.real))
        return next(view for view in scratch if view != busy)

    direct = plan.empty(x.shape, plan.real) if problem.is_backward else None
    operands: dict[Stage, dict[str, View | None]] = {
        Stage.SUMS: {},
        Stage.RESULT: {"x": x, "extra": problem.scale},
        Stage.TERMS: {"x": x, "dy": problem.dy, "extra": direct},
        Stage.GRADIENT: {"x": x, "dy": direct},
    }
    window, source = problem.window, x
    for last_stage in (Stage.TERMS, Stage.GRADIENT) if problem.is_backward else (Stage.RESULT,):
        for axis in window.axes:
            stage = last_stage if axis == window.axes[-1] else Stage.SUMS
            out = problem.out if stage in (Stage.RESULT, Stage.GRADIENT) else scratch_other_than(source)
            yield Pass(
                stage=stage,
                axis=axis,
                window=window.within(x.shape[axis]),
                formula=problem.formula,
                squares=source is x,
                source=source,
                out=out,
                **operands[stage],
            )
            source = out
        window = window.mirrored()


def _solve_on_copies(plan: Plan, problem: Problem) -> None:
    """Views with more gaps than a kernel has axes go through gapless copies."""
    order, results = memory_order(problem.shape, problem.out.strides), (problem.out, problem.scale)

    def gapless(view: View) -> View:
        if view.permute(order).is_contiguous:
            return view
        return plan.empty(view.shape, view.dtype, order) if view in results else copy_of(plan, view, order)

    staged = problem.with_views(gapless)
    _solve(plan, staged)
    for result, stand_in in zip(results, (staged.out, staged.scale), strict=True):
        if result and stand_in and result != stand_in:
            copy(plan, result, stand_in)
