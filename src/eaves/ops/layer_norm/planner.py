"""The planners of layer and RMS norm: they check the arrays, and hand a `Problem` to the back end."""

import math
from typing import Any, NamedTuple

from eaves.ops.common.norm import ShapeAndType, new_gradient
from eaves.ops.layer_norm.problem import Layout, Options, Problem
from eaves.runtime import checks
from eaves.runtime.copy import copy, fill
from eaves.runtime.dtypes import DType, promoted
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import Shape, View


class Arrays(NamedTuple):
    """Forward's arrays, of any kind, and its scalar, in the order in which its planner takes them."""

    x: Any
    out: Any = None
    skip: Any = None
    weight: Any = None
    bias: Any = None
    eps: Any = 0.0


class BackwardArrays(NamedTuple):
    """Backward's arrays, of any kind, and its scalar, in the order in which its planner takes them."""

    x: Any
    """The sum s, if forward had a skip."""
    dy: Any
    """It is None if only the sum was used."""
    dsum: Any
    statistics: Any
    weight: Any
    bias: Any
    """Only an activation's gradient depends on it."""
    eps: Any


class Result(NamedTuple):
    """What forward's caller wants, beside the type of y."""

    has_sum: bool = False
    is_contiguous: bool = False
    """Whether y is contiguous, as a module's is. Otherwise it has the memory order of x."""


class Wanted(NamedTuple):
    """The gradients that backward makes."""

    x: bool
    weight: ShapeAndType | None
    bias: ShapeAndType | None
    cast: DType | None = None
    """A second type in which to make dx. Where x and skip differ in type, each needs it in its own."""


def check_forward(arrays: Arrays, options: Options) -> range:
    """Check views or tensors, and return the normalized axes."""
    axes = options.normalized_axes(arrays.x.shape)
    for name in ("skip", "out"):
        checks.shape(name, getattr(arrays, name), arrays.x.shape)
    for name in ("weight", "bias"):
        checks.shape(name, getattr(arrays, name), options.parameter_shape(arrays.x.shape))
    return axes


@planned(writes=["out"], in_place=[("out", "x"), ("out", "skip")], scalars=["eps"])
def forward(
    plan: Plan, arrays: Arrays, /, options: Options, dtype: DType | None, result: Result, saves: bool
) -> tuple[View | None, ...]:
    """Returns y, s and the statistics. With `saves` there are statistics, and an s if it is not x itself."""
    x, out, skip, weight, bias, eps = arrays
    layout = Layout(plan, x, check_forward(arrays, options), options.modulates)
    if dtype is not None:
        checks.dtype("out", out, dtype)
    sum_type = promoted(x.dtype, (skip or x).dtype)
    dtype = sum_type if dtype is None else dtype
    y = out or (plan.empty(x.shape, dtype) if result.is_contiguous else plan.empty_like(x, dtype))
    plan.compute_in(sum_type, y.dtype)
    s = plan.empty_like(x, sum_type) if result.has_sum or (saves and skip) else None
    statistics = plan.empty(options.statistics_shape(x.shape), plan.real, layout.statistics_order) if saves else None
    if plan.is_outline:
        return y, s, statistics

    if x.size:
        tensors = layout.tensors({"x": x, "skip": skip}, {"out": y, "s": s})
        vectors = layout.parameter(weight), layout.parameter(bias), *layout.statistics(statistics)
        plan.back_end(__package__).forward(plan, Problem(tensors, layout.is_columns, *vectors, options, sum_type, eps))
        layout.finish()
    elif statistics is not None:
        fill(plan, statistics, math.nan)
    return y, s, statistics


@planned(scalars=["eps"])
def backward(plan: Plan, arrays: BackwardArrays, /, options: Options, wanted: Wanted) -> tuple[View | None, ...]:
    """Returns dx, dweight, dbias, and dx in the type `wanted.cast`."""
    s, dy, dsum, statistics, weight, bias, eps = arrays
    layout = Layout(plan, s, check_forward(Arrays(s, weight=weight, bias=bias), options), options.modulates)
    checks.shape("dy", dy, s.shape)
    checks.shape("dsum", dsum, s.shape)
    checks.shape("statistics", statistics, options.statistics_shape(s.shape))
    plan.compute_in(s.dtype, statistics.dtype)
    if statistics.dtype != plan.real:
        raise TypeError(f"s must have the dtype that it had in forward, not {s.dtype}")
    dx = plan.empty_like(s) if wanted.x else None
    cast_dx = None if wanted.cast is None else plan.empty_like(s, wanted.cast)
    dweight, dbias = (
        dy and _new_gradient(plan, form, options.parameter_shape(s.shape)) for form in (wanted.weight, wanted.bias)
    )
    if plan.is_outline:
        return dx, dweight, dbias, cast_dx

    if dy is None:
        for gradient in filter(None, (dx, cast_dx)):
            copy(plan, gradient, dsum)
    elif s.size == 0:
        for sums in filter(None, (dweight, dbias)):
            fill(plan, sums, 0.0)
    elif dx or cast_dx or dweight or dbias:
        read = {"s": s, "dy": dy, "dsum": (dx or cast_dx) and dsum}
        tensors = layout.tensors(read, {"dx": dx, "cast_dx": cast_dx})
        bias = bias if options.activation else None
        vectors = layout.parameter(weight), layout.parameter(bias), *layout.statistics(statistics)
        problem = Problem(tensors, layout.is_columns, *vectors, options, s.dtype, eps)
        plan.back_end(__package__).backward(plan, problem, layout.gradient(dweight), layout.gradient(dbias))
        layout.finish()
    return dx, dweight, dbias, cast_dx


def _new_gradient(plan: Plan, form: ShapeAndType | None, shape: Shape) -> View | None:
    dtype = plan.real if form is None or form.dtype is None else form.dtype
    return new_gradient(plan, form and ShapeAndType(shape, dtype), 0)
