"""Resizing in PyTorch's own operations."""

from typing import Any

import torch
from torch import Tensor

from eaves.runtime.pytorch.tensors import compute_type
from eaves.runtime.signature import Call

aten = torch.ops.aten


def forward(call: Call) -> Tensor:
    return _resized(call, call.x, aten.upsample_bilinear2d, aten.upsample_nearest2d, call.size)


def backward(call: Call) -> Tensor:
    sizes = call.dy.shape[2:], (*call.dy.shape[:2], *call.size)
    return _resized(call, call.dy, aten.upsample_bilinear2d_backward, aten.upsample_nearest2d_backward, *sizes)


def _resized(call: Call, image: Tensor, linear: Any, nearest: Any, *sizes: Any) -> Tensor:
    is_linear, aligns_corners, *factors = call.options
    image = image.to(compute_type(image.dtype, call.dtype))
    result = linear(image, *sizes, aligns_corners, *factors) if is_linear else nearest(image, *sizes, *factors)
    result = result.to(call.dtype)
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if call.is_channels_last else result.contiguous()
