"""Group norm's planners: they check the arrays, bring them to a `Problem`, and hand that to the back end."""

import math
from typing import Any, NamedTuple

from eaves.ops.common.activations import Activation
from eaves.ops.common.norm import Wanted, check_parameter, new_gradient
from eaves.ops.group_norm.problem import Backward, Forward, Layout, Problem, Statistics, checked_axis, usable_eps
from eaves.runtime import checks
from eaves.runtime.copy import fill, gapless
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import View


class Arrays(NamedTuple):
    """Forward's arrays, of any kind, and its scalar, in the order in which its planner takes them."""

    x: Any
    out: Any = None
    residual: Any = None
    weight: Any = None
    bias: Any = None
    eps: Any = 0.0


class BackwardArrays(NamedTuple):
    """Backward's arrays, of any kind, and its scalar, in the order in which its planner takes them."""

    x: Any
    dy: Any
    statistics: Any
    residual: Any
    eps: Any
    dx_addend: Any = None
    """The gradient of an alias of x, which is added to dx. Only a GPU has kernels that take one."""


class Options(NamedTuple):
    """Forward's arguments other than `Arrays` and `dtype`, checked."""

    groups: int
    axis: int
    """The channel axis."""
    activation: Activation


def check_forward(arrays: Arrays, options: Options, dtype: Any) -> int:
    """Check views or tensors, for a result of this type. Returns the channel axis, counted from the front."""
    x = arrays.x
    axis = checked_axis(x.shape, options.axis, options.groups)
    for name, array in (("residual", arrays.residual), ("out", arrays.out)):
        checks.shape(name, array, x.shape)
        checks.dtype(name, array, dtype)
    for name, parameter in (("weight", arrays.weight), ("bias", arrays.bias)):
        if parameter is not None:
            check_parameter(name, parameter.shape, [x.shape[axis]])
    return axis


@planned(writes=["out"], in_place=[("out", "x"), ("out", "residual")], scalars=["eps"])
def forward(
    plan: Plan, arrays: Arrays, /, options: Options, dtype: DType | None, saves: bool
) -> tuple[View | None, ...]:
    """Returns y and, with `saves`, the statistics."""
    x, out, residual, weight, bias, eps = arrays
    dtype = (out or x).dtype if dtype is None else dtype
    axis = check_forward(arrays, options, dtype)
    plan.compute_in(x.dtype, dtype)
    y, channels = out or plan.empty_like(x, dtype), x.shape[axis]
    saved = plan.empty((Statistics.size(x.shape[0], options.groups, channels),), plan.real) if saves else None
    if plan.is_outline:
        return y, saved
    if x.size:
        layout = Layout(plan, x, axis)
        problem = _problem(layout, options, eps, {"x": x, "residual": residual}, {"out": y})
        statistics = None if saved is None else Statistics.within(saved, channels)
        step = Forward(weight and gapless(plan, weight), bias and gapless(plan, bias), statistics)
        plan.back_end(__package__).forward(plan, problem, step)
        layout.finish()
    elif saved is not None:
        fill(plan, saved, math.nan)
    return y, saved


@planned(scalars=["eps"])
def backward(
    plan: Plan, arrays: BackwardArrays, /, options: Options, dtype: DType, wanted: Wanted
) -> tuple[View | None, ...]:
    """Returns dx, dweight, dbias and dresidual. `dtype` is that of forward's result."""
    x, dy, saved, residual, eps, dx_addend = arrays
    axis = check_forward(Arrays(x, residual=residual), options, dtype)
    channels = x.shape[axis]
    checks.shape("dy", dy, x.shape)
    checks.shape("dx_addend", dx_addend, x.shape)
    checks.dtype("dx_addend", dx_addend, x.dtype)
    checks.shape("statistics", saved, (Statistics.size(x.shape[0], options.groups, channels),))
    plan.compute_in(x.dtype, dtype)
    if saved.dtype != plan.real:
        raise TypeError(f"x must have the dtype that it had in forward, not {x.dtype}")
    dx, dresidual = plan.empty_like(x) if wanted.x else None, plan.empty_like(x, dtype) if wanted.residual else None
    dweight, dbias = (new_gradient(plan, each, channels) for each in (wanted.weight, wanted.bias))
    results = dx, dweight, dbias, dresidual

    if plan.is_outline:
        return results
    if x.size == 0:
        for sums in filter(None, (dweight, dbias)):
            fill(plan, sums, 0.0)
    elif any(results):
        layout = Layout(plan, x, axis)
        read = {"x": x, "dy": dy, "residual": residual, "dx_addend": dx_addend}
        problem = _problem(layout, options, eps, read, {"dx": dx, "dresidual": dresidual})
        step = Backward(Statistics.within(gapless(plan, saved), channels), dweight, dbias)
        plan.back_end(__package__).backward(plan, problem, step)
        layout.finish()
    return results


def _problem(layout: Layout, options: Options, eps: Any, read: dict[str, Any], written: dict[str, Any]) -> Problem:
    tensors = {name: layout.read(view) for name, view in read.items() if view}
    tensors |= {name: layout.write(view) for name, view in written.items() if view}
    eps = usable_eps(eps, math.prod(tensors["x"].shape[1:]) // options.groups)
    return Problem(tensors, options.groups, layout.has_planes, eps, options.activation)
