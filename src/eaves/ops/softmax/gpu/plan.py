"""Choose softmax's GPU kernel, and how its threads share the rows.

A row that fits in the registers of a team, a block or a cluster is read once. A longer one is cut into parts and read
twice: one launch summarises each part, and another finishes it.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

from eaves.ops.softmax.problem import Problem
from eaves.runtime.copy import gapless
from eaves.runtime.gpu.geometry import (
    VECTOR_BYTES,
    VECTOR_WIDTHS,
    WARP,
    are_in_step,
    kernel_beside,
    most_lanes,
    resident_blocks,
    widest_vector,
)
from eaves.runtime.plan import Argument, Grid, Plan, Target
from eaves.runtime.view import View, ceil_div, next_power_of_two

ROWS, SHORT_ROWS, COLUMNS, MERGE = (
    kernel_beside(__file__, name) for name in ("rows", "short_rows", "columns", "merge")
)
WHOLE, SUMMARISE, FINISH = range(3)

_BLOCK = 256
_SHORT_ROW = 64
# These pairs of a block's threads and the vectors that each holds are tried in turn. Small blocks come first, because
# one of them can load while its neighbours compute.
_LONG_ROWS = ((256, 8), (256, 16), (512, 16))
_MOST_ACROSS = 64
_ITEMS = {16: 10, 8: 16, 4: 32, 2: 24}
"""The most vectors that a thread holds of its columns, by their bytes."""
_SPREAD_LANES, _SPREAD_ITEMS = 8, 6
_WIDEST_SPREAD = 24
"""The most classes for which lanes lie apart, as spread.cl has it. More give a thread enough to do without that."""
_SHORTEST_SPREAD_LINE = 4096
"""The last tile of each plane is partly idle, which costs a smaller plane too much."""


class Tiling(NamedTuple):
    """How threads share a row: `team` of them hold `items` vectors each, in each of its parts."""

    team: int
    items: int
    threads: int
    cluster: int = 1
    min_blocks: int = 1


class _Kernel(NamedTuple):
    """A kernel that is set up for one problem, and can be launched in any phase."""

    launch: Callable[[int, View | None], None]
    """`launch` takes the phase and the summaries."""
    parts: int
    """How many summaries it makes of each row."""
    most_summaries: int
    """How many of them it can merge as it finishes a row."""


def solve(plan: Plan, problem: Problem) -> None:
    vec = most_lanes(problem.views)
    is_short = problem.width < _SHORT_ROW and problem.width % vec != 0 and not problem.formula.blends
    if is_short and problem.is_packed and all(view.misalignment(vec) == 0 for view in problem.views):
        return _short_rows(plan, problem, vec)
    kernel = _kernel_for(plan, problem, plan.target)
    if kernel.parts == 1:
        return kernel.launch(WHOLE, None)
    return kernel.launch(FINISH, _merge(plan, problem, _summarise(plan, problem, kernel), kernel.most_summaries))


def summarise(plan: Plan, problem: Problem) -> View:
    """Plan the first pass alone. It gives `(rows, 1, 2)`: each row's maximum and total."""
    kernel = _kernel_for(plan, problem, replace(plan.target, max_cluster=1))
    return _merge(plan, problem, _summarise(plan, problem, kernel), 1)


def finish(plan: Plan, problem: Problem, summaries: View) -> None:
    """Plan the second pass alone, from `(rows, any, 2)` summaries that together cover each row."""
    kernel = _kernel_for(plan, problem, replace(plan.target, max_cluster=1))
    summaries = gapless(plan, summaries)
    kernel.launch(FINISH, _merge(plan, problem, summaries, kernel.most_summaries))


def _kernel_for(plan: Plan, problem: Problem, target: Target) -> _Kernel:
    return (_columns if problem.is_columns else _rows)(plan, problem, target)


def _summarise(plan: Plan, problem: Problem, kernel: _Kernel) -> View:
    summaries = plan.empty((problem.rows, kernel.parts, 2), plan.real)
    kernel.launch(SUMMARISE, summaries)
    return summaries


def tile_rows(vectors: int, inputs: int, target: Target) -> Tiling:
    """Tile rows of this many vectors. If the tiling does not cover a row, the row is split."""
    block = min(_BLOCK, target.max_threads)
    if vectors <= 4 * block:
        # Two threads side by side, at the least, cover whole 32-byte sectors with each load.
        team = min(next_power_of_two(max(ceil_div(vectors, 4 if vectors > 16 else 2), min(vectors, 2))), block)
        return Tiling(team, _bucket(ceil_div(vectors, team), (1, 2, 3, 4)), max(team, min(128, block)))
    for threads, held in _LONG_ROWS:
        cluster = next_power_of_two(ceil_div(vectors, threads * min(held // inputs, 8)))
        if threads <= target.max_threads and cluster <= target.max_cluster:
            items = _bucket(ceil_div(vectors, threads * cluster), (3, 4, 5, 6, 7, 8))
            # Each vector takes four registers, and the rest of the kernel about 24.
            min_blocks = resident_blocks(target, threads, registers=max(4 * items * inputs + 24, 64))
            return Tiling(threads, items, threads, cluster, min_blocks)
    return Tiling(block, 4, block)


def _rows(plan: Plan, problem: Problem, target: Target) -> _Kernel:
    outer, views, widest = problem.outer, problem.views, most_lanes(problem.views)
    vec = next(n for n in VECTOR_WIDTHS if n == 1 or (n <= widest and problem.has_unit_rows and are_in_step(views, n)))
    vectors = max(problem.width // vec, 1)
    tiling = tile_rows(vectors, len(views) - 1, target)
    parts = ceil_div(vectors, tiling.team * tiling.items * tiling.cluster)
    blocks = ceil_div(problem.rows, tiling.threads // tiling.team) * tiling.cluster * parts
    constants = {
        "VEC": vec,
        "TEAM": tiling.team,
        "ITEMS": tiling.items,
        "EDGES": 0 if problem.x.has_vectors(vec) else ceil_div(2 * (vec - 1), tiling.team),
        "OUTER": outer,
        "ALONG": 0 if problem.has_unit_rows else problem.along,
    }
    arguments: dict[str, Argument] = {**_arguments(problem), "along_shape": problem.x.shape[outer:], "parts": parts}
    arguments |= {f"{name}_along": view.strides[outer:] for name, view in _named(problem).items()}

    def launch(phase: int, summaries: View | None) -> None:
        grid = Grid(blocks, tiling.threads, tiling.cluster, tiling.min_blocks, dependent_launch=phase == FINISH)
        count = 0 if summaries is None else summaries.shape[1]
        settings = _formula(problem) | constants | {"PHASE": phase}
        plan.launch(ROWS, grid, settings, **arguments, summaries=summaries, summaries_per_row=count)

    return _Kernel(launch, parts, tiling.threads)


def tile_short_rows(width: int, vec: int, target: Target) -> tuple[Tiling, int]:
    """The tiling, and the rounds that bring a tile to about two vectors for each thread."""
    team = next_power_of_two(ceil_div(width, min(2 * vec, 8)))
    items = _bucket(ceil_div(width, team), (2, 3, 4, 6, 8))
    return Tiling(team, items, min(_BLOCK, target.max_threads, target.shared_bytes // 128)), max(2 * vec // items, 1)


def _short_rows(plan: Plan, problem: Problem, vec: int) -> None:
    tiling, rounds = tile_short_rows(problem.width, vec, plan.target)
    plan.launch(
        SHORT_ROWS,
        Grid(ceil_div(problem.rows, tiling.threads // tiling.team * rounds), tiling.threads),
        _formula(problem) | {"VEC": vec, "TEAM": tiling.team, "ITEMS": tiling.items, "ROUNDS": rounds},
        x=problem.x,
        dy=problem.dy,
        out=problem.out,
        rows=problem.rows,
        width=problem.width,
        empty_scale=problem.scalars["empty_scale"],
        scale=problem.options.scale,
    )


def tile_columns(width: int, neighbours: int, vec: int, itemsize: int, inputs: int, target: Target) -> Tiling:
    """Tile rows of this width, of which `neighbours` vectors lie side by side."""
    vector_bytes = vec * itemsize
    most_items, block = _ITEMS[vector_bytes], min(_BLOCK, target.max_threads)
    # A block reads 128 bytes side by side where the row allows, or 64 if that keeps the row on the chip.
    wide, narrow = (
        min(
            _MOST_ACROSS if _takes_all(neighbours, vector_bytes) else nbytes // vector_bytes,
            next_power_of_two(neighbours),
            block,
        )
        for nbytes in (128, 64)
    )
    team = next_power_of_two(ceil_div(width, 6 if width <= 48 else most_items))
    threads, cluster, registers = max(min(team * wide, _BLOCK), team * narrow, 128), 1, 128
    if threads > min(2 * _BLOCK, target.max_threads):
        threads, cluster = block, team * narrow // block
        if vector_bytes == VECTOR_BYTES and 1 < cluster <= target.max_cluster:
            # Further blocks compute while some wait for their clusters.
            team, registers = block // narrow, 64 if inputs == 1 and itemsize == 4 else 80
        else:
            team, cluster, registers = min(team, block // wide), 1, 80 if inputs == 1 else 128
    if _takes_all(neighbours, vector_bytes) and neighbours < threads // team:
        # The threads of a set are then just as many as the vectors, so that a block reads one stretch of memory.
        across = threads // team // neighbours * neighbours
        team = threads // across
        threads = team * across
    items = _bucket(min(ceil_div(width, team * cluster), most_items), (2, 3, 4, 6, 8, 10, 16, 24, 32))
    if vector_bytes == 2:
        registers = 64 if inputs == 1 else 80
    min_blocks = resident_blocks(target, ceil_div(threads, WARP) * WARP, registers=registers)
    return Tiling(team, items, threads, cluster, min_blocks)


def _takes_all(neighbours: int, vector_bytes: int) -> bool:
    """Whether a block takes all the rows that lie side by side. They are too few to cut at odd addresses."""
    return vector_bytes < VECTOR_BYTES and 16 < neighbours <= _MOST_ACROSS


def _columns(plan: Plan, problem: Problem, target: Target) -> _Kernel:
    outer = problem.outer
    transposed = problem.permute([outer, *range(outer)]).views
    vec = widest_vector(transposed)
    line, itemsize = transposed[0].shape[-1], max(view.itemsize for view in transposed)
    spreads = vec * itemsize <= 4 and problem.width <= _WIDEST_SPREAD and line >= _SHORTEST_SPREAD_LINE
    spreads = spreads and not problem.formula.blends and all(view.strides[-1] == 1 for view in transposed)
    if spreads:
        vec, team = _SPREAD_LANES, next_power_of_two(ceil_div(problem.width, _SPREAD_ITEMS))
        tiling = Tiling(team, ceil_div(problem.width, team), min(max(2 * WARP * team, 128), target.max_threads))
    else:
        tiling = tile_columns(problem.width, line // vec, vec, itemsize, len(transposed) - 1, target)
    parts, across = ceil_div(problem.width, tiling.team * tiling.items * tiling.cluster), tiling.threads // tiling.team
    tiles = problem.rows // line * ceil_div(line, across * vec) if spreads else ceil_div(problem.rows, across * vec)
    blocks = tiles * parts * tiling.cluster
    constants = _formula(problem) | {"VEC": vec, "ACROSS": across, "ITEMS": tiling.items, "OUTER": outer}
    constants["SPREAD"] = across * spreads
    arguments = _arguments(problem) | {f"{name}_step": view.strides[-1] for name, view in _named(problem).items()}

    def launch(phase: int, summaries: View | None) -> None:
        grid = Grid(blocks, tiling.threads, tiling.cluster, tiling.min_blocks, dependent_launch=phase == FINISH)
        plan.launch(COLUMNS, grid, constants | {"PHASE": phase}, **arguments, summaries=summaries, parts=parts)

    return _Kernel(launch, parts, 1)


def _merge(plan: Plan, problem: Problem, summaries: View, most: int) -> View:
    """The summaries, merged into one for each row if they are more than `most`."""
    rows, parts, _ = summaries.shape
    if parts <= most:
        return summaries
    threads = min(_BLOCK, plan.target.max_threads)
    team = 4 if parts <= 64 else threads
    merged = plan.empty((rows, 1, 2), plan.real)
    grid = Grid(ceil_div(rows, threads // team), threads, dependent_launch=True)
    constants, scale = _formula(problem) | {"TEAM": team}, problem.options.scale
    plan.launch(MERGE, grid, constants, summaries=summaries, merged=merged, rows=rows, parts=parts, scale=scale)
    return merged


def _bucket(needed: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= needed), sizes[-1])


def _formula(problem: Problem) -> dict[str, int]:
    return {name.upper(): int(value) for name, value in asdict(problem.formula).items()}


def _named(problem: Problem) -> dict[str, View]:
    """In forward, the kernels ignore the strides of dy."""
    return {"x": problem.x, "dy": problem.dy or problem.x, "out": problem.out}


def _arguments(problem: Problem) -> dict[str, Argument]:
    strides = {f"{name}_outer": view.strides[: problem.outer] for name, view in _named(problem).items()}
    views = {"x": problem.x, "dy": problem.dy, "out": problem.out}
    sizes = {"rows": problem.rows, "width": problem.width}
    return {**views, "outer_shape": problem.x.shape[: problem.outer], **strides, **sizes, **problem.scalars}
