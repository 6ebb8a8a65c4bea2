"""Which GPU kernel serves a problem, and in what geometry."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from eaves.ops.softmax.problem import Problem
from eaves.runtime.plan import Argument, GpuKernel, Grid, Plan, Target
from eaves.runtime.view import View, ceil_div, next_power_of_two

ROWS, SHORT_ROWS, COLUMNS, MERGE = (
    GpuKernel(Path(__file__).with_name(f"{name}.cl"), name) for name in ("rows", "short_rows", "columns", "merge")
)
WHOLE, SUMMARISE, FINISH = range(3)

_GROUP = 256
_SHORT_ROW = 64


class Tiling(NamedTuple):
    """How threads share a row: `team` of them hold `items` vectors each, in each of its parts."""

    team: int
    items: int
    threads: int
    cluster: int = 1
    resident: int = 1


def solve(plan: Plan, problem: Problem) -> None:
    widest = 16 // max(view.itemsize for view in problem.views)
    is_aligned = all(view.lead(widest) == 0 for view in problem.views)
    is_short = problem.width < _SHORT_ROW and problem.width % widest != 0
    if problem.is_columns:
        _columns(plan, problem, widest)
    elif is_short and problem.is_packed and is_aligned and not problem.formula.blends:
        _short_rows(plan, problem, widest)
    else:
        _rows(plan, problem, widest)


def tile_rows(vectors: int, rows: int, inputs: int, target: Target) -> Tiling:
    """For rows of this many vectors. If the tiling does not cover a row, the row is split."""
    group = min(_GROUP, target.max_threads)
    if vectors <= 4 * group:
        team = min(next_power_of_two(ceil_div(vectors, 4 if vectors > 16 else 2)), group)
        return Tiling(team, _bucket(ceil_div(vectors, team), (1, 2, 3, 4)), max(team, min(128, group)))
    items = 8 // inputs
    for threads in (256, 512, 1024):
        cluster = next_power_of_two(ceil_div(vectors, threads * items))
        if threads <= target.max_threads and cluster <= target.max_cluster:
            needed = ceil_div(vectors, threads * cluster)
            return Tiling(threads, _bucket(needed, (3, 4, 6, 8)), threads, cluster, 1024 // threads)
    return Tiling(group, 4, group)


def _rows(plan: Plan, problem: Problem, widest: int) -> None:
    outer, views = problem.outer, problem.views
    vec = next(n for n in (8, 4, 2, 1) if n == 1 or (n <= widest and problem.has_unit_rows and _are_in_step(views, n)))
    vectors = max(problem.width // vec, 1)
    tiling = tile_rows(vectors, problem.rows, len(views) - 1, plan.target)
    parts = ceil_div(vectors, tiling.team * tiling.items)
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

    def launch(phase: int, grid: Grid, summaries: View | None) -> None:
        count = 0 if summaries is None else summaries.shape[1]
        settings = _formula(problem) | constants | {"PHASE": phase}
        plan.launch(ROWS, grid, settings, **arguments, summaries=summaries, summaries_per_row=count)

    if parts <= tiling.cluster:
        groups = ceil_div(problem.rows, tiling.threads // tiling.team) * tiling.cluster
        return launch(WHOLE, Grid(groups, tiling.threads, tiling.cluster, tiling.resident), None)
    summaries = plan.empty((problem.rows, parts, 2), plan.real)
    launch(SUMMARISE, Grid(problem.rows * parts, tiling.threads), summaries)
    if parts > tiling.threads:
        summaries = _merge(plan, problem, summaries)
    return launch(FINISH, Grid(problem.rows * parts, tiling.threads, early=True), summaries)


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


def tile_columns(width: int, neighbours: int, inputs: int, target: Target) -> Tiling:
    """For rows of this width, of which `neighbours` vectors lie side by side."""
    threads, items = min(_GROUP, target.max_threads), 8 // inputs
    # At least 128 bytes side by side where the row allows, and 64 where that keeps it whole.
    most_team = threads // min(4, next_power_of_two(neighbours))
    team = min(next_power_of_two(ceil_div(width, items)), most_team)
    return Tiling(team, _bucket(ceil_div(width, team), (2, 3, 4, 5, 6, 8)), threads)


def _columns(plan: Plan, problem: Problem, widest: int) -> None:
    outer = problem.outer
    turned = problem.permute([outer, *range(outer)]).views
    vec = next(n for n in (8, 4, 2, 1) if n <= widest and all(view.has_vectors(n) for view in turned))
    tiling = tile_columns(problem.width, turned[0].shape[-1] // vec, len(turned) - 1, plan.target)
    across, parts = tiling.threads // tiling.team, ceil_div(problem.width, tiling.team * tiling.items)
    groups = ceil_div(problem.rows, across * vec) * parts
    constants = _formula(problem) | {"VEC": vec, "ACROSS": across, "ITEMS": tiling.items, "OUTER": outer}
    arguments = _arguments(problem) | {f"{name}_step": view.strides[-1] for name, view in _named(problem).items()}

    def launch(phase: int, summaries: View | None) -> None:
        grid = Grid(groups, tiling.threads, resident=tiling.resident, early=phase == FINISH)
        plan.launch(COLUMNS, grid, constants | {"PHASE": phase}, **arguments, summaries=summaries, parts=parts)

    if parts == 1:
        return launch(WHOLE, None)
    summaries = plan.empty((problem.rows, parts, 2), plan.real)
    launch(SUMMARISE, summaries)
    return launch(FINISH, _merge(plan, problem, summaries))


def _merge(plan: Plan, problem: Problem, summaries: View) -> View:
    rows, parts, _ = summaries.shape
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
