"""What batch and group norm share on the host: their parameters, and what forward hands to backward."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from eaves.runtime import checks
from eaves.runtime.arrays import as_array, is_tensor, kinds
from eaves.runtime.copy import copy_of
from eaves.runtime.dtypes import DType, float64, native
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.view import Shape, View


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


class Form(NamedTuple):
    """The shape and type of a parameter, and so of its gradient. `Form()` is flat, and has the compute type."""

    shape: Shape | None = None
    dtype: DType | None = None


class Wanted(NamedTuple):
    """The inputs whose gradients backward makes."""

    x: bool
    weight: Form | None
    bias: Form | None
    residual: bool

    def narrowed(self, wrt: Any) -> "Wanted":
        """From the inputs that forward had, to those that backward's argument `wrt` names."""
        if wrt is None:
            return self
        names = checks.subset("wrt", wrt, self._fields)
        weight = (self.weight or Form()) if "weight" in names else None
        bias = (self.bias or Form()) if "bias" in names else None
        return Wanted("x" in names, weight, bias, "residual" in names)


class HoldsResidual:
    """A `saved` whose residual may be the caller's own tensor. Then it has that tensor's version in forward."""

    _residual: Any
    _residual_version: int | None

    def _check_residual(self) -> None:
        if self._residual_version is None:
            return
        from eaves.runtime.pytorch.private import storage

        if storage.version_of(self._residual) not in (None, self._residual_version):
            raise ValueError("residual has been changed in place since forward, but backward needs its old values")

    def __getstate__(self) -> dict[str, Any]:
        self._check_residual()
        return vars(self) | {"_residual_version": None}  # A loaded tensor counts its versions anew.


def checked_eps(eps: Any) -> float:
    checked = checks.finite("eps", eps)
    if checked < 0:
        raise ValueError(f"eps must be 0 or more, not {checked}")
    return checked


def check_parameter(name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    flat = (math.prod(expected),)
    if tuple(shape) != flat and tuple(shape) != tuple(expected):
        also = f" or {tuple(expected)}" if len(expected) > 1 else ""
        raise ValueError(f"{name} must have shape {flat}{also}, one number for each channel, not {tuple(shape)}")


def form_of(name: str, parameter: Any) -> Form | None:
    if parameter is None:
        return None
    array = as_array(name, parameter)
    described = kinds[type(array)].describe(name, array) if is_tensor(array) else array
    return Form(described.shape, native(described.dtype)[0])


def new_gradient(plan: Plan, form: Form | None, channels: int) -> View | None:
    if form is None:
        return None
    if form.shape is None or form.dtype is None:
        return plan.empty((channels,), plan.real)
    return plan.empty(tuple(form.shape), plan.real if form.dtype == float64 and not plan.target.fp64 else form.dtype)


@planned(integers=["array"])
def snapshot(plan: Plan, array: View, /) -> View:
    return copy_of(plan, array)
