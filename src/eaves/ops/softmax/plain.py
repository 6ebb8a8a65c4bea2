"""Softmax in PyTorch's own operations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eaves.ops.softmax.planner import reduced_axes
from eaves.runtime import checks
from eaves.runtime.pytorch import compute_type


def forward(x: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, mode: str, zero_masked_rows: bool) -> Tensor:
    along = reduced_axes(axes, x.ndim)
    values = x.to(compute_type(x.dtype, dtype))
    if len(along) == 1:
        return _over_one_axis(values, along[0], mode, zero_masked_rows).to(dtype)
    last = tuple(range(x.ndim - len(along), x.ndim))
    moved = values.movedim(along, last) if along else values
    rows = moved.flatten(last[0]) if along else moved.unsqueeze(-1)
    result = _over_one_axis(rows, -1, mode, zero_masked_rows).reshape(moved.shape)
    return (result.movedim(last, along) if along else result).to(dtype)


def _over_one_axis(x: Tensor, axis: int, mode: str, zero_masked_rows: bool) -> Tensor:
    if mode == "log":
        return x.log_softmax(axis)
    if not zero_masked_rows:
        return x.softmax(axis)
    is_masked = (x == -math.inf).all(axis, keepdim=True)
    return x.masked_fill(is_masked, 0).softmax(axis).masked_fill(is_masked, 0)


def backward(y: Tensor, dy: Tensor, axes: Sequence[int] | None, dtype: torch.dtype, log: bool) -> Tensor:
    checks.shape("dy", dy, y.shape)
    along, real = reduced_axes(axes, y.ndim), compute_type(y.dtype, dy.dtype, dtype)
    y, dy = y.to(real), dy.to(real)
    terms = dy if log else dy * y
    total = terms.sum(along, keepdim=True) if along else terms
    return (dy - y.exp() * total if log else y * (dy - total)).to(dtype)
