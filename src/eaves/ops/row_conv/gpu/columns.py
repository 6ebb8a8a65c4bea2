"""The geometry of slide.cl and long_filter.cl, whose neighbouring threads take neighbouring channels."""

from typing import NamedTuple

from eaves.ops.row_conv.gpu.arguments import BLOCK_SIZE, Rows, Tiling, flags, grid_of, inputs
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Targets
from eaves.runtime.dtypes import float32
from eaves.runtime.gpu.geometry import WARP, kernel_beside, resident_blocks, widest_vector
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

SLIDE, SLIDE_BACKWARD = (kernel_beside(__file__, name) for name in ("slide", "slide_backward"))
LONG_FILTER = kernel_beside(__file__, "long_filter")

_ADDRESSING_REGISTERS = 56
"""A thread needs these for its addresses and its cursor."""
_LONGEST_TILE = 8192
_SECTOR_BYTES = 32
_LONGEST_RUN = 256
"""At most this many terms are added one after another."""


class Column(NamedTuple):
    """What a thread of the sliding kernels takes: `vec` channels, `rows` at a time."""

    vec: int
    rows: int
    min_blocks: int
    tile: int = _LONGEST_TILE
    """The most rows that the thread reads."""
    prefetches: bool = True
    is_transposed: bool = False
    """Whether the arrays hold time fastest: see strips.cl."""

    @property
    def constants(self) -> dict[str, int | str]:
        return {
            "VEC": self.vec,
            "ROWS": self.rows,
            "TRANSPOSED": self.is_transposed,
            "PREFETCHES": self.prefetches,
        }

    def across(self, width: int) -> int:
        """How many threads cover the channels."""
        return ceil_div(width, WARP) * WARP if self.is_transposed else width // self.vec

    def grid(self, plan: Plan, threads: int) -> Grid:
        if not self.is_transposed:
            return grid_of(plan, threads, self.min_blocks)
        return Grid(threads // WARP, WARP, min_blocks=min(self.min_blocks * BLOCK_SIZE // WARP, plan.target.sm_blocks))


def slide(plan: Plan, problem: Problem, out: View, accumulate: float, *, is_transposed: bool = False) -> None:
    views = [problem.x, problem.state, out]
    column = _column(plan, problem, problem.context, 2, views, False, accumulate != 0, is_transposed)
    rows, across = problem.sequences.rows, column.across(problem.width)
    tile_rows = _tile_rows(plan, problem, column, rows, across, problem.context - 1, rows)
    plan.launch(
        SLIDE,
        column.grid(plan, _tiles(problem, rows, tile_rows) * across),
        flags(problem, accumulate) | column.constants | {"TAPS": problem.context},
        **inputs(problem, out=out),
        tiling=Tiling(0, rows, tile_rows, problem.width, across),
        links=problem.links,
        lookback=problem.lookback,
        dilation=problem.dilation,
        accumulate=accumulate,
    )


def slide_backward(
    plan: Plan,
    problem: Problem,
    dy: View,
    targets: Targets,
    rows: Rows,
    *,
    accumulate: float = 0.0,
    earlier: View | None = None,
    scratch_share: float = SCRATCH_SHARE,
    is_transposed: bool = False,
) -> View | None:
    """Returns the partial sums, if any are wanted. They go on from the `earlier` ones."""
    is_stacked = targets.wants_sums and not problem.is_short
    taps = problem.stack_taps if targets.wants_sums else problem.context
    stack, width = ceil_div(problem.context, taps), problem.width
    reads_x = targets.wants_sums or bool(problem.activation)
    # For each tap, a thread may hold a row of x, a sum for dweight, an unfinished dx, and the weight.
    held = reads_x + targets.wants_sums + targets.wants_rows + (targets.wants_rows or bool(problem.activation))
    x, state = (problem.x, problem.state) if reads_x else (None, None)
    views = [dy, x, state, targets.dx, targets.dstate]
    column = _column(plan, problem, taps, held, views, targets.wants_sums, accumulate != 0, is_transposed)
    vectors = column.across(width)
    across = min(vectors, WARP) if is_stacked else vectors
    threads = ceil_div(vectors, across) * across * stack

    most_tiles = rows.size or 1
    if earlier:
        most_tiles = earlier.shape[0]
    elif targets.wants_sums:
        most_tiles = problem.most_tiles(scratch_share, stack * (taps + 1) * plan.real.itemsize)
    tile_rows = _tile_rows(plan, problem, column, rows.size, threads, taps - 1 if targets.wants_rows else 0, most_tiles)
    tiles = _tiles(problem, rows.size, tile_rows)
    partials = earlier or (plan.empty((tiles, stack, taps + 1, width), plan.real) if targets.wants_sums else None)
    constants = column.constants | {"TAPS": taps, "STACKED": is_stacked}
    plan.launch(
        SLIDE_BACKWARD,
        column.grid(plan, tiles * threads),
        flags(problem, accumulate, targets) | constants,
        **inputs(problem, dy=dy, dx=targets.dx, dstate=targets.dstate),
        partials=partials,
        levels=problem.levels,
        tiling=Tiling(rows.start, rows.stop, tile_rows, width, across, stack),
        links=problem.links,
        lookback=problem.lookback,
        dilation=problem.dilation,
        accumulate=accumulate,
        resumes=earlier is not None,
    )
    return partials


def long_filter(
    plan: Plan,
    problem: Problem,
    rows: Rows,
    accumulate: float,
    *,
    out: View | None,
    dstate: View | None = None,
    dy: View | None = None,
) -> None:
    block_rows, taps = (32, 16) if plan.real == float32 else (16, 8)
    across, stack = min(problem.width, WARP), 4
    tile_rows = min(block_rows, _phase_length(problem)) * problem.dilation
    stacks = ceil_div(_tiles(problem, rows.size, tile_rows), stack)
    run = _LONGEST_RUN // 2 if problem.context > _LONGEST_RUN else 0
    constants = {
        "ROWS": block_rows,
        "TAPS": taps,
        "RUN": run,
        "GIVES_DZ": dy is not None,
        "GIVES_DSTATE": dstate is not None,
    }
    min_blocks = resident_blocks(plan.target, BLOCK_SIZE, registers=168 if run or problem.is_dilated else 128)
    plan.launch(
        LONG_FILTER,
        grid_of(plan, stacks * ceil_div(problem.width, across) * stack * across, min_blocks),
        flags(problem, accumulate) | constants,
        **inputs(problem, dy=dy, out=out, dstate=dstate),
        tiling=Tiling(rows.start, rows.stop, tile_rows, problem.width, across, stack),
        context=problem.context,
        lookback=problem.lookback,
        dilation=problem.dilation,
        accumulate=accumulate,
    )


def _column(
    plan: Plan,
    problem: Problem,
    taps: int,
    held: int,
    views: list[View | None],
    has_sums: bool,
    accumulates: bool,
    is_transposed: bool,
) -> Column:
    """Size a thread that holds `held` reals for each tap and channel."""
    given = [view for view in views if view]
    widest, itemsize, per_channel = widest_vector(given), given[0].itemsize, taps * held * plan.real.itemsize // 4
    vec = 4 if widest >= 4 and per_channel <= 20 else 2 if widest >= 2 and per_channel <= 80 else 1
    # A filter with hardly any halo and no sums runs best in small tiles that follow one another.
    is_light = taps <= 6 and not has_sums
    vec = min(vec, 8 // itemsize) if is_light else vec
    rows = 8 if vec * itemsize >= 8 and not is_light else 16
    if vec * per_channel > 128 and 0 < plan.target.arch < 90:
        rows = 8  # Before Hopper, more rows in flight would spill.
    if is_transposed:
        vec, rows, is_light = 1, WARP, False
    in_flight = rows * max(vec * itemsize // 4, 1) * (2 if held > 2 else 1)
    extras = bool(problem.state or accumulates) * (rows * vec + 8) + bool(problem.links) * (rows + taps + 16 * has_sums)
    registers = vec * per_channel + in_flight + _ADDRESSING_REGISTERS + extras + problem.is_dilated * 8
    min_blocks = resident_blocks(plan.target, BLOCK_SIZE, registers=min(registers, 255))
    if is_transposed:
        return Column(vec, rows, min_blocks, 4 * WARP, is_transposed=True)
    if problem.width * itemsize % _SECTOR_BYTES and not is_light:
        # Neighbouring warps share sectors. In long tiles they would drift apart, and L2 would evict those half written.
        return Column(vec, rows, min_blocks, max(64, 8 * taps), prefetches=False)
    return Column(vec, rows, min_blocks, 32 if is_light else _LONGEST_TILE)


def _tile_rows(plan: Plan, problem: Problem, column: Column, rows: int, threads: int, halo: int, most: int) -> int:
    """Size at most `most` tiles to fill whole waves. Each has `threads` threads and reads `halo` more rows.

    With a dilation, each phase of a tile counts as one: see phases.cl.
    """
    dilation, slots = problem.dilation, plan.target.units * column.min_blocks * BLOCK_SIZE
    rows, threads, most = ceil_div(rows, dilation), threads * dilation, max(most // dilation, 1)
    waves = ceil_div(ceil_div(rows, _LONGEST_TILE) * threads, slots)
    tile_rows = min(ceil_div(rows, max(slots * waves // threads, 1)), column.tile - halo)
    tile_rows, length = max(tile_rows, ceil_div(rows, most), 1), _phase_length(problem)
    if length < column.rows or (column.is_transposed and 2 * length <= tile_rows):
        # Tiles of whole sequences need no halo.
        return ceil_div(tile_rows, length) * length * dilation
    return (ceil_div(max(tile_rows, halo) + halo, column.rows) * column.rows - halo) * dilation


def _phase_length(problem: Problem) -> int:
    return ceil_div(problem.sequences.mean_length, problem.dilation)


def _tiles(problem: Problem, rows: int, tile_rows: int) -> int:
    """There is a first tile even if there are no rows."""
    return (ceil_div(rows, tile_rows) or 1) * problem.dilation
