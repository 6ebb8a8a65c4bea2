"""Choose the losses' CPU kernel, and cut its work into tasks: a part of a row, or a tile of neighbouring rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from eaves.ops.loss.cpu import backward as backward_kernels
from eaves.ops.loss.cpu import forward as forward_kernels
from eaves.ops.loss.cpu.formula import Sizes
from eaves.ops.loss.problem import PARTIAL_FIELDS, Problem, Results
from eaves.runtime.plan import CpuKernel, Plan, Tasks
from eaves.runtime.view import View, ceil_div

_ENOUGH_TASKS = 64
_SHORTEST_TASK = 8192
"""Few rows are cut into parts so that the threads can share them, but into none of fewer elements than this."""
_TILE_VECTORS = 8
_LONGEST_GATHERED = 32

_ARITHMETIC = 3
"""An exponential takes about as long as moving this many times its bytes."""


class Tiling(NamedTuple):
    in_lanes: bool
    """Whether each lane has a row of its own."""
    registers: int = 1
    """How many registers make a vector. Their instructions alternate, which hides latency."""
    tile_rows: int = 1
    parts: int = 1
    part_length: int = 0


def forward(plan: Plan, problem: Problem, results: Results) -> None:
    tiling = tile(plan, problem)
    if tiling.in_lanes and tiling.parts == 1:
        _finish_rows(plan, problem, tiling, results, None)
    else:
        finish(plan, problem, _partials(plan, problem, tiling, None), results)


def summarise(plan: Plan, problem: Problem) -> View:
    """Plan forward's first half alone. It gives `(1, PARTIAL_FIELDS, rows)`."""
    tiling = tile(plan, problem)
    parts = _partials(plan, problem, tiling, None)
    return parts if tiling.parts == 1 else _partials(plan, problem, _tile_merge(plan), parts)


def finish(plan: Plan, problem: Problem, partials: View, results: Results) -> None:
    """Plan forward's second half alone, from `(any, PARTIAL_FIELDS, rows)` partial sums that cover each row."""
    _finish_rows(plan, problem, _tile_merge(plan), results, partials)


def backward(plan: Plan, problem: Problem, statistics: View) -> None:
    assert problem.dx is not None
    tiling = tile(plan, problem)
    x, dx = (_classes_before_rows(view) if tiling.in_lanes else view for view in (problem.x, problem.dx))
    # Writing over x finds its lines in the cache already.
    nontemporal = dx.slot != x.slot and plan.bypasses_cache_by_rows(dx)
    constants = {"fields": problem.fields, "nontemporal": nontemporal}
    if tiling.in_lanes:
        is_aligned = dx.has_vectors(tiling.registers * plan.lanes)
        constants |= {"registers": tiling.registers, "nontemporal": nontemporal and is_aligned}
    _launch(
        plan,
        backward_kernels.columns_backward if tiling.in_lanes else backward_kernels.rows_backward,
        problem,
        tiling,
        constants,
        x=x,
        dx=dx,
        weight=problem.weight,
        statistics=_by_plane(problem, statistics, problem.fields),
        dy=problem.dy,
        dentropy=problem.dentropy,
        divisor=problem.divisor(statistics),
    )


def tile(plan: Plan, problem: Problem) -> Tiling:
    inner, classes, most = problem.target.shape[-1], problem.classes, plan.target.vector_registers // 8
    # Short rows are gathered into lanes, since folding a vector costs more than such a row does. Backward folds
    # nothing, and would have to scatter too.
    longest = min(4 * plan.lanes, _LONGEST_GATHERED) if problem.dx is None else plan.lanes // 2
    is_short = classes <= longest and inner >= plan.lanes
    if problem.is_columns or is_short:
        registers = most if problem.x.strides[-2] == 1 and inner >= _TILE_VECTORS * most * plan.lanes else 1
        tiling = Tiling(True, registers, _TILE_VECTORS * registers * plan.lanes)
        step = forward_kernels.CHUNK
    else:
        tiling = Tiling(False, most if problem.has_unit_rows and classes >= 64 * plan.lanes else 1)
        step = forward_kernels.CHUNK * tiling.registers * plan.lanes
    elements = classes * min(tiling.tile_rows, inner)
    wanted = min(_ENOUGH_TASKS // _tasks(problem, tiling), elements // _SHORTEST_TASK)
    length = step * min(ceil_div(classes, step * max(wanted, 1)), forward_kernels.CHUNK)
    return tiling._replace(parts=ceil_div(classes, length), part_length=length)


def _tile_merge(plan: Plan) -> Tiling:
    return Tiling(True, tile_rows=_TILE_VECTORS * plan.lanes)


def _tasks(problem: Problem, tiling: Tiling) -> int:
    *planes, inner = problem.target.shape
    return math.prod(planes) * ceil_div(inner, tiling.tile_rows) * tiling.parts


def _partials(plan: Plan, problem: Problem, tiling: Tiling, parts: View | None) -> View:
    """Sum each part of x, or merge `parts` into one."""
    partials = plan.empty((tiling.parts, PARTIAL_FIELDS, problem.rows), plan.real)
    by_plane = _by_plane(problem, partials, tiling.parts, PARTIAL_FIELDS)
    if tiling.in_lanes:
        _in_lanes(plan, problem, tiling, parts, pairs=None, partials=by_plane)
    else:
        arrays = {"x": problem.x, "weight": problem.weight, "partials": by_plane}
        _launch(plan, forward_kernels.rows, problem, tiling, {"registers": tiling.registers}, **arrays)
    return partials


def _finish_rows(plan: Plan, problem: Problem, tiling: Tiling, results: Results, parts: View | None) -> None:
    """Write the results, from x or from `parts`."""
    y, entropy, statistics = results
    pairs = plan.empty((2, _tasks(problem, tiling)), plan.real) if problem.formula.reduces else None
    outputs = {
        "y": None if pairs else _by_plane(problem, y),
        "entropy": entropy and _by_plane(problem, entropy),
        "statistics": statistics and _by_plane(problem, statistics, problem.fields),
    }
    _in_lanes(plan, problem, tiling, parts, pairs=pairs, **outputs)
    if pairs:
        divisor, is_mean = problem.divisor(statistics), problem.options.reduction == "mean"
        plan.launch(
            forward_kernels.total, Tasks(1, 0), pairs=pairs, y=y.reshape((1,)), divisor=divisor, is_mean=is_mean
        )


def _in_lanes(plan: Plan, problem: Problem, tiling: Tiling, parts: View | None, **outputs: View | None) -> None:
    constants = {"fields": problem.fields}
    if parts is None:
        arrays = {"x": _classes_before_rows(problem.x), "weight": problem.weight, **outputs}
        _launch(plan, forward_kernels.columns, problem, tiling, constants | {"registers": tiling.registers}, **arrays)
    else:
        by_plane = _by_plane(problem, parts, *parts.shape[:-1])
        _launch(plan, forward_kernels.merge, problem, tiling, constants, parts=by_plane, **outputs)


def _classes_before_rows(view: View) -> View:
    return view.permute([*range(view.ndim - 2), view.ndim - 1, view.ndim - 2])


def _by_plane(problem: Problem, view: View, *fields: int) -> View:
    """A contiguous array of `(*fields, rows)` as one of `(*planes, *fields, inner)`."""
    (*planes, inner), (*plane_strides, inner_stride) = problem.target.shape, problem.result_strides
    pitches = [problem.rows * math.prod(fields[axis + 1 :]) for axis in range(len(fields))]
    return view.with_axes((*planes, *fields, inner), (*plane_strides, *pitches, inner_stride))


def _launch(
    plan: Plan, kernel: CpuKernel, problem: Problem, tiling: Tiling, constants: Mapping[str, int], **arrays: Any
) -> None:
    options = problem.options
    plan.launch(
        kernel,
        Tasks(_tasks(problem, tiling), _ARITHMETIC * (arrays.get("parts") or problem.x).nbytes),
        {"formula": problem.formula, **constants},
        **arrays,
        target=problem.target,
        sizes=Sizes(options.offset, options.ignore_index, tiling.parts, tiling.part_length, tiling.tile_rows),
        scalars=problem.scalars,
    )
