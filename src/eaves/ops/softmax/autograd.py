"""Softmax on PyTorch tensors: the operators and their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves.ops.softmax import plain, planner
from eaves.ops.softmax.planner import Axes, Blend
from eaves.runtime import checks, pytorch
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.checks import NO_BLEND
from eaves.runtime.pytorch import Gradient, Operator


def forward(x: Tensor, out: Any, axes: Axes, dtype: Any, mode: str, zero_masked_rows: bool, blend: Blend) -> Any:
    if dtype is not None:
        dtype = pytorch.float_type("dtype", dtype)
    elif out is None and pytorch.autocast_type(x) and not x.is_cpu:
        dtype = torch.float32
    if out is None and blend == NO_BLEND:
        return FORWARD.call((x,), (axes, dtype or x.dtype, mode, zero_masked_rows))
    if pytorch.writes_directly(pytorch.floats("x", x, x), out):
        return planner.forward(x, out, axes, NUMPY_TYPES.get(dtype), mode, zero_masked_rows, blend)
    dtype = dtype or (x if out is None else out).dtype
    y = FORWARD.call((x,), (axes, pytorch.compute_type(dtype), mode, zero_masked_rows))
    return pytorch.blend(y, out, *blend).to(dtype)


def backward(y: Tensor, dy: Any, out: Any, axes: Axes, dtype: Any, log: bool, blend: Blend) -> Any:
    dtype = None if dtype is None else pytorch.float_type("dtype", dtype)
    if out is None and blend == NO_BLEND:
        return BACKWARD.call((y, dy), (axes, dtype or y.dtype, log))
    if pytorch.writes_directly(pytorch.floats("y", y, y), dy, out):
        return planner.backward(y, dy, out, axes, NUMPY_TYPES.get(dtype), log, blend)
    dtype = dtype or (y if out is None else out).dtype
    return pytorch.blend(BACKWARD.call((y, dy), (axes, pytorch.compute_type(dtype), log)), out, *blend).to(dtype)


def _arrange_forward(x: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, *options: Any) -> tuple[Any, ...]:
    return x, None, None if axes is None else tuple(axes), NUMPY_TYPES[dtype], *options, NO_BLEND


def _arrange_backward(y: Tensor, *arguments: Any) -> tuple[Any, ...]:
    return y, *_arrange_forward(*arguments)


def _fake_forward(x: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, *options: Any) -> Tensor:
    planner.reduced_axes(axes, x.ndim)
    return pytorch.fake_like(x, dtype)


def _fake_backward(y: Tensor, dy: Tensor, *options: Any) -> Tensor:
    checks.shape("dy", dy, y.shape)
    return _fake_forward(y, *options)


def _backward_options(
    wanted: Any, x: Tensor, axes: Sequence[int] | None, _: Any, mode: str, __: Any
) -> tuple[Any, ...]:
    return None if axes is None else tuple(axes), x.dtype, mode == "log"


BACKWARD = Operator(
    "softmax_backward(Tensor y, Tensor dy, int[]? axes, ScalarType dtype, bool log) -> Tensor",
    planner=planner.backward,
    arrange=_arrange_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
FORWARD = Operator(
    "softmax(Tensor x, int[]? axes, ScalarType dtype, str mode, bool zero_masked_rows) -> Tensor",
    planner=planner.forward,
    arrange=_arrange_forward,
    fake=_fake_forward,
    plain=plain.forward,
    gradient=Gradient(BACKWARD, _backward_options, keeps_result=True),
)
