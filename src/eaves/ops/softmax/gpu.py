"""Which GPU kernel serves a problem, and in what geometry."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

from eaves.ops.softmax.problem import Problem
from eaves.runtime.copy import gapless
from eaves.runtime.gpu.geometry import REGISTERS, VECTOR_WIDTHS, kernel_beside, most_lanes, widest_vector
from eaves.runtime.plan import Argument, Grid, Plan, Target
from eaves.runtime.view import View, ceil_div, next_power_of_two

ROWS, SHORT_ROWS, COLUMNS, MERGE = (
    kernel_beside(__file__, name) for name in ("rows", "short_rows", "columns", "merge")
)
WHOLE, SUMMARISE, FINISH = range(3)

_GROUP = 256
_SHORT_ROW = 64
# Threads in a group and vectors held by each, best first. Small groups let one load while its neighbours compute.
_LONG_ROWS = ((256, 8), (256, 16), (512, 16))


class Tiling(NamedTuple):
    """How threads share a row: `team` of them hold `items` vectors each, in each of its parts."""

    team: int
    items: int
    threads: int
    cluster: int = 1
    resident: int = 1


class _Walk(NamedTuple):
    """A kernel, set up for one problem."""

    launch: Callable[[int, View | None], None]
    """Takes the phase and the summaries."""
    parts: int
    """How many summaries it makes of each row."""
    most_summaries: int
    """How many of them it can merge as it finishes a row."""


def solve(plan: Plan, problem: Problem) -> None:
    vec = most_lanes(problem.views)
    is_short = problem.width < _SHORT_ROW and problem.width % vec != 0 and not problem.formula.blends
    if is_short and problem.is_packed and all(view.lead(vec) == 0 for view in problem.views):
        return _short_rows(plan, problem, vec)
    walk = _walk(plan, problem, plan.target)
    if walk.parts == 1:
        return walk.launch(WHOLE, None)
    return walk.launch(FINISH, _merge(plan, problem, _summarise(plan, problem, walk), walk.most_summaries))


def summarise(plan: Plan, problem: Problem) -> View:
    """The first pass alone. It gives `(rows, 1, 2)`: each row's peak and total."""
    walk = _walk(plan, problem, replace(plan.target, max_cluster=1))
    return _merge(plan, problem, _summarise(plan, problem, walk), 1)


def finish(plan: Plan, problem: Problem, summaries: View) -> None:
    """The second pass alone, from `(rows, any, 2)` summaries that together cover each row."""
    walk = _walk(plan, problem, replace(plan.target, max_cluster=1))
    summaries = gapless(plan, summaries)
    walk.launch(FINISH, _merge(plan, problem, summaries, walk.most_summaries))


def _walk(plan: Plan, problem: Problem, target: Target) -> _Walk:
    return (_columns if problem.is_columns else _rows)(plan, problem, target)


def _summarise(plan: Plan, problem: Problem, walk: _Walk) -> View:
    summaries = plan.empty((problem.rows, walk.parts, 2), plan.real)
    walk.launch(SUMMARISE, summaries)
    return summaries


def tile_rows(vectors: int, inputs: int, target: Target) -> Tiling:
    """For rows of this many vectors. If the tiling does not cover a row, the row is split."""
    group = min(_GROUP, target.max_threads)
    if vectors <= 4 * group:
        # Two threads side by side, at the least, cover whole 32-byte sectors with each load.
        team = min(next_power_of_two(max(ceil_div(vectors, 4 if vectors > 16 else 2), min(vectors, 2))), group)
        return Tiling(team, _bucket(ceil_div(vectors, team), (1, 2, 3, 4)), max(team, min(128, group)))
    for threads, held in _LONG_ROWS:
        cluster = next_power_of_two(ceil_div(vectors, threads * min(held // inputs, 8)))
        if threads <= target.max_threads and cluster <= target.max_cluster:
            items = _bucket(ceil_div(vectors, threads * cluster), (3, 4, 5, 6, 7, 8))
            # Each vector takes four registers, and the rest of the kernel about 24.
            return Tiling(threads, items, threads, cluster, REGISTERS // (threads * max(4 * items * inputs + 24, 64)))
    return Tiling(group, 4, group)


def _rows(plan: Plan, problem: Problem, target: Target) -> _Walk:
    outer, views, widest = problem.outer, problem.views, most_lanes(problem.views)
    vec = next(n for n in VECTOR_WIDTHS if n == 1 or (n <= widest and problem.has_unit_rows and _are_in_step(views, n)))
    vectors = max(problem.width // vec, 1)
    tiling = tile_rows(vectors, len(views) - 1, target)
    parts = ceil_div(vectors, tiling.team * tiling.items * tiling.cluster)
    groups = ceil_div(problem.rows, tiling.threads // tiling.team) * tiling.cluster * parts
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
        grid = Grid(groups, tiling.threads, tiling.cluster, tiling.resident, early=phase == FINISH)
        count = 0 if summaries is None else summaries.shape[1]
        settings = _formula(problem) | constants | {"PHASE": phase}
        plan.launch(ROWS, grid, settings, **arguments, summaries=summaries, summaries_per_row=count)

    return _Walk(launch, parts, tiling.threads)


def tile_short_rows(width: int, vec: int, target: Target) -> tuple[Tiling, int]:
    """The tiling, and the rounds that bring a tile to about two vectors for each thread."""
    team = next_power_of_two(ceil_div(width, min(2 * vec, 8)))
    items = _bucket(ceil_div(width, team), (2, 3, 4, 6, 8))
    return Tiling(team, items, min(_GROUP, target.max_threads, target.shared_bytes // 128)), max(2 * vec // items, 1)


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
    )


def tile_columns(width: int, neighbours: int, target: Target) -> Tiling:
    """For rows of this width, of which `neighbours` vectors lie side by side."""
    team = next_power_of_two(ceil_div(width, 6 if width <= 48 else 10))
    # 128 bytes side by side where the row allows, and 64 in a larger group where that keeps it whole.
    wide, narrow = (min(across, next_power_of_two(neighbours)) for across in (8, 4))
    threads = 2 * _GROUP if team * narrow == 2 * _GROUP else min(max(team * wide, 128), _GROUP)
    threads = min(threads, target.max_threads)
    team = min(team, threads // narrow)
    return Tiling(team, _bucket(ceil_div(width, team), (2, 3, 4, 6, 8, 10)), threads, resident=512 // threads)


def _columns(plan: Plan, problem: Problem, target: Target) -> _Walk:
    outer = problem.outer
    turned = problem.permute([outer, *range(outer)]).views
    vec = widest_vector(turned)
    tiling = tile_columns(problem.width, turned[0].shape[-1] // vec, target)
    across, parts = tiling.threads // tiling.team, ceil_div(problem.width, tiling.team * tiling.items)
    groups = ceil_div(problem.rows, across * vec) * parts
    constants = _formula(problem) | {"VEC": vec, "ACROSS": across, "ITEMS": tiling.items, "OUTER": outer}
    arguments = _arguments(problem) | {f"{name}_step": view.strides[-1] for name, view in _named(problem).items()}

    def launch(phase: int, summaries: View | None) -> None:
        grid = Grid(groups, tiling.threads, resident=tiling.resident, early=phase == FINISH)
        plan.launch(COLUMNS, grid, constants | {"PHASE": phase}, **arguments, summaries=summaries, parts=parts)

    return _Walk(launch, parts, 1)


def _merge(plan: Plan, problem: Problem, summaries: View, most: int) -> View:
    """The summaries, merged into one for each row if they are more than `most`."""
    rows, parts, _ = summaries.shape
    if parts <= most:
        return summaries
    threads = min(_GROUP, plan.target.max_threads)
    team = 4 if parts <= 64 else threads
    merged = plan.empty((rows, 1, 2), plan.real)
    grid = Grid(ceil_div(rows, threads // team), threads, early=True)
    plan.launch(
        MERGE, grid, _formula(problem) | {"TEAM": team}, summaries=summaries, merged=merged, rows=rows, parts=parts
    )
    return merged


def _are_in_step(views: list[View], vec: int) -> bool:
    """Whether each row starts at the same place within an aligned vector, in all the views."""
    return len({(view.lead(vec), *(stride % vec for stride in view.strides)) for view in views}) == 1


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
