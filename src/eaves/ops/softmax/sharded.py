"""The two passes as calls of their own, for rows that are split over several devices.

Shards may differ in layout, so rows are numbered in the order of the axes, not of memory.
"""

import math

from eaves.ops.softmax.planner import MOST_AXES
from eaves.ops.softmax.problem import Formula, Problem
from eaves.runtime.copy import copy, copy_of, fill
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View


@planned()
def summarise(plan: Plan, x: View, dy: View | None, /, axis: int, log: bool) -> View:
    """Each row's peak and total, as `(rows, 1, 2)`. With `dy`, this is backward and `x` is the forward result."""
    plan.compute_in(x.dtype)
    if x.size:
        # The first pass writes nothing, so x can stand in for the output.
        inputs = _inputs(plan, x, dy)
        return plan.back_end(__package__).summarise(plan, _problem([*inputs, inputs[0]], axis, log))
    summaries = plan.empty((math.prod(x.shape[:axis] + x.shape[axis + 1 :]), 1, 2), plan.real)
    fill(plan, summaries.select(2, 0), -math.inf)
    fill(plan, summaries.select(2, 1), 0)
    return summaries


@planned()
def finish(plan: Plan, x: View, dy: View | None, summaries: View, /, axis: int, log: bool) -> View:
    """This shard's result, from the summaries of all shards: `(shards, rows, 1, 2)`."""
    plan.compute_in(x.dtype)
    out = plan.empty_like(x)
    if x.size:
        inputs = _inputs(plan, x, dy)
        staged = out if inputs[0] is x else plan.empty_like(inputs[0])
        plan.back_end(__package__).finish(
            plan, _problem([*inputs, staged], axis, log), summaries.select(2, 0).permute((1, 0, 2))
        )
        if staged is not out:
            copy(plan, out, staged)
    return out


def _inputs(plan: Plan, x: View, dy: View | None) -> list[View]:
    views = [x] if dy is None else [x, dy]
    if x.ndim <= MOST_AXES + 1 or all(view.is_contiguous for view in views):
        return views
    return [copy_of(plan, view, range(x.ndim)) for view in views]


def _problem(views: list[View], axis: int, log: bool) -> Problem:
    backward = len(views) == 3
    return Problem.of(views, [axis], range(views[0].ndim), Formula(backward, log, subtracts_peak=not backward))
