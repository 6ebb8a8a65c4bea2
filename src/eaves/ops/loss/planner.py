"""The losses' planners: they check the arrays, bring them to a `Problem`, and hand that to the back end.

`forward` and `backward` serve whole rows. For rows that are split over several devices, forward's two halves are
planners of their own: `summarise_shard` and `finish_shards`, between which the devices exchange their partial sums.
"""

import math
from typing import Any, NamedTuple

from eaves.ops.loss.problem import EXCESS, MAXIMUM, PARTIAL_FIELDS, Options, Problem, Results
from eaves.runtime import checks
from eaves.runtime.arrays import kinds
from eaves.runtime.copy import copy, copy_of, fill, gapless
from eaves.runtime.dtypes import INTEGERS, int64
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View


class Arrays(NamedTuple):
    """Forward's arrays, of any kind, in the order in which the planners take them."""

    x: Any
    target: Any
    weight: Any = None


class BackwardArrays(NamedTuple):
    """Backward's arrays, of any kind, in the order in which its planner takes them."""

    x: Any
    target: Any
    weight: Any
    statistics: Any
    dy: Any
    dentropy: Any


def check_shapes(arrays: Arrays, options: Options) -> tuple[int, ...]:
    """Check views or tensors, and return the shape of the rows."""
    x, target, weight = arrays
    axis = options.class_axis(x.ndim)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    checks.shape(options.target_name(), target, shape)
    checks.shape("weight", weight, (x.shape[axis],))
    return shape


def checked_target(target: Any, options: Options, classes: float) -> Any:
    """The target, ready to be an operand. One that lies on the host must be a class, or be ignored."""
    name = options.target_name()
    values = kinds[type(target)].on_host(name, target)
    if values is None:
        return target
    if values.size == 0:
        return values.astype(int64)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    if values.min() >= 0 and values.max() < classes:  # This is several times quicker than the search below.
        return values
    is_wrong = ((values < 0) | (values >= classes)) & (values != options.ignore_index)
    if is_wrong.any():
        raise ValueError(
            f"{name} must lie in [0, {classes}) or be the ignore_index {options.ignore_index}, "
            f"but holds {values[is_wrong][0]}"
        )
    return values


@planned(integers=["target"])
def forward(plan: Plan, arrays: Arrays, /, options: Options, saves: bool, keeps: bool) -> tuple[View | None, ...]:
    """Returns y, the entropy, with `saves` the statistics, and with `keeps` copies of the target and the weight."""
    x, target, weight = arrays
    _check(plan, arrays, options)
    results = _results(plan, arrays, options, saves)
    if plan.is_outline:
        return *results, *(plan.empty_like(view) if view and keeps else None for view in (target, weight))
    problem = _problem(plan, arrays, options)
    if x.size:
        plan.back_end(__package__).forward(plan, problem, results)
    else:
        _finish(plan, problem, _no_classes(plan, problem), results)
    return *results, *(copy_of(plan, view) if view and keeps else None for view in (target, weight))


@planned(integers=["target"], writes=["out"], in_place=[("out", "x")])
def backward(plan: Plan, arrays: BackwardArrays, out: View | None, /, options: Options) -> View:
    x, target, weight, statistics, dy, dentropy = arrays
    shape = check_shapes(Arrays(x, target, weight), options)
    checks.shape("dy", dy, shape if options.reduction == "none" else ())
    checks.shape("dentropy", dentropy, shape)
    checks.shape("out", out, x.shape)
    checks.dtype("out", out, x.dtype)
    checks.shape("statistics", statistics, (options.statistics_size(target.size, weight is not None),))
    plan.compute_in(x.dtype)
    if statistics.dtype != plan.real:
        raise TypeError(f"x must have the dtype that it had in forward, not {x.dtype}")
    out = out or plan.empty_like(x)
    if plan.is_outline or x.size == 0:
        return out
    if dy is None:
        dy = plan.empty((), plan.real)
        fill(plan, dy, 0.0)
    dx = out if x.ndim <= MOST_DIMS + 1 or out.is_contiguous else plan.empty(x.shape, x.dtype)
    problem = _problem(plan, Arrays(x, target, weight), options, dx=dx, dy=dy, dentropy=dentropy)
    plan.back_end(__package__).backward(plan, problem, gapless(plan, statistics))
    if dx is not out:
        copy(plan, out, dx)
    return out


@planned(integers=["target"])
def summarise_shard(plan: Plan, arrays: Arrays, /, options: Options) -> View:
    """The partial sums of this shard of each row, as `(1, PARTIAL_FIELDS, rows)`."""
    problem = _problem(plan, arrays, options)
    return plan.back_end(__package__).summarise(plan, problem) if arrays.x.size else _no_classes(plan, problem)


@planned(integers=["target"])
def finish_shards(plan: Plan, arrays: Arrays, partials: View, /, options: Options) -> tuple[View | None, ...]:
    """Returns y, the entropy and the statistics, from all shards' partial sums: `(shards, PARTIAL_FIELDS, rows)`."""
    x, target, weight = arrays
    # x is not read. Without its strides, every rank sums the rows in the same order.
    problem = _problem(plan, Arrays(x.with_axes(x.shape, [0] * x.ndim), gapless(plan, target), weight), options)
    results = _results(plan, arrays, options, saves=True)
    _finish(plan, problem, partials, results)
    return tuple(results)


def _check(plan: Plan, arrays: Arrays, options: Options) -> None:
    check_shapes(arrays, options)
    if arrays.target.dtype not in INTEGERS:
        raise TypeError(f"{options.target_name()} must hold integers, not {arrays.target.dtype}")
    plan.compute_in(arrays.x.dtype)


def _problem(plan: Plan, arrays: Arrays, options: Options, **gradients: View | None) -> Problem:
    x, target, weight = arrays
    _check(plan, arrays, options)
    weight = weight and gapless(plan, weight)
    problem = Problem.of(x, target, weight, options, **gradients)
    if problem.target.ndim <= MOST_DIMS:
        return problem
    # Contiguous arrays merge into fewer axes than a kernel takes.
    gradients = {name: view and gapless(plan, view) for name, view in gradients.items()}
    return Problem.of(gapless(plan, x), gapless(plan, target), weight, options, **gradients)


def _results(plan: Plan, arrays: Arrays, options: Options, saves: bool) -> Results:
    target = arrays.target
    return Results(
        y=plan.empty(target.shape if options.reduction == "none" else (), plan.real),
        entropy=plan.empty(target.shape, plan.real) if options.returns_entropy else None,
        statistics=plan.empty((options.statistics_size(target.size, bool(arrays.weight)),), plan.real)
        if saves
        else None,
    )


def _finish(plan: Plan, problem: Problem, partials: View, results: Results) -> None:
    if problem.rows:
        plan.back_end(__package__).finish(plan, problem, partials, results)
        return
    fill(plan, results.y, math.nan if problem.options.reduction == "mean" else 0.0)
    if results.statistics:
        fill(plan, results.statistics, 0.0)


def _no_classes(plan: Plan, problem: Problem) -> View:
    """The partial sums of rows without any elements."""
    partials = plan.empty((1, PARTIAL_FIELDS, problem.rows), plan.real)
    fill(plan, partials, 0.0)
    fill(plan, partials.select(1, MAXIMUM), -math.inf)
    fill(plan, partials.select(1, EXCESS), -1.0)
    return partials
