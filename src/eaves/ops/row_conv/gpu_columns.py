"""The geometry of the GPU kernels whose neighbouring threads take neighbouring channels. See columns.cl."""

from typing import NamedTuple

from eaves.ops.row_conv.gpu_arguments import GROUP, flags, grid_of, inputs
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Targets
from eaves.runtime.dtypes import float32
from eaves.runtime.gpu.geometry import REGISTERS, WARP, kernel_beside, widest_vector
from eaves.runtime.plan import Plan
from eaves.runtime.view import View, ceil_div

SLIDE, SLIDE_BACKWARD, BLOCKS = (kernel_beside(__file__, name) for name in ("slide", "slide_backward", "blocks"))

_WALKING_REGISTERS = 56
"""What a thread needs for addresses and for finding its way through the sequences."""
_LONGEST_TILE = 8192
_LONGEST_RUN = 256
"""Of terms that are added one after another."""


class Column(NamedTuple):
    """What a thread of the sliding kernels takes: `vec` channels, `rows` at a time."""

    vec: int
    rows: int
    resident: int
    """Groups on one multiprocessor."""
    tile: int = _LONGEST_TILE
    """The most rows that it reads."""


def slide(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    views, has_extras = [problem.x, problem.state, out], bool(problem.state or accumulate)
    column = _column(plan, problem.context, 2, views, has_sums=False, has_extras=has_extras)
    rows, across = problem.sequences.rows, problem.width // column.vec
    tile_rows = _tile_rows(plan, problem, column, rows, across, problem.context - 1, rows)
    plan.launch(
        SLIDE,
        grid_of(plan, ceil_div(rows, tile_rows) * across, column.resident),
        flags(problem, accumulate) | {"VEC": column.vec, "ROWS": column.rows, "TAPS": problem.context},
        **inputs(problem, out=out),
        tiling=(0, rows, tile_rows, problem.width, across, 1),
        lookback=problem.lookback,
        accumulate=accumulate,
    )


def slide_backward(
    plan: Plan,
    problem: Problem,
    dy: View,
    targets: Targets,
    rows: range,
    accumulate: float,
    earlier: View | None = None,
    scratch_share: float = SCRATCH_SHARE,
) -> View | None:
    """Returns the partial sums, if any are wanted. They go on from the `earlier` ones."""
    is_stacked = targets.wants_sums and not problem.is_short
    taps = problem.stack_taps if targets.wants_sums else problem.context
    stack, width = ceil_div(problem.context, taps), problem.width
    reads_x = targets.wants_sums or problem.silu
    # The window of x, the weights' sums, the unfinished dx, and the weights.
    held = reads_x + targets.wants_sums + targets.wants_rows + (targets.wants_rows or problem.silu)
    x, state = (problem.x, problem.state) if reads_x else (None, None)
    views, has_extras = [dy, x, state, targets.dx, targets.dstate], bool(problem.state or accumulate)
    column = _column(plan, taps, held, views, has_sums=targets.wants_sums, has_extras=has_extras)
    vectors = width // column.vec
    across = min(vectors, WARP) if is_stacked else vectors
    threads = ceil_div(vectors, across) * across * stack

    most_tiles = len(rows) or 1
    if earlier:
        most_tiles = earlier.shape[0]
    elif targets.wants_sums:
        most_tiles = problem.most_tiles(scratch_share, stack * (taps + 1) * plan.real.itemsize)
    tile_rows = _tile_rows(plan, problem, column, len(rows), threads, taps - 1 if targets.wants_rows else 0, most_tiles)
    tiles = ceil_div(len(rows), tile_rows) or 1
    partials = earlier or (plan.empty((tiles, stack, taps + 1, width), plan.real) if targets.wants_sums else None)
    constants = {"VEC": column.vec, "ROWS": column.rows, "TAPS": taps, "STACKED": is_stacked}
    plan.launch(
        SLIDE_BACKWARD,
        grid_of(plan, tiles * threads, column.resident),
        flags(problem, accumulate, targets) | constants,
        **inputs(problem, dy=dy, dx=targets.dx, dstate=targets.dstate),
        partials=partials,
        tiling=(rows.start, rows.stop, tile_rows, width, across, stack),
        lookback=problem.lookback,
        accumulate=accumulate,
        resumes=earlier is not None,
    )
    return partials


def blocks(
    plan: Plan,
    problem: Problem,
    rows: range,
    accumulate: float,
    *,
    out: View | None,
    head: View | None = None,
    dy: View | None = None,
) -> None:
    block_rows, taps = (32, 16) if plan.real == float32 else (16, 8)
    across, stack = min(problem.width, WARP), 4
    tile_rows = min(block_rows, problem.sequences.mean_length)
    bands = ceil_div(len(rows), tile_rows * stack) or 1
    run = _LONGEST_RUN // 2 if problem.context > _LONGEST_RUN else 0
    constants = {"ROWS": block_rows, "TAPS": taps, "RUN": run, "SLOPE": dy is not None, "HEAD": head is not None}
    plan.launch(
        BLOCKS,
        grid_of(plan, bands * ceil_div(problem.width, across) * stack * across, 3 if run else 4),
        flags(problem, accumulate) | constants,
        **inputs(problem, dy=dy, out=out, head=head),
        tiling=(rows.start, rows.stop, tile_rows, problem.width, across, stack),
        context=problem.context,
        lookback=problem.lookback,
        accumulate=accumulate,
    )


def _column(plan: Plan, taps: int, held: int, views: list[View | None], *, has_sums: bool, has_extras: bool) -> Column:
    """For a thread that holds `held` reals for every tap of every channel. A state or a blend is an extra."""
    given = [view for view in views if view]
    widest, itemsize, per_channel = widest_vector(given), given[0].itemsize, taps * held * plan.real.itemsize // 4
    vec = 4 if widest >= 4 and per_channel <= 20 else 2 if widest >= 2 and per_channel <= 80 else 1
    # A filter with hardly any halo and no sums streams best in small tiles that follow one another.
    streams = taps <= 6 and not has_sums
    vec = min(vec, 8 // itemsize) if streams else vec
    rows = 8 if vec * itemsize >= 8 and not streams else 16
    in_flight = rows * max(vec * itemsize // 4, 1) * (2 if held > 2 else 1)
    registers = vec * per_channel + in_flight + _WALKING_REGISTERS + has_extras * (rows * vec + 8)
    return Column(vec, rows, max(REGISTERS // (GROUP * registers), 2), 32 if streams else _LONGEST_TILE)


def _tile_rows(plan: Plan, problem: Problem, column: Column, rows: int, threads: int, halo: int, most: int) -> int:
    """For at most `most` tiles of `threads` threads, which read `halo` rows beyond their own. They fill whole waves."""
    slots = plan.target.units * column.resident * GROUP
    waves = ceil_div(ceil_div(rows, _LONGEST_TILE) * threads, slots)
    tile_rows = min(ceil_div(rows, max(slots * waves // threads, 1)), column.tile - halo)
    tile_rows, length = max(tile_rows, ceil_div(rows, most), 1), problem.sequences.mean_length
    if length < column.rows:  # As in decoding: each sequence costs a block, and none needs a halo.
        return ceil_div(tile_rows, length) * length
    return ceil_div(max(tile_rows, halo) + halo, column.rows) * column.rows - halo
