"""Choose softmax's CPU kernel, and cut its work into tasks: a row, a part of one, a run of short rows or a tile."""

from collections.abc import Mapping
from typing import Any

from eaves.ops.softmax.cpu import kernels
from eaves.ops.softmax.problem import Problem
from eaves.runtime.plan import CpuKernel, Plan, Tasks
from eaves.runtime.view import ALIGNMENT, View, ceil_div

# A row is cut into parts if it would not stay in a core's own cache, or if there are too few rows for the threads.
_LONGEST_ROW_BYTES = 512 << 10
_FEW_ROWS = 8
_SHORTEST_PART = 8192
_MOST_PARTS = 256

_ARITHMETIC = 3
"""An exponential takes about as long as moving this many times its bytes."""


def solve(plan: Plan, problem: Problem) -> None:
    nontemporal, width, formula = _bypasses_cache(plan, problem), problem.width, problem.formula
    is_long = width * problem.x.itemsize > _LONGEST_ROW_BYTES
    if problem.is_columns:
        _columns(plan, problem, nontemporal)
    elif problem.is_packed and (2 * width <= plan.lanes or width == plan.lanes):
        _packed_rows(plan, problem, nontemporal)
    elif problem.along == 1 and (is_long or (problem.rows < _FEW_ROWS and width >= 4 * _SHORTEST_PART)):
        # A result that stays in the cache can hold the exponentials, unless it would round them or is read itself.
        can_hold = problem.out.dtype == plan.real and not (nontemporal or formula.blends)
        keeps = can_hold and formula.reuses_exponentials and formula.subtracts_max
        finish(plan, problem, summarise(plan, problem, _parts(problem), keeps), keeps)
    else:
        fits_buffer = problem.along == 1 and width * plan.real.itemsize <= kernels.ROW_BYTES
        constants = {
            "outer": problem.outer,
            "keeps_exponentials": formula.reuses_exponentials and fits_buffer,
            "is_long": width > kernels.RUN * plan.lanes,
            "nontemporal": nontemporal and plan.bypasses_cache_by_rows(problem.out),
        }
        _launch(plan, kernels.rows, problem.rows, problem, constants)


def _packed_rows(plan: Plan, problem: Problem, nontemporal: bool) -> None:
    is_aligned = problem.out.misalignment(ALIGNMENT // problem.out.itemsize) == 0 and plan.lanes % problem.width == 0
    # Forward is one long chain of dependent instructions. Backward is short, and only loses by interleaving.
    registers = 1 if problem.formula.backward else 4
    tasks = ceil_div(problem.rows, kernels.RUN * (registers * plan.lanes // problem.width))
    constants = {"width": problem.width, "registers": registers, "nontemporal": nontemporal and is_aligned}
    _launch(plan, kernels.packed_rows, tasks, problem, constants)


def summarise(plan: Plan, problem: Problem, parts: int = 1, keeps_exponentials: bool = False) -> View:
    """Plan the first pass alone. It gives `(rows, parts, 2)`: each part's maximum and total."""
    summaries = plan.empty((problem.rows, parts, 2), plan.real)
    constants = {"keeps_exponentials": keeps_exponentials}
    _launch(plan, kernels.summarise_parts, problem.rows * parts, problem, constants, summaries=summaries)
    return summaries


def finish(plan: Plan, problem: Problem, summaries: View, keeps_exponentials: bool = False) -> None:
    """Plan the second pass alone, from `(rows, any, 2)` summaries that together cover each row."""
    parts = _parts(problem)
    constants = {"keeps_exponentials": keeps_exponentials, "nontemporal": _bypasses_cache(plan, problem)}
    arguments = {"summaries": summaries.permute((0, 2, 1)), "parts": parts}
    _launch(plan, kernels.finish_parts, problem.rows * parts, problem, constants, **arguments)


def _parts(problem: Problem) -> int:
    return min(ceil_div(problem.width, _SHORTEST_PART), _MOST_PARTS)


def _bypasses_cache(plan: Plan, problem: Problem) -> bool:
    return plan.bypasses_cache(problem.out.nbytes) and not problem.formula.blends


def _columns(plan: Plan, problem: Problem, nontemporal: bool) -> None:
    inner = problem.x.shape[-2]
    vectors = 4 if inner >= 4 * plan.lanes else 1
    tile = vectors * plan.lanes
    swapped = [*range(problem.outer - 1), problem.outer, problem.outer - 1]
    problem = problem.permute(swapped)
    constants = {
        "vectors": vectors,
        "keeps_tile": problem.x.shape[-2] * tile * plan.real.itemsize <= kernels.TILE_BYTES,
        "is_long": problem.x.shape[-2] > kernels.RUN,
        "nontemporal": nontemporal and problem.out.has_vectors(plan.lanes),
    }
    tasks = problem.x.size // (inner * problem.x.shape[-2]) * ceil_div(inner, tile)
    _launch(plan, kernels.columns, tasks, problem, constants)


def _launch(
    plan: Plan, kernel: CpuKernel, tasks: int, problem: Problem, constants: Mapping[str, int], **more: Any
) -> None:
    plan.launch(
        kernel,
        Tasks(tasks, _ARITHMETIC * problem.nbytes),
        {"formula": problem.formula, **constants},
        x=problem.x,
        dy=problem.dy,
        out=problem.out,
        **more,
        **problem.scalars,
    )
