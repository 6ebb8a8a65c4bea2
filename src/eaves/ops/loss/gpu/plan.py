"""Choose the losses' GPU kernel, and how its threads share the rows.

Forward keeps running sums, so a row of any length is read once and nothing waits on the chip. A row is cut into parts
only if it is very long, or if the rows are too few to fill the device. A second launch then merges the parts.
"""

from dataclasses import asdict
from typing import Any, NamedTuple

from eaves.ops.loss.problem import PARTIAL_FIELDS, Problem, Results
from eaves.runtime.gpu.geometry import (
    WARP,
    are_in_step,
    kernel_beside,
    most_lanes,
    resident_blocks,
    widest_vector,
)
from eaves.runtime.plan import Argument, Grid, Plan, Target
from eaves.runtime.view import Shape, View, ceil_div, next_power_of_two

_BLOCK = 256
_MOST_STEPS = 64
"""A thread merges at most this many chunks one after another, so that their roundings cannot add up."""
_BACKWARD_STEPS = 4
"""Backward has no sums to merge, so its parts need only be long enough to hide the reading of a row's statistics."""
_SHORT_ROW_BYTES = 1024
_FORWARD_SHARE_BYTES, _BACKWARD_SHARE_BYTES = 160, 96
"""A thread takes at most so much of a short row."""
_COLUMN_ITEMS = 8
_TOTAL_ITEMS = 16
_SMALL_CAP = 32
"""Up to this soft cap, a gap is accurate enough without a series: see `quick_expm1` in formula.cl."""
_COLUMN_LANES = 4


class RowAxes(NamedTuple):
    """The struct of this name in formula.cl."""

    shape: Shape
    x: Shape
    target: Shape
    result: Shape
    dx: Shape
    dy: Shape
    dentropy: Shape


class Sizes(NamedTuple):
    """The struct of this name in formula.cl."""

    rows: int
    classes: int
    x_step: int
    dx_step: int
    offset: int
    ignore_index: int
    parts: int
    part_length: int
    fields: int


class Tiling(NamedTuple):
    """A kernel, with its geometry for one problem."""

    kernel: str
    grid: Grid
    constants: dict[str, int]
    parts: int = 1
    part_length: int = 0


def forward(plan: Plan, problem: Problem, results: Results) -> None:
    tiling = tile(problem, plan.target)
    if tiling.parts == 1:
        _finish_rows(plan, problem, tiling, results, x=problem.x, weight=problem.weight)
    else:
        finish(
            plan, problem, _partials(plan, problem, tiling, tiling.parts, x=problem.x, weight=problem.weight), results
        )


def summarise(plan: Plan, problem: Problem) -> View:
    """Plan forward's first half alone. It gives `(1, PARTIAL_FIELDS, rows)`."""
    tiling = tile(problem, plan.target)
    parts = _partials(plan, problem, tiling, tiling.parts, x=problem.x, weight=problem.weight)
    return parts if tiling.parts == 1 else _partials(plan, problem, _tile_merge(parts, plan.target), 1, parts=parts)


def finish(plan: Plan, problem: Problem, partials: View, results: Results) -> None:
    """Plan forward's second half alone, from `(any, PARTIAL_FIELDS, rows)` partial sums that cover each row."""
    _finish_rows(plan, problem, _tile_merge(partials, plan.target), results, parts=partials)


def backward(plan: Plan, problem: Problem, statistics: View) -> None:
    tiling = tile(problem, plan.target)
    arrays = {name: getattr(problem, name) for name in ("x", "weight", "dy", "dentropy", "dx")}
    _launch(plan, problem, tiling._replace(kernel=f"{tiling.kernel}_backward"), statistics=statistics, **arrays)


def tile(problem: Problem, target: Target) -> Tiling:
    if problem.is_columns:
        return _tile_columns(problem, target)
    vec = most_lanes(problem.views)
    is_short = problem.classes * problem.x.itemsize <= _SHORT_ROW_BYTES and problem.classes % vec != 0
    if is_short and all(view.is_contiguous and view.misalignment(vec) == 0 for view in problem.views):
        return _tile_short_rows(problem, vec, target)
    return _tile_rows(problem, vec if problem.has_unit_rows else 1, target)


def _tile_rows(problem: Problem, vec: int, target: Target) -> Tiling:
    block, is_ragged = min(_BLOCK, target.max_threads), not all(view.has_vectors(vec) for view in problem.views)
    vectors = ceil_div(problem.classes + (vec - 1 if is_ragged else 0), vec)
    # Two threads side by side, at the least, cover whole 32-byte sectors with each load. A warp needs no barrier to
    # merge, so it keeps a row to itself until that is long or the rows are few.
    team = min(next_power_of_two(max(ceil_div(vectors, 4), min(vectors, 2))), block)
    if vectors <= 32 * WARP and problem.rows * WARP >= _threads_to_fill(target):
        team = min(team, WARP)
    items, threads = min(next_power_of_two(ceil_div(vectors, team)), 4), max(team, min(128, block))
    steps = _steps(problem, ceil_div(vectors, team * items), problem.rows * team, target)
    parts = ceil_div(vectors, team * items * steps)
    grid = Grid(
        ceil_div(problem.rows, threads // team) * parts, threads, min_blocks=_min_blocks(problem, threads, target)
    )
    constants = {
        "VEC": vec,
        "TEAM": team,
        "ITEMS": items,
        "RAGGED": is_ragged,
        "STRIDED": not problem.has_unit_rows,
        "IN_STEP": are_in_step(problem.views, vec),
    }
    return Tiling("rows", grid, constants, parts, team * items * vec * steps)


def _tile_short_rows(problem: Problem, vec: int, target: Target) -> Tiling:
    row_bytes = problem.classes * problem.x.itemsize
    team = next_power_of_two(ceil_div(row_bytes, _FORWARD_SHARE_BYTES if problem.dx is None else _BACKWARD_SHARE_BYTES))
    # The logits are asked for only once the targets have come, so a thread needs enough of them in flight.
    rounds = 2 if row_bytes <= 64 else 1
    # The tile takes at most half of the shared memory.
    room = target.shared_bytes // 2 // _FORWARD_SHARE_BYTES
    threads = min(_BLOCK // 2, target.max_threads, next_power_of_two(room + 1) // 2)
    constants = {"VEC": vec, "CLASSES": problem.classes, "ROUNDS": rounds, "TEAM": team}
    return Tiling("short_rows", Grid(ceil_div(problem.rows, threads // team * rounds), threads), constants)


def _tile_columns(problem: Problem, target: Target) -> Tiling:
    outer = problem.target.ndim
    # Each lane has sums of its own, and eight sets would not fit in the registers.
    most = min(most_lanes(problem.views), _COLUMN_LANES)
    vec = widest_vector([view.permute([outer, *range(outer)]) for view in problem.views], most)
    threads, across = min(_BLOCK // 2, target.max_threads), problem.rows // vec
    # The steps are even, so that the last is not mostly empty.
    steps = ceil_div(problem.classes, _COLUMN_ITEMS)
    items = ceil_div(problem.classes, steps)
    length = items * _steps(problem, steps, across, target, fewest=8)
    parts = ceil_div(problem.classes, length)
    grid = Grid(ceil_div(across * parts, threads), threads)
    return Tiling("columns", grid, {"VEC": vec, "ITEMS": items}, parts, length)


def _steps(problem: Problem, needed: int, threads: int, target: Target, fewest: int = 1) -> int:
    """How many steps a part has, where a whole row would take `needed`, and whole rows would occupy `threads`."""
    most = _MOST_STEPS if problem.dx is None else _BACKWARD_STEPS * fewest
    parts = max(ceil_div(needed, most), min(_threads_to_fill(target) // threads, needed // fewest), 1)
    return ceil_div(needed, parts)


def _threads_to_fill(target: Target) -> int:
    return target.units * target.sm_threads


def _min_blocks(problem: Problem, threads: int, target: Target) -> int:
    """Enough blocks that some load while the others compute. The rarer formulas need more registers."""
    is_plain = problem.x.itemsize <= 4 and not problem.formula.smooths
    return resident_blocks(target, threads, registers=80 if is_plain else 255)


def _tile_merge(partials: View, target: Target) -> Tiling:
    parts, _, rows = partials.shape
    threads = min(_BLOCK, target.max_threads)
    team = 1 if parts <= 4 else min(WARP, threads) if parts <= 4 * WARP else threads
    return Tiling("merge", Grid(ceil_div(rows, threads // team), threads, dependent_launch=True), {"TEAM": team}, parts)


def _partials(plan: Plan, problem: Problem, tiling: Tiling, count: int, **inputs: Argument) -> View:
    partials = plan.empty((count, PARTIAL_FIELDS, problem.rows), plan.real)
    _launch(plan, problem, tiling, **inputs, y=None, entropy=None, statistics=None, partials=partials)
    return partials


def _finish_rows(plan: Plan, problem: Problem, tiling: Tiling, results: Results, **inputs: Argument) -> None:
    reduces = problem.formula.reduces
    pairs = plan.empty((tiling.grid.blocks, 2), plan.real) if reduces else results.y
    _launch(plan, problem, tiling, **inputs, **results._replace(y=pairs)._asdict(), partials=None)
    threads, divisor = min(_BLOCK, plan.target.max_threads), problem.divisor(results.statistics)
    while pairs is not results.y:
        count, _ = pairs.shape
        blocks = ceil_div(count, threads * _TOTAL_ITEMS)
        sums = results.y if blocks == 1 else plan.empty((blocks, 2), plan.real)
        plan.launch(
            kernel_beside(__file__, "total"),
            Grid(blocks, threads, dependent_launch=True),
            {"ITEMS": _TOTAL_ITEMS, "LAST": blocks == 1},
            pairs=pairs,
            y=sums,
            divisor=divisor,
            count=count,
            is_mean=int(problem.options.reduction == "mean"),
            saves=int(divisor is not None),
        )
        pairs = sums


def _launch(plan: Plan, problem: Problem, tiling: Tiling, **arrays: Argument) -> None:
    x, target, options = problem.x, problem.target, problem.options
    dx = problem.dx or x
    dy, dentropy = (view.strides if view else () for view in (problem.dy, problem.dentropy))
    axes = RowAxes(target.shape, x.strides[:-1], target.strides, problem.result_strides, dx.strides[:-1], dy, dentropy)
    sizes = Sizes(
        rows=problem.rows,
        classes=problem.classes,
        x_step=x.strides[-1],
        dx_step=dx.strides[-1],
        offset=options.offset,
        ignore_index=options.ignore_index,
        parts=tiling.parts,
        part_length=tiling.part_length,
        fields=problem.fields if arrays["statistics"] else 0,
    )
    constants = {name.upper(): value for name, value in asdict(problem.formula).items()} | {
        "BACKWARD": problem.dx is not None,
        "LARGE_CAP": (options.softcap or 0) > _SMALL_CAP,
        "FINISHES": arrays.get("partials") is None,
        "OUTER": target.ndim,
        "TARGET_IS_SIGNED": target.dtype.kind == "i",
    }
    kernel = kernel_beside(__file__, tiling.kernel)
    arguments: dict[str, Any] = {"target": target, "axes": axes, "sizes": sizes, "scalars": problem.scalars}
    plan.launch(kernel, tiling.grid, constants | tiling.constants, **arrays, **arguments)
