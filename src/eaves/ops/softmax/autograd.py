"""Softmax on PyTorch tensors: the operators and their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves.ops.softmax import plain, planner
from eaves.ops.softmax.planner import Axes, Blend
from eaves.runtime import autograd, checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.autograd import Operator
from eaves.runtime.checks import NO_BLEND


def forward(x: Tensor, out: Any, axes: Axes, dtype: Any, mode: str, zero_masked_rows: bool, blend: Blend) -> Any:
    autograd.floats("x", x, x)
    if dtype is not None:
        dtype = autograd.torch_float_type("dtype", dtype)
    elif out is None and not x.is_cpu and autograd.autocast_type(x):
        dtype = torch.float32
    if out is None and blend == NO_BLEND:
        return FORWARD(x, axes, dtype or x.dtype, mode, zero_masked_rows)
    if autograd.writes_directly(x, out):
        return planner.forward(x, out, axes, NUMPY_TYPES.get(dtype), mode, zero_masked_rows, blend)
    dtype = dtype or (x if out is None else out).dtype
    return autograd.blend(FORWARD(x, axes, autograd.compute_type(dtype), mode, zero_masked_rows), out, *blend).to(dtype)


def backward(y: Tensor, dy: Any, out: Any, axes: Axes, dtype: Any, log: bool, blend: Blend) -> Any:
    y, dy = autograd.floats("y", y, y), autograd.floats("dy", dy, y)
    dtype = None if dtype is None else autograd.torch_float_type("dtype", dtype)
    if out is None and blend == NO_BLEND:
        return BACKWARD(y, dy, axes, dtype or y.dtype, log)
    if autograd.writes_directly(y, dy, out):
        return planner.backward(y, dy, out, axes, NUMPY_TYPES.get(dtype), log, blend)
    dtype = dtype or (y if out is None else out).dtype
    return autograd.blend(BACKWARD(y, dy, axes, autograd.compute_type(dtype), log), out, *blend).to(dtype)


def _run_forward(
    x: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, mode: str, zero_masked_rows: bool
) -> Tensor:
    return planner.forward(
        x, None, None if axes is None else tuple(axes), NUMPY_TYPES[dtype], mode, zero_masked_rows, NO_BLEND
    )


def _run_backward(y: Tensor, dy: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, log: bool) -> Tensor:
    return planner.backward(y, dy, None, None if axes is None else tuple(axes), NUMPY_TYPES[dtype], log, NO_BLEND)


def _fake_forward(x: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, *options: Any) -> Tensor:
    planner.reduced_axes(axes, x.ndim)
    return autograd.fake_like(x, dtype)


def _fake_backward(y: Tensor, dy: Tensor, *options: Any) -> Tensor:
    checks.shape("dy", dy, y.shape)
    return _fake_forward(y, *options)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, axes, _, mode, _ = inputs
    ctx.options = axes, x.dtype, mode == "log"
    ctx.save_for_backward(output)


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return BACKWARD(*ctx.saved_tensors, dy, *ctx.options), None, None, None, None


FORWARD = Operator(
    "softmax(Tensor x, int[]? axes, ScalarType dtype, str mode, bool zero_masked_rows) -> Tensor",
    run=_run_forward,
    fake=_fake_forward,
    plain=plain.forward,
    setup=_setup,
    backward=_gradient,
)
BACKWARD = Operator(
    "softmax_backward(Tensor y, Tensor dy, int[]? axes, ScalarType dtype, bool log) -> Tensor",
    run=_run_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
