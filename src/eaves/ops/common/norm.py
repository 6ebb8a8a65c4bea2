"""What batch and group norm share on the host: their parameters, and their gradients."""

import math
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from eaves.runtime import checks
from eaves.runtime.arrays import as_array, is_tensor, kinds
from eaves.runtime.dtypes import DType, float64, native
from eaves.runtime.plan import Plan
from eaves.runtime.saved import Saved
from eaves.runtime.signature import Call, Sizes, replaced
from eaves.runtime.view import View


class Phase(IntEnum):
    """Which passes over x a launch runs: the one that reduces, the one that writes, or both."""

    BOTH = 0
    REDUCE = 1
    APPLY = 2


class Gradients(NamedTuple):
    """The result of a norm's backward. A gradient that was not asked for is None."""

    dx: Any
    dweight: Any
    dbias: Any
    dresidual: Any


class ShapeAndType(NamedTuple):
    """The shape and type of a parameter, and so of its gradient. `ShapeAndType()` is flat, and has the compute type."""

    shape: Sizes | None = None
    dtype: DType | None = None


class Wanted(NamedTuple):
    """The inputs whose gradients backward makes."""

    x: bool
    weight: ShapeAndType | None
    bias: ShapeAndType | None
    residual: bool

    def narrowed(self, wrt: Any) -> "Wanted":
        """From the inputs that forward had, to those that backward's argument `wrt` names."""
        if wrt is None:
            return self
        names = checks.subset("wrt", wrt, self._fields)
        weight = (self.weight or ShapeAndType()) if "weight" in names else None
        bias = (self.bias or ShapeAndType()) if "bias" in names else None
        return Wanted("x" in names, weight, bias, "residual" in names)


def gradients(saved: Saved, dy: Any, x: Any, wrt: Any) -> Gradients:
    """The backward function of a norm, whose backward operation has the option `wanted`."""
    checks.given("dy", dy)
    # Autograd passes dy on as the gradient of a residual where it can, but this function always makes one.
    had = replaced(saved._call().wanted, residual="residual" in saved._given)
    dx, dweight, dbias, dresidual, *_ = saved._backward(x, dy=dy, wanted=had.narrowed(wrt))
    return Gradients(dx, dweight, dbias, dresidual)


def wanted_of(call: Call, names: Collection[str]) -> Wanted:
    """For a forward call of which these operands want a gradient."""
    weight = shape_and_type("weight", call.weight, call.x) if "weight" in names else None
    bias = shape_and_type("bias", call.bias, call.x) if "bias" in names else None
    return Wanted("x" in names, weight, bias, "residual" in names)


def as_number(value: Any) -> Any:
    """PyTorch takes a 0-d tensor for a number, and reads it on the host."""
    return value.item() if is_tensor(value) and value.ndim == 0 else value


def checked_eps(eps: Any, x: Any = None) -> float:
    checked = checks.normal("eps", eps if type(eps) is float else as_number(eps), x)
    if checked < 0:
        raise ValueError(f"eps must be 0 or more, not {checked}")
    return checked


def check_parameter(name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    flat = (math.prod(expected),)
    if tuple(shape) != flat and tuple(shape) != tuple(expected):
        also = f" or {tuple(expected)}" if len(expected) > 1 else ""
        raise ValueError(f"{name} must have shape {flat}{also}, one number for each channel, not {tuple(shape)}")


def shape_and_type(name: str, array: Any, x: Any) -> ShapeAndType:
    """The type is PyTorch's if x is a tensor, and else NumPy's."""
    if is_tensor(x):
        return ShapeAndType(tuple(array.shape), array.dtype)
    array = as_array(name, array)
    described = kinds[type(array)].describe(name, array) if is_tensor(array) else array
    return ShapeAndType(described.shape, native(described.dtype)[0])


def new_gradient(plan: Plan, parameter: ShapeAndType | None, channels: int) -> View | None:
    if parameter is None:
        return None
    if parameter.shape is None or parameter.dtype is None:
        return plan.empty((channels,), plan.real)
    return plan.empty(
        tuple(parameter.shape), plan.real if parameter.dtype == float64 and not plan.target.fp64 else parameter.dtype
    )
