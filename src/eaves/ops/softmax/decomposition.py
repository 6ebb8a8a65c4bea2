"""Softmax in PyTorch's own operations, for export, transforms, second derivatives and devices without kernels."""

import math

from torch import Tensor

from eaves.ops.softmax.problem import Options
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call


def native(call: Call) -> Tensor | None:
    x, options = call.x, call.options
    along = options.row_axes(x.ndim)
    if len(along) != 1 or options.scale != 1 or options.zero_masked_rows or call.dtype not in (None, x.dtype):
        return None
    return in_order_of(x, _over_one_axis(x, along[0], options).to(x.dtype))


def forward(call: Call) -> Tensor:
    x, dtype, options = call.x, call.dtype or call.x.dtype, call.options
    along = options.row_axes(x.ndim)
    values = x.to(compute_type(x.dtype, dtype))
    values = values if options.scale == 1 else options.scale * values
    if len(along) == 1:
        return in_order_of(x, _over_one_axis(values, along[0], options).to(dtype))
    last = tuple(range(x.ndim - len(along), x.ndim))
    moved = values.movedim(along, last) if along else values
    rows = moved.flatten(last[0]) if along else moved.unsqueeze(-1)
    result = _over_one_axis(rows, -1, options).reshape(moved.shape)
    return in_order_of(x, (result.movedim(last, along) if along else result).to(dtype))


def _over_one_axis(x: Tensor, axis: int, options: Options) -> Tensor:
    if options.log:
        return x.log_softmax(axis)
    if not options.zero_masked_rows:
        return x.softmax(axis)
    is_masked = (x == -math.inf).all(axis, keepdim=True)
    return x.masked_fill(is_masked, 0).softmax(axis).masked_fill(is_masked, 0)


def backward(call: Call) -> Tensor:
    y, dy, dtype, options = call.y, call.dy, call.dtype or call.y.dtype, call.options
    checks.shape("dy", dy, y.shape)
    along, real = options.row_axes(y.ndim), compute_type(y.dtype, dy.dtype, dtype)
    values, dy = y.to(real), dy.to(real) if options.scale == 1 else options.scale * dy.to(real)
    terms = dy if options.log else dy * values
    total = terms.sum(along, keepdim=True) if along else terms
    return in_order_of(y, (dy - values.exp() * total if options.log else values * (dy - total)).to(dtype))
