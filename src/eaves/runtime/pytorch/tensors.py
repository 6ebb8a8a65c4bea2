"""Arguments and results as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves.runtime import checks, dtypes, sequences
from eaves.runtime.arrays import HOST
from eaves.runtime.arrays.tensor import TORCH_TYPES, to_tensor
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.routing import KERNELS, route
from eaves.runtime.view import memory_order, strides_like

_FLOATS = tuple(TORCH_TYPES[dtype] for dtype in dtypes.FLOATS)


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


def bounds(name: str, value: Any, x: Tensor, time_axis: int) -> Tensor | None:
    """`starts` or `lengths` as a tensor. Host values are checked and uploaded here, once for forward and backward."""
    if value is None or (isinstance(value, Tensor) and (x.is_cpu or not value.is_cpu or route(x, value) != KERNELS)):
        return value
    if torch.compiler.is_compiling():
        return torch.as_tensor(value)
    return to_tensor(name, sequences.checked(name, value, x.shape[time_axis]), x.device)


def float_type(name: str, value: Any) -> torch.dtype:
    return value if isinstance(value, torch.dtype) and value in _FLOATS else TORCH_TYPES[dtypes.float_type(name, value)]


def autocast_type(x: Tensor) -> torch.dtype | None:
    """The half type of the autocast region that x's device is in, if any. Autocast leaves float64 alone."""
    if not modes.may_autocast() or x.dtype == torch.float64 or x.is_meta:
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def compute_type(*types: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in types else torch.float32


def fake_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What `Plan.empty_like` makes."""
    return x.new_empty_strided(x.shape, strides_like(x.shape, x.stride()), dtype=dtype)


def in_order_of(x: Tensor, result: Tensor) -> Tensor:
    """A result of the decomposition in the memory order that the kernels give it: that of x."""
    order = memory_order(x.shape, x.stride())
    if order == sorted(order):
        return result.contiguous()
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def blend(result: Tensor, out: Tensor | None, out_scale: float = 1.0, accumulate: float = 0.0) -> Tensor:
    result = result if out_scale == 1 else out_scale * result
    if out is None:
        return result
    checks.shape("out", floats("out", out, result), result.shape)
    return out.copy_(result if accumulate == 0 else result + accumulate * out.to(result.dtype))
