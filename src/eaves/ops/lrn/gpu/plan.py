"""Launches LRN's GPU kernels: `tiles` or `slide` if registers hold the window, and else `axis_pass` for each pass."""

import math
from dataclasses import replace

from eaves.ops.lrn.gpu.geometry import BLOCK_THREADS, choose_strip, min_blocks, tile_axes
from eaves.ops.lrn.problem import Pass, Problem, Stage
from eaves.runtime.dtypes import float32
from eaves.runtime.gpu.geometry import WARP, kernel_beside, with_strides
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import ceil_div

TILES, SLIDE, AXIS_PASS = (kernel_beside(__file__, name) for name in ("tiles", "slide", "axis_pass"))

_LONGEST_HELD = 31
"""The longest window along one or two axes that a thread has the float32 registers for."""
_SHORTEST_ROW = 16
"""A row of fewer elements does not fill its sectors."""
_LONGEST_RUN = 8
"""The most neighbours that a thread of `axis_pass` takes."""


def launch_fused(plan: Plan, problem: Problem) -> bool:
    """Launch the whole problem as one kernel, and say whether its window and the device's blocks allowed that."""
    window = problem.window
    if not (window.is_small or (window.size <= _LONGEST_HELD and len(window.axes) <= 2 and plan.real == float32)):
        return False
    problem, strip_axis = _with_strip_axis(problem)
    strip = choose_strip(plan, problem, strip_axis)
    if strip.slides and strip_axis == 0:
        problem, strip = _with_leading_axis(problem), strip._replace(axis=1)
    axes = tile_axes(problem, strip, plan.target)
    if axes is None:
        return False
    tiles, block_shape, steps, halos = zip(*axes, strict=True)
    # Other OpenCL devices compile slowly, so every shape shares one block size there.
    threads = WARP * ceil_div(math.prod(block_shape), WARP) if plan.target.arch else strip.most_threads
    plan.launch(
        SLIDE if strip.slides else TILES,
        Grid(math.prod(tiles), threads, min_blocks=min_blocks(plan.target, threads, strip.registers)),
        {
            "BACKWARD": problem.is_backward,
            "KEEPS_SCALE": problem.scale is not None,
            "QUARTERS": problem.formula.quarters,
            "BEFORE": problem.window.before,
            "AFTER": problem.window.after,
            "AXES": len(problem.shape),
            "WINDOWED": sum(1 << axis for axis in problem.window.axes),
            "STRIP_AXIS": strip.axis,
            "ROWS": strip.rows,
            "VEC": strip.vec,
            "DISTANCE": math.prod(block_shape[max(problem.window.axes) + 1 :]) if strip.regroups else 0,
        },
        **with_strides(problem.named),
        **problem.formula.scalars,
        shape=problem.shape,
        tiles=tiles,
        tile_inverses=tuple(map(_inverse, tiles)),
        threads=block_shape,
        thread_inverses=tuple(map(_inverse, block_shape)),
        steps=steps,
        halos=halos,
    )
    return True


def launch_pass(plan: Plan, each: Pass) -> None:
    run, runs = min(_LONGEST_RUN, each.window.size + 1), list(each.source.shape)
    length = runs[each.axis]
    runs[each.axis] = ceil_div(length, run)
    threads = min(BLOCK_THREADS, plan.target.max_threads)
    plan.launch(
        AXIS_PASS,
        Grid(ceil_div(math.prod(runs), threads), threads),
        {
            "STAGE": each.stage.value,
            "SQUARES": each.squares,
            "KEEPS_SCALE": each.stage == Stage.RESULT and each.extra is not None,
            "QUARTERS": each.formula.quarters,
            "AXES": len(runs),
            "AXIS": each.axis,
            "RUN": run,
        },
        **with_strides(each.named),
        **each.formula.scalars,
        runs=tuple(runs),
        length=length,
        before=each.window.before,
        after=each.window.after,
    )


def _with_strip_axis(problem: Problem) -> tuple[Problem, int]:
    """Strips run along the window's slowest axis. If its rows are too short, they run along the axis outside it."""
    shape, axes = problem.shape, problem.window.axes
    slowest = axes[0] if axes else len(shape) - 1
    row = math.prod(shape[slowest + 1 :])
    if row >= _SHORTEST_ROW or (len(axes) > 1 and row * shape[slowest] > BLOCK_THREADS):
        return problem, slowest
    if slowest > 0 or len(shape) == MOST_DIMS:
        return problem, max(slowest - 1, 0)
    return _with_leading_axis(problem), 0


def _with_leading_axis(problem: Problem) -> Problem:
    window = replace(problem.window, axes=tuple(axis + 1 for axis in problem.window.axes))
    return replace(problem.with_views(lambda view: view.unsqueeze(0)), window=window)


def _inverse(divisor: int) -> int:
    """A shift and a multiplier in one word: `n * multiplier >> shift` is `n // divisor` for all n below 2**31."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | ceil_div(1 << shift, divisor)
