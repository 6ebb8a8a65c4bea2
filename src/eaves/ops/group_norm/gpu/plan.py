"""Which GPU kernels serve a problem, and their arguments.

Rows of short planes go to rows.cl. All else takes two passes over each tile: in one launch where a block or a cluster
can keep the tile on the chip, and otherwise in two, with a launch of merge.cl between them if there is much to merge.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from eaves.ops.common.activations import IDENTITY
from eaves.ops.common.norm import Phase
from eaves.ops.group_norm.gpu import tiling as tilings
from eaves.ops.group_norm.gpu.rows import RowTeams, row_teams
from eaves.ops.group_norm.gpu.tiling import Tiling, stored_bytes
from eaves.ops.group_norm.problem import Backward, Forward, Problem, Statistics
from eaves.runtime.gpu.geometry import kernel_beside
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.view import View, ceil_div, next_power_of_two

FORWARD, BACKWARD, ROWS, ROWS_BACKWARD, MERGE, PARAMETER_GRADIENTS = (
    kernel_beside(__file__, name)
    for name in ("forward", "backward", "rows", "rows_backward", "merge", "parameter_gradients")
)

_FAN_IN = 8
"""A thread merges this many partial sums at once."""
_MOST_32_BIT_INDEX = 1 << 30


class Shape(NamedTuple):
    samples: int
    channels: int
    positions: int
    group_channels: int


class Strides(NamedTuple):
    sample: int = 0
    channel: int = 0
    position: int = 0


def forward(plan: Plan, problem: Problem, step: Forward) -> None:
    """Plan the launches that write `out`, and the statistics if `step` has room for them."""
    parameters = {"weight": step.weight, "bias": step.bias, **_saved(step.saved)}
    if teams := row_teams(problem, plan.target):
        return _launch_rows(plan, problem, teams, parameters)
    vectors = tilings.vectorize(problem, plan.real, _threads(plan), plan.target.arch)
    if fused := tilings.fused_tiling(vectors, plan.target):
        return _launch_tiles(plan, fused, _partials(plan, fused), parameters)
    # The first pass is the same whatever follows it, and so is compiled once.
    reduce = tilings.reduce_tiling(
        replace(vectors, problem=replace(problem.only("x"), activation=IDENTITY)), plan.target
    )
    partials = _partials(plan, reduce)
    _launch_tiles(plan, reduce, partials, dict.fromkeys(parameters))
    return _launch_tiles(
        plan, tilings.apply_tiling(vectors, reduce, plan.target), _merged(plan, problem, partials), parameters
    )


def backward(plan: Plan, problem: Problem, step: Backward) -> None:
    """Plan the launches that write the gradients."""

    def parameter_terms(sources: int, repeat: int = 1) -> View | None:
        shape = sources, problem.channels, repeat, 2
        return plan.empty(shape, plan.real) if step.has_parameter_gradients else None

    saved = _saved(step.saved)
    if teams := row_teams(problem, plan.target):
        terms = parameter_terms(teams.rows.parts, problem.positions)
        _launch_rows(plan, problem, teams, saved | {"parameter_terms": terms})
    else:
        vectors = tilings.vectorize(problem, plan.real, _threads(plan), plan.target.arch)
        first = tilings.fused_tiling(vectors, plan.target) if problem.has_results else None
        first = first or tilings.reduce_tiling(replace(vectors, problem=problem.without_addend()), plan.target)
        terms, partials = parameter_terms(first.parts * problem.samples), _partials(plan, first)
        _launch_tiles(plan, first, partials, saved | {"parameter_terms": terms})
        if first.phase == Phase.REDUCE and problem.has_results:
            second = tilings.apply_tiling(vectors, first, plan.target)
            _launch_tiles(plan, second, _merged(plan, problem, partials), saved | {"parameter_terms": None})
    if terms is not None:
        _sum_parameter_terms(plan, problem, terms, step)


def _launch_tiles(plan: Plan, tiling: Tiling, partials: View | None, parameters: dict[str, Argument]) -> None:
    vectors, problem = tiling.vectors, tiling.vectors.problem
    constants = {"PHASE": tiling.phase, "PLANES": problem.has_planes, "RAGGED": vectors.is_ragged, "VEC": vectors.vec}
    constants |= {"ITEMS": vectors.budget.items, "BUFFER_BYTES": tiling.buffer_bytes}
    tensors, strides = _tensors(problem, problem.tensors), _strides(problem, problem.tensors)
    if problem.is_backward:
        addend = tensors["addend"] = problem.tensors.get("dx_addend")
        constants["ADDS_TO_DX"], strides["addend"] = addend is not None, addend.strides if addend else ()
    plan.launch(
        BACKWARD if problem.is_backward else FORWARD,
        tiling.grid,
        constants | _formula(problem),
        **tensors,
        **{f"{name}_strides": Strides(*each) for name, each in strides.items()},
        shape=Shape(problem.samples, problem.channels, problem.positions, problem.group_channels),
        division=tiling.division,
        partials=partials,
        sources=partials.shape[1] if partials else 0,
        **parameters,
        eps=problem.eps,
        slope=problem.activation.slope,
    )


def _launch_rows(plan: Plan, problem: Problem, teams: RowTeams, parameters: dict[str, Argument]) -> None:
    strides = _strides(problem, teams.tensors)
    plan.launch(
        ROWS_BACKWARD if problem.is_backward else ROWS,
        teams.grid,
        {"VEC": teams.vec, "TEAM": teams.team, "ITEMS": teams.items, **_formula(problem)},
        **_tensors(problem, teams.tensors),
        **{f"{name}_stride": each[0] if each else 0 for name, each in strides.items()},
        rows=teams.rows,
        **parameters,
        eps=problem.eps,
        slope=problem.activation.slope,
    )


def _partials(plan: Plan, tiling: Tiling) -> View | None:
    """Room for each block's sums of each group, as (groups, sources, fields), unless they never leave the block."""
    problem = tiling.vectors.problem
    if tiling.phase == Phase.BOTH and tiling.parts == 1:
        return None
    fields = stored_bytes(plan.real, problem.is_backward) // plan.real.itemsize
    return plan.empty((problem.samples * problem.groups, tiling.sources, fields), plan.real)


def _merged(plan: Plan, problem: Problem, partials: View | None) -> View:
    """Few enough sums for each group that every block of the second pass can merge them for itself."""
    assert partials is not None
    groups, sources, fields = partials.shape
    if sources <= _FAN_IN:
        return partials
    threads, totals = _threads(plan), plan.empty((groups, 1, fields), plan.real)
    across = max(threads // next_power_of_two(ceil_div(sources, _FAN_IN)), 1)
    grid = Grid(ceil_div(groups, across), threads, dependent_launch=True)
    plan.launch(
        MERGE, grid, _sums(problem), partials=partials, totals=totals, groups=groups, sources=sources, across=across
    )
    return totals


def _sum_parameter_terms(plan: Plan, problem: Problem, terms: View, step: Backward) -> None:
    sources, channels, repeat, _ = terms.shape
    threads = _threads(plan)
    across = min(max(threads // next_power_of_two(ceil_div(sources * repeat, _FAN_IN)), 1), 32)
    plan.launch(
        PARAMETER_GRADIENTS,
        Grid(ceil_div(channels, across), threads, dependent_launch=True),
        _sums(problem),
        terms=terms,
        dweight=step.dweight,
        dbias=step.dbias,
        sources=sources,
        channels=channels,
        repeat=repeat,
        across=across,
    )


def _threads(plan: Plan) -> int:
    """A block's threads. Forward's buffer takes 144 bytes for each, and OpenCL promises only 32 KB."""
    return min(tilings.THREADS, plan.target.max_threads, next_power_of_two(plan.target.shared_bytes // 160 + 1) // 2)


def _sums(problem: Problem) -> dict[str, Any]:
    """The constants of partial.cl."""
    is_huge = problem.x.size > _MOST_32_BIT_INDEX
    return {"BACKWARD": problem.is_backward, "WIDE_INDICES": is_huge, "WIDE_COUNTS": is_huge, "ACTIVATION": IDENTITY.c}


def _formula(problem: Problem) -> dict[str, Any]:
    return _sums(problem) | {"ACTIVATION": problem.activation.c, "RESIDUAL": "residual" in problem.tensors}


def _tensors(problem: Problem, views: Mapping[str, View]) -> dict[str, View | None]:
    names = ("x", "dy", "residual", "dx", "dresidual") if problem.is_backward else ("x", "residual", "out")
    return {name: views.get(name) for name in names}


def _strides(problem: Problem, views: Mapping[str, View]) -> dict[str, tuple[int, ...]]:
    """The strides that the kernel takes: none for a missing tensor, and those of `dx` for `dresidual` too."""
    strides = {name: view.strides if view else () for name, view in _tensors(problem, views).items()}
    if shared := strides.pop("dresidual", None):
        strides["dx"] = shared
    return strides


def _saved(saved: Statistics | None) -> dict[str, Argument]:
    return {f"saved_{name}": getattr(saved, name, None) for name in Statistics._fields}
