"""Pooling as PyTorch operators. A CPU has no kernels for them, and takes the decomposition."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.ops.pool import planner
from eaves.ops.pool.problem import Options
from eaves.ops.pool.pytorch import decomposition
from eaves.runtime.pytorch.gradient import Backward
from eaves.runtime.pytorch.operator import Operator
from eaves.runtime.pytorch.routing import is_recording
from eaves.runtime.pytorch.signature import Call, fields_of
from eaves.runtime.view import Shape, contiguous_strides

_OPTIONS = "int[] size, int[] stride, int[] padding, bool ceil_mode, bool is_max, bool counts_padding"


def pool(x: Tensor, options: Options) -> Tensor:
    y, _ = FORWARD.call((x, None), (*options, is_recording((x,))))
    return y


def _forward_kernels(call: Call) -> "partial[Any]":
    return partial(
        decomposition.forward if call.x.is_cpu else planner.forward,
        call.x,
        call.factors,
        fields_of(call, Options),
        call.saves,
    )


def _fake_forward(call: Call) -> tuple[Tensor, Tensor | None]:
    shape = fields_of(call, Options).pooled_shape(call.x.shape)
    return _fake(call.x, shape), _fake(call.x, shape, torch.uint8) if call.saves and call.is_max else None


def _fake(beside: Tensor, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
    return beside.new_empty_strided(shape, contiguous_strides(shape, planner.CHANNELS_LAST), dtype=dtype)


FORWARD = Operator(
    f"pool(Tensor x, Tensor? factors, {_OPTIONS}, bool saves) -> (Tensor y, Tensor? places)",
    kernels=_forward_kernels,
    fake=_fake_forward,
    decomposition=lambda call: decomposition.forward(call.x, call.factors, fields_of(call, Options), call.saves),
    gradient=lambda call, wanted: Backward(BACKWARD, (*fields_of(call, Options), tuple(call.x.shape))),
)


def _backward_kernels(call: Call) -> "partial[Any]":
    function = decomposition.backward if call.dy.is_cpu else planner.backward
    return partial(function, call.dy, call.places, call.whole, call.line, fields_of(call, Options), call.shape)


BACKWARD: Operator = Operator(
    f"pool_backward(Tensor dy, Tensor? places, Tensor? whole, Tensor? line, {_OPTIONS}, SymInt[] shape) -> (Tensor dx)",
    kernels=_backward_kernels,
    fake=lambda call: _fake(call.dy, call.shape),
    decomposition=lambda call: decomposition.backward(
        call.dy, call.places, call.whole, call.line, fields_of(call, Options), call.shape
    ),
    as_given=["places"],
)
