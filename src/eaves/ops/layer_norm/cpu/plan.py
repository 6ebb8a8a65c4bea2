"""Cut layer norm's work on the CPU into tasks, each a run of tiles."""

from eaves.ops.layer_norm.cpu import kernels
from eaves.ops.layer_norm.cpu.tiles import KEPT_BYTES, RUN, Tiling
from eaves.ops.layer_norm.problem import Problem
from eaves.runtime import symbolic
from eaves.runtime.plan import Argument, CpuKernel, Plan, Tasks
from eaves.runtime.view import ALIGNMENT, View, ceil_div

_FORWARD_TASKS = 1024
_BACKWARD_TASKS = 64
"""Each task leaves a row of terms for each parameter, so backward makes few, as long as `RUN` allows."""
_FEWEST_ROWS_PER_TERM = 4


def forward(plan: Plan, problem: Problem) -> None:
    tiling = _tiling(plan, problem)
    tiles = _tiles(plan, problem, tiling)
    _launch(plan, kernels.forward, problem, tiling, tiles, ceil_div(tiles, _FORWARD_TASKS))


def backward(plan: Plan, problem: Problem, dweight: View | None, dbias: View | None) -> None:
    tiling = _tiling(plan, problem)
    tiles, fewest = _tiles(plan, problem, tiling), 1 if problem.is_columns else _FEWEST_ROWS_PER_TERM
    steps = symbolic.minimum(symbolic.maximum(ceil_div(tiles, _BACKWARD_TASKS), fewest), RUN)
    shape = ceil_div(tiles, steps), problem.width
    weight_terms, bias_terms = (view and plan.empty(shape, plan.real) for view in (dweight, dbias))
    _launch(plan, kernels.backward, problem, tiling, tiles, steps, weight_terms=weight_terms, bias_terms=bias_terms)
    for terms, total in ((weight_terms, dweight), (bias_terms, dbias)):
        if terms:
            tasks = Tasks(ceil_div(problem.width, plan.lanes), terms.nbytes)
            plan.launch(kernels.sum_terms, tasks, terms=terms, total=total)


def _tiling(plan: Plan, problem: Problem) -> Tiling:
    # A tile of columns reads several cache lines of each channel, if there are that many rows side by side.
    registers = 4 if problem.is_columns and problem.shape[-2] >= 4 * plan.lanes else 1
    vectors = problem.width if problem.is_columns else ceil_div(problem.width, plan.lanes)
    names = ("dx", "cast_dx") if problem.is_backward else ("out", "s")
    results = [problem.in_memory_order(problem.tensors[name]) for name in names if name in problem.tensors]
    return Tiling(
        problem.is_columns,
        registers,
        is_long=vectors > RUN,
        keeps=vectors * registers * plan.target.vector_bytes <= KEPT_BYTES,
        nontemporal=plan.bypasses_cache(sum(view.nbytes for view in results))
        and all(view.has_vectors(ALIGNMENT // view.itemsize) for view in results),
    )


def _tiles(plan: Plan, problem: Problem, tiling: Tiling) -> int:
    if not problem.is_columns:
        return problem.rows
    adjacent = problem.shape[-2]
    return problem.rows // adjacent * ceil_div(adjacent, tiling.registers * plan.lanes)


def _launch(
    plan: Plan, kernel: CpuKernel, problem: Problem, tiling: Tiling, tiles: int, steps: int, **more: Argument
) -> None:
    options = problem.options
    formula = kernels.Formula(options.centres, options.activation.generic, problem.sum_type)
    plan.launch(
        kernel,
        Tasks(ceil_div(tiles, steps), 2 * problem.nbytes),
        {"formula": formula, "tiling": tiling},
        **{name: problem.in_memory_order(view) for name, view in problem.tensors.items()},
        weight=problem.weight,
        bias=problem.bias,
        mean=problem.mean,
        var=problem.var,
        eps=problem.eps,
        slope=options.activation.slope,
        steps=steps,
        **more,
    )
