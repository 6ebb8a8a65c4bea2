"""Which CPU kernel serves a problem, and how its work is cut into tasks."""

import math
from dataclasses import replace

from eaves.ops.lrn import cpu_kernels as kernels
from eaves.ops.lrn.cpu_windows import PIECE_BYTES, REACH_BYTES
from eaves.ops.lrn.passes import passes
from eaves.ops.lrn.problem import Problem
from eaves.runtime.plan import Plan, Tasks
from eaves.runtime.view import ceil_div, contiguous_strides, merge_axes

# A box's sides along the window's outer axes, by how many of those there are.
_SIDES = ((), (64,), (64, 12), (32, 4, 4))
_ARITHMETIC = 2
"""A window and a power take about as long as moving this many times their bytes."""


def solve(plan: Plan, problem: Problem) -> None:
    if problem.window.is_small:
        # The longest line that will do. The last axis alone always does.
        next(outer for outer in range(len(problem.shape)) if _tiles(plan, problem, outer))
    else:
        _sweeps(plan, problem)


def _tiles(plan: Plan, problem: Problem, outer: int) -> bool:
    """With all axes but the first `outer` merged into a line. False if they have gaps, or overfill the buffers."""
    shape, window, itemsize = problem.shape, problem.window, plan.real.itemsize
    merged, counts = merge_axes(problem.views, *([axis] for axis in range(outer)), range(outer, len(shape)))
    hidden = [axis for axis in window.axes if axis >= outer]
    steps = tuple(contiguous_strides(shape)[axis] for axis in hidden)
    reach = (window.size - 1) * sum(steps)
    axes = tuple(axis for axis in window.axes if axis < outer)
    sides = {axis: _even_share(shape[axis], most) for axis, most in zip(axes, _SIDES[len(axes)], strict=True)}

    longest = PIECE_BYTES // itemsize
    if problem.is_backward and axes:
        lines = window.size * math.prod(sides[axis] + window.size - 1 for axis in axes[1:])
        most_pitch = _whole(kernels.RING_BYTES // itemsize // lines, plan.lanes)
        longest = min(longest, _whole(most_pitch - reach, plan.lanes))
    if counts[-1] > 1 or reach * itemsize > REACH_BYTES or longest < reach:
        return False

    problem = problem.with_views(dict(zip(problem.views, merged, strict=True)).__getitem__)
    piece = _whole(_even_share(problem.shape[-1], longest) + plan.lanes - 1, plan.lanes)
    box = (*(sides.get(axis, 1) for axis in range(outer)), piece)
    plan.launch(
        kernels.tiles,
        Tasks(math.prod(map(ceil_div, problem.shape, box)), _ARITHMETIC * sum(view.nbytes for view in merged)),
        {
            "window": replace(window, axes=axes),
            "quarters": problem.formula.quarters,
            "streams": plan.streams(problem.out.nbytes, piece * problem.out.itemsize),
        },
        **problem.named,
        box=box,
        steps=steps,
        periods=tuple(step * shape[axis] for step, axis in zip(steps, hidden, strict=True)),
        pitch=_whole(piece + reach + plan.lanes - 1, plan.lanes),
        **problem.formula.scalars,
    )
    return True


def _sweeps(plan: Plan, problem: Problem) -> None:
    *outer, width = problem.shape
    tasks = math.prod(outer) * ceil_div(width, kernels.SWEPT_PIECE)
    for each in passes(plan, problem):
        plan.launch(
            kernels.sweep,
            Tasks(tasks, problem.x.nbytes * each.window.size),
            {"stage": each.stage, "axis": each.axis, "squares": each.squares, "quarters": problem.formula.quarters},
            **each.named,
            before=each.window.before,
            after=each.window.after,
            **problem.formula.scalars,
        )


def _even_share(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, most))


def _whole(count: int, lanes: int) -> int:
    """Round down to whole vectors."""
    return count // lanes * lanes
