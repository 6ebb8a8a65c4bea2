"""Group norm as PyTorch operators: for each, its kernels, its fake results, its decomposition and its gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.ops.common.norm import Form, Wanted
from eaves.ops.group_norm import planner
from eaves.ops.group_norm.planner import BackwardArrays, Options
from eaves.ops.group_norm.problem import Statistics
from eaves.ops.group_norm.pytorch import decomposition
from eaves.ops.group_norm.pytorch.decomposition import Groups, arrays_of, options_of
from eaves.runtime import checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.pytorch.gradient import Backward
from eaves.runtime.pytorch.operator import Operator
from eaves.runtime.pytorch.signature import Call, fields_of
from eaves.runtime.pytorch.tensors import fake_like

_SETTINGS = "int groups, int axis, str? activation, float slope, ScalarType dtype"


def settings_of(options: Options, dtype: torch.dtype) -> tuple[Any, ...]:
    """The values of `_SETTINGS`."""
    return options.groups, options.axis, options.activation.name, options.activation.slope, dtype


def _forward_kernels(call: Call) -> "partial[Any]":
    return partial(planner.forward, *arrays_of(call), options_of(call), NUMPY_TYPES[call.dtype], call.saves)


def _fake_forward(call: Call) -> tuple[Tensor | None, ...]:
    x, groups = call.x, Groups(call)
    size = Statistics.size(x.shape[0], call.groups, groups.channels)
    return fake_like(x, call.dtype), x.new_empty(size, dtype=groups.real) if call.saves else None


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    if not call.saves:
        raise ValueError("saves must be True where group_norm is differentiated")
    # With nothing after the sum, the residual's gradient is dy itself.
    is_linear = call.activation is None
    types = [getattr(call, name).dtype if name in wanted else None for name in ("weight", "bias")]
    options = *settings_of(options_of(call), call.dtype), "x" in wanted, "residual" in wanted and not is_linear, *types
    omits, gets_dy = (("residual", "bias"), ("residual",)) if is_linear else ((), ())
    return Backward(BACKWARD, options, omits, exact=("statistics",), gets_dy=gets_dy)


FORWARD = Operator(
    f"group_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Scalar eps, {_SETTINGS}, bool saves) "
    "-> (Tensor y, Tensor? statistics)",
    kernels=_forward_kernels,
    fake=_fake_forward,
    decomposition=decomposition.forward,
    gradient=_gradient,
)


def _backward_kernels(call: Call) -> "partial[Any]":
    if call.dx_addend is not None and call.x.is_cpu:
        return partial(decomposition.backward, call)
    shape = (Groups(call).channels,)
    weight, bias = (dtype and Form(shape, NUMPY_TYPES[dtype]) for dtype in (call.dweight_dtype, call.dbias_dtype))
    wanted = Wanted(call.wants_x, weight, bias, call.wants_residual)
    return partial(
        planner.backward, *fields_of(call, BackwardArrays), options_of(call), NUMPY_TYPES[call.dtype], wanted
    )


def _fake_backward(call: Call) -> tuple[Tensor | None, ...]:
    x, channels = call.x, Groups(call).channels
    checks.shape("dy", call.dy, x.shape)
    return (
        fake_like(x) if call.wants_x else None,
        None if call.dweight_dtype is None else x.new_empty(channels, dtype=call.dweight_dtype),
        None if call.dbias_dtype is None else x.new_empty(channels, dtype=call.dbias_dtype),
        fake_like(x, call.dtype) if call.wants_residual else None,
    )


# The kernels find the parameters among the statistics. Only second derivatives need the tensors themselves.
BACKWARD = Operator(
    "group_norm_backward(Tensor x, Tensor dy, Tensor statistics, Tensor? residual, Tensor? weight, Tensor? bias, "
    f"Tensor? dx_addend, Scalar eps, {_SETTINGS}, bool wants_x, bool wants_residual, ScalarType? dweight_dtype, "
    "ScalarType? dbias_dtype) -> (Tensor? dx, Tensor? dweight, Tensor? dbias, Tensor? dresidual)",
    kernels=_backward_kernels,
    fake=_fake_backward,
    decomposition=decomposition.backward,
)
