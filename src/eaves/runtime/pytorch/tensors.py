"""Arguments and results as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves.runtime import dtypes
from eaves.runtime.arrays import HOST
from eaves.runtime.arrays.tensor import TORCH_TYPES, to_tensor
from eaves.runtime.pytorch.private import modes, storage
from eaves.runtime.pytorch.private.autograd import has_saved_tensors_hooks
from eaves.runtime.pytorch.routing import KERNELS, route
from eaves.runtime.view import memory_order

_FLOATS = tuple(TORCH_TYPES[dtype] for dtype in dtypes.FLOATS)
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_REALS = {bits: real for real, bits in _BITS.items()}


def floats(name: str, value: Any, beside: Tensor) -> Any:
    """A tensor of floats or None, from that, a list or a NumPy array."""
    if value is None:
        return None
    if not isinstance(value, Tensor):
        if torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(np.asarray(value), device=beside.device).double()
        return to_tensor(name, HOST.convert(name, value), beside.device)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must have dtype {dtypes.FLOAT_NAMES}, not {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        came = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be an ordinary dense tensor, not a {came} one")
    return value


def float_type(name: str, value: Any) -> torch.dtype:
    return value if isinstance(value, torch.dtype) and value in _FLOATS else TORCH_TYPES[dtypes.float_type(name, value)]


def autocast_type(x: Tensor) -> torch.dtype | None:
    """The half type of the autocast region that x's device is in, if any. Autocast leaves float64 alone."""
    if not modes.may_autocast() or x.dtype == torch.float64 or x.is_meta:
        return None
    device_type = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def compute_type(*types: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in types else torch.float32


def to_bits(tensor: Any) -> Any:
    """A tensor of the compute type as integers with the same bits. Integers and None stay as they are."""
    return tensor.view(_BITS[tensor.dtype]) if tensor is not None and tensor.dtype in _BITS else tensor


def from_bits(tensor: Any) -> Any:
    """The reverse of `to_bits`. Whoever reads the values of an operation's `exact` result calls this first."""
    return tensor.view(_REALS[tensor.dtype]) if isinstance(tensor, Tensor) and tensor.dtype in _REALS else tensor


def in_order_of(x: Tensor, result: Tensor) -> Tensor:
    """A result of the decomposition in the memory order that the kernels give it: that of x."""
    order = memory_order(x.shape, x.stride())
    if order == sorted(order):
        return result.contiguous()
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def may_overwrite(x: Tensor) -> bool:
    """Whether backward can write over x without harm to a leaf, and so that any other reader of x would notice."""
    # Autograd does not check the versions of the tensors that hooks keep, as under checkpointing.
    if route(x) != KERNELS or has_saved_tensors_hooks() or storage.views_a_leaf(x):
        return False
    reach = 1
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride < reach:
            return False  # Such a tensor may overlap itself.
        reach += stride * (length - 1)
    return True
