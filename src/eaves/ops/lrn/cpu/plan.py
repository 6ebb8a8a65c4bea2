"""Which CPU kernel serves a problem, and how its work is cut into tasks."""

import math
from dataclasses import replace

from eaves.ops.lrn.cpu import kernels
from eaves.ops.lrn.cpu.runs import LONGEST_RUN
from eaves.ops.lrn.cpu.windows import PIECE_BYTES, REACH_BYTES
from eaves.ops.lrn.problem import Pass, Problem
from eaves.runtime.plan import Plan, Tasks
from eaves.runtime.view import ceil_div, contiguous_strides, merge_axes

_TILE_SIDES = {0: (), 1: (64,), 2: (64, 12), 3: (32, 4, 4)}
"""A tile's longest sides along the window's outer axes, by how many of those there are."""
_ARITHMETIC_COST = 2
"""A window and a power take about as long as moving this many times their bytes."""
_PASS_COST = 16
"""A pass of a large window takes about as long as moving its source this many times."""
_PASS_PIECE = 512


def launch_fused(plan: Plan, problem: Problem) -> bool:
    """Launch the whole problem as one kernel, and say whether its window allowed that."""
    # The longest line that fits is best. The last axis alone always fits.
    return problem.window.is_small and any(_launch_tiles(plan, problem, outer) for outer in range(len(problem.shape)))


def launch_pass(plan: Plan, each: Pass) -> None:
    shape = each.source.shape
    is_along_line = each.axis == len(shape) - 1
    # The first window of a run must reach the last.
    run = min(each.window.size // (plan.lanes if is_along_line else 1) + 1, LONGEST_RUN)
    piece = run * plan.lanes * ceil_div(_PASS_PIECE, run * plan.lanes) if is_along_line else _PASS_PIECE
    tile_shape = (*(run if axis == each.axis else 1 for axis in range(len(shape) - 1)), piece)
    plan.launch(
        kernels.axis_pass,
        Tasks(math.prod(map(ceil_div, shape, tile_shape)), _PASS_COST * each.source.nbytes),
        {"stage": each.stage.value, "axis": each.axis, "squares": each.squares, "quarters": each.formula.quarters},
        **each.named,
        before=each.window.before,
        after=each.window.after,
        tile_shape=tile_shape,
        run=run,
        **each.formula.scalars,
    )


def _launch_tiles(plan: Plan, problem: Problem, outer: int) -> bool:
    """Merge all axes but the first `outer` into a line, and launch. It fails if they have gaps or overfill a buffer."""
    shape, window, itemsize = problem.shape, problem.window, plan.real.itemsize
    merged, counts = merge_axes(problem.views, *([axis] for axis in range(outer)), range(outer, len(shape)))
    inner = [axis for axis in window.axes if axis >= outer]
    steps = tuple(contiguous_strides(shape)[axis] for axis in inner)
    reach = (window.size - 1) * sum(steps)
    axes = tuple(axis for axis in window.axes if axis < outer)
    sides = {axis: _even_share(shape[axis], most) for axis, most in zip(axes, _TILE_SIDES[len(axes)], strict=True)}

    longest = PIECE_BYTES // itemsize
    if problem.is_backward and axes:
        lines = window.size * math.prod(sides[axis] + window.size - 1 for axis in axes[1:])
        most_pitch = _round_down(kernels.RING_BYTES // itemsize // lines, plan.lanes)
        longest = min(longest, _round_down(most_pitch - reach, plan.lanes))
    if counts[-1] > 1 or reach * itemsize > REACH_BYTES or longest < reach:
        return False

    problem = problem.with_merged(merged)
    piece = _round_down(_even_share(problem.shape[-1], longest) + plan.lanes - 1, plan.lanes)
    tile_shape = (*(sides.get(axis, 1) for axis in range(outer)), piece)
    plan.launch(
        kernels.tiles,
        Tasks(
            math.prod(map(ceil_div, problem.shape, tile_shape)), _ARITHMETIC_COST * sum(view.nbytes for view in merged)
        ),
        {
            "window": replace(window, axes=axes),
            "quarters": problem.formula.quarters,
            "nontemporal": plan.bypasses_cache_by_rows(problem.out, piece),
        },
        **problem.named,
        tile_shape=tile_shape,
        steps=steps,
        periods=tuple(step * shape[axis] for step, axis in zip(steps, inner, strict=True)),
        pitch=_round_down(piece + reach + plan.lanes - 1, plan.lanes),
        **problem.formula.scalars,
    )
    return True


def _even_share(length: int, most: int) -> int:
    """The size of the parts when `length` is cut evenly into as few as possible, each of at most `most`."""
    return ceil_div(length, ceil_div(length, most))


def _round_down(count: int, lanes: int) -> int:
    return count // lanes * lanes
