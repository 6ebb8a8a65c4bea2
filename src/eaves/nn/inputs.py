"""Which inputs Eaves takes itself, and which it leaves to PyTorch's own layers."""

from typing import Any

import torch

from eaves.runtime.pytorch import routing
from eaves.runtime.pytorch.routing import ORDINARY

HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, *HALVES, torch.float64)


def is_ordinary(x: Any) -> bool:
    """Sparse and nested tensors, tensor subclasses and the values of tracers bring their own implementations."""
    return type(x) in ORDINARY and x.layout is torch.strided and not x.is_nested


def has_kernels(x: Any) -> bool:
    """Whether x is an ordinary tensor of floats, on a device for which Eaves has kernels."""
    if not (type(x) in ORDINARY and x.dtype in _FLOATS and x.layout is torch.strided) or x.is_nested:
        return False
    return x.is_cpu or (x.is_cuda and routing.has_kernels(x))


def is_channels_last(strides: tuple[int, ...]) -> bool:
    # Tensor.is_contiguous cannot be asked about this format under vmap.
    if len(strides) == 4:
        return strides[0] >= strides[2] >= strides[3] >= strides[1] > 0
    return len(strides) == 5 and strides[0] >= strides[2] >= strides[3] >= strides[4] >= strides[1] > 0


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    """PyTorch's test. It reads the strides of axes with one element too, such as a depthwise weight's second."""
    shape, strides, reach = tensor.shape, tensor.stride(), 1
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < reach:
            return False
        reach = strides[axis] * shape[axis]
    return strides[0] >= reach != strides[1]
