"""Layer norm's GPU launches.

A row that fits in the registers of a team, a block or a cluster is read once. A longer one is cut into parts and read
twice: one launch reduces each part, a small one merges their results, and a third applies those.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from eaves.ops.common.gpu.sum_terms import sum_terms
from eaves.ops.common.norm import Phase
from eaves.ops.layer_norm.gpu.tiling import Tiling, tile
from eaves.ops.layer_norm.problem import Problem
from eaves.runtime import symbolic
from eaves.runtime.copy import copy_of
from eaves.runtime.dtypes import bfloat16, float16, float32, float64
from eaves.runtime.gpu.geometry import kernel_beside, with_strides
from eaves.runtime.plan import Argument, GpuKernel, Grid, Plan
from eaves.runtime.view import View, ceil_div

FORWARD, MERGE, BACKWARD = (kernel_beside(__file__, name) for name in ("forward", "merge", "backward"))

_TENSORS = {FORWARD: ("x", "skip", "out", "s"), BACKWARD: ("s", "dy", "dsum", "dx", "cast_dx")}
_TYPE_CODES = {float16: "F16", bfloat16: "BF16", float32: "F32", float64: "F64"}
_BLOCK = 256
_MOST_STEPS = 128
"""A thread adds at most this many rows' terms of a parameter's gradient in one chain."""
_FEWEST_STEPS = 4
"""With fewer, a block's terms are as much traffic as its rows. Only idle multiprocessors are worse."""


class Samples(NamedTuple):
    """What the kernels need where each sample has its own parameters."""

    rows: int
    weight_stride: int
    bias_stride: int


def forward(plan: Plan, problem: Problem) -> None:
    tiling = tile(problem, plan.target)
    problem, parts = _aligned(plan, problem, tiling), _parts(problem, tiling)
    tiles, constants = ceil_div(problem.rows, tiling.tile_rows), {"SUM_TYPE": _TYPE_CODES[problem.sum_type]}
    if parts == tiling.cluster:
        _launch(plan, FORWARD, problem, tiling, Phase.BOTH, tiles, constants, partials=None)
        return

    partials = plan.empty((3, parts, problem.rows), plan.real)
    _launch(plan, FORWARD, _without(problem, "out"), tiling, Phase.REDUCE, tiles, constants, partials=partials)
    if problem.var is None:
        mean = plan.empty((problem.rows,), plan.real) if problem.options.centres else None
        problem = replace(problem, mean=mean, var=plan.empty((problem.rows,), plan.real))
    _merge(plan, problem, partials, tiling.part_width)
    if "s" in problem.tensors:  # The first launch has stored the sum.
        problem = replace(problem, tensors={"x": problem.tensors["s"], "out": problem.tensors["out"]})
    _launch(plan, FORWARD, problem, tiling, Phase.APPLY, tiles, constants, partials=None)


def backward(plan: Plan, problem: Problem, dweight: View | None, dbias: View | None) -> None:
    gradients = [view for view in (dweight, dbias) if view]
    makes_dx = "dx" in problem.tensors or "cast_dx" in problem.tensors
    tiling = tile(problem, plan.target if makes_dx else replace(plan.target, max_cluster=1), len(gradients))
    problem, parts = _aligned(plan, problem, tiling), _parts(problem, tiling)
    samples = problem.samples
    tiles = ceil_div(problem.rows // samples, tiling.tile_rows)

    def launch(problem: Problem, phase: Phase, stripes: int, row_sums: View | None, *terms: View | None) -> None:
        weight_terms, bias_terms = terms
        constants = {"SUMS_WEIGHT": bool(weight_terms), "SUMS_BIAS": bool(bias_terms)}
        sums = {"row_sums": row_sums, "weight_terms": weight_terms, "bias_terms": bias_terms}
        _launch(plan, BACKWARD, problem, tiling, phase, samples * stripes, constants, stripes=stripes, **sums)

    row_sums = None
    if parts > tiling.cluster and makes_dx:
        partials, row_sums = (
            plan.empty(shape, plan.real) for shape in ((parts, 2 * problem.rows), (2 * problem.rows,))
        )
        launch(_without(problem, "dsum", "dx", "cast_dx"), Phase.REDUCE, tiles, partials, None, None)
        sum_terms(plan, [partials], [row_sums])
    stripes = _stripes(plan, tiling, tiles, samples * parts) if gradients else tiles
    terms = [view and plan.empty((stripes, samples * problem.width), plan.real) for view in (dweight, dbias)]
    launch(problem, Phase.BOTH if parts == tiling.cluster else Phase.APPLY, stripes, row_sums, *terms)
    if gradients:
        sum_terms(plan, [view for view in terms if view], gradients)


def _parts(problem: Problem, tiling: Tiling) -> int:
    return tiling.cluster if tiling.cluster > 1 else ceil_div(problem.width, tiling.part_width)


def _stripes(plan: Plan, tiling: Tiling, tiles: int, parts: int) -> int:
    """How many blocks share the tiles of each of so many parts. Few and whole waves leave few terms to add."""
    # A cluster must lie within one group of multiprocessors, so large clusters leave some of those idle.
    units = plan.target.units * 7 // 8 if tiling.cluster > 2 else plan.target.units
    wave = symbolic.maximum(units * tiling.resident(plan.target) // parts, 1)
    stripes = wave * ceil_div(tiles, wave * _MOST_STEPS)
    stripes = symbolic.minimum(stripes, symbolic.maximum(ceil_div(units, parts), tiles // _FEWEST_STEPS))
    return ceil_div(tiles, ceil_div(tiles, stripes))


def _aligned(plan: Plan, problem: Problem, tiling: Tiling) -> Problem:
    """The kernels read one kind of small array in vectors. A copy of one costs less than narrower vectors would."""
    names = ("mean", "var") if problem.is_columns else ("weight", "bias")
    views = {name: getattr(problem, name) for name in names}
    copies: dict[str, Any] = {
        name: copy_of(plan, view) for name, view in views.items() if view and not _is_aligned(view, tiling.vec)
    }
    return replace(problem, **copies)


def _is_aligned(view: View, vec: int) -> bool:
    return not (view.misalignment(vec) or any(stride % vec for stride in view.strides[:-1]))


def _without(problem: Problem, *names: str) -> Problem:
    return replace(problem, tensors={name: view for name, view in problem.tensors.items() if name not in names})


def _launch(
    plan: Plan,
    kernel: GpuKernel,
    problem: Problem,
    tiling: Tiling,
    phase: Phase,
    blocks_per_part: int,
    constants: Mapping[str, int | str],
    /,
    **arguments: Argument,
) -> None:
    tensors = {name: problem.tensors.get(name) for name in _TENSORS[kernel]}
    parameters = {"weight": problem.weight, "bias": problem.bias}
    parts, activation = _parts(problem, tiling), problem.options.activation
    grid = Grid(
        blocks_per_part * parts,
        tiling.threads,
        tiling.cluster,
        tiling.resident(plan.target),
        dependent_launch=phase == Phase.APPLY,
    )
    shared = {
        "VEC": tiling.vec,
        "TEAM": tiling.team,
        "ITEMS": tiling.items,
        "FULL_ITEMS": max(problem.width - (parts - 1) * tiling.part_width, 0) * tiling.items // tiling.part_width,
        "COLUMNS": problem.is_columns,
        "OUTER": len(problem.shape) - 1,
        "PHASE": phase,
        "CENTRES": problem.options.centres,
        "ACTIVATION": activation.c,
        "MODULATES": problem.options.modulates,
    }
    given = {f"HAS_{name.upper()}": view is not None for name, view in (tensors | parameters).items()}
    plan.launch(
        kernel,
        grid,
        {**shared, **given, **constants},
        **with_strides(tensors),
        **parameters,
        samples=Samples(
            problem.rows // problem.samples, *[view.strides[0] if view else 0 for view in parameters.values()]
        ),
        mean=problem.mean,
        var=problem.var,
        shape=problem.shape,
        rows=problem.rows,
        width=problem.width,
        parts=parts,
        eps=problem.eps,
        slope=activation.slope,
        **arguments,
    )


def _merge(plan: Plan, problem: Problem, partials: View, part_width: int) -> None:
    _, parts, rows = partials.shape
    threads = min(_BLOCK, plan.target.max_threads)
    team = 4 if parts <= 64 else threads
    plan.launch(
        MERGE,
        Grid(ceil_div(rows, threads // team), threads, dependent_launch=True),
        {"TEAM": team},
        partials=partials,
        mean=problem.mean,
        var=problem.var,
        rows=rows,
        width=problem.width,
        parts=parts,
        part_width=part_width,
    )
