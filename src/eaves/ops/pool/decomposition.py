"""Pooling in PyTorch's own operations, with the saved places that the kernels have."""

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.pool.problem import Options
from eaves.runtime.signature import Call


def forward(call: Call) -> tuple[Tensor, Tensor | None]:
    x, factors, options = call.x, call.factors, call.options
    size, stride, padding, ceil_mode, is_max, counts_padding = options
    if not is_max:
        return _channels_last(functional.avg_pool2d(x, size, stride, padding, ceil_mode, counts_padding)), None
    keys = x if factors is None else x * factors.sign().to(x.dtype)[:, None, None]
    y, indices = functional.max_pool2d(keys, size, stride, padding, 1, ceil_mode, return_indices=True)
    y = y if factors is None else x.flatten(2).gather(2, indices.flatten(2)).view(y.shape)
    top, left = (_starts(y, axis, options) for axis in (0, 1))
    places = (indices // x.shape[3] - top) * size[1] + indices % x.shape[3] - left
    return _channels_last(y), _channels_last(places.to(torch.uint8)) if call.saves else None


def maxima(call: Call) -> tuple[Tensor, Tensor]:
    size, stride, padding, ceil_mode, *_ = call.options
    return functional.max_pool2d(call.x.contiguous(), size, stride, padding, 1, ceil_mode, return_indices=True)


def backward(call: Call) -> Tensor:
    dx = _scattered(call.dy, call.places, call.options, call.shape)
    if call.line is None:
        return dx
    centre, slope, offset = call.line[:, :, None, None]
    return _channels_last((dx + slope * (call.x - centre) + offset).to(dx.dtype))


def _scattered(dy: Tensor, places: Tensor | None, options: Options, shape: tuple[int, ...]) -> Tensor:
    size, stride, padding, ceil_mode, _, counts_padding = options
    dx, (_, _, _, width) = dy.new_zeros(shape), shape
    if places is None:
        return _channels_last(
            torch.ops.aten.avg_pool2d_backward(dy, dx, size, stride, padding, ceil_mode, counts_padding, None)
        )
    top, left = (_starts(dy, axis, options) for axis in (0, 1))
    indices = (top + places // size[1]) * width + left + places % size[1]
    return _channels_last(dx.flatten(2).scatter_add(2, indices.flatten(2), dy.reshape(*dy.shape[:2], -1)).view(shape))


def _starts(pooled: Tensor, axis: int, options: Options) -> Tensor:
    """Where each window starts along the height or the width, in a shape that broadcasts."""
    starts = torch.arange(pooled.shape[2 + axis], device=pooled.device) * options.stride[axis] - options.padding[axis]
    return starts if axis else starts[:, None]


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
