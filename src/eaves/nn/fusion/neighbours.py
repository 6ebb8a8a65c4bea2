"""Faster forms of what lies between the norms of a network: pooling, a squeeze-and-excitation gate, and a bias.

PyTorch's kernels for these run at half the speed of a copy or less. Ours cost the host more, so they take only large
tensors on a GPU. Each function gives None where PyTorch's own operation should run.
"""

import math
from typing import Any

import torch
from torch import Tensor

from eaves.nn.inputs import is_ordinary
from eaves.ops import fused
from eaves.ops.common.activations import Activation
from eaves.runtime.pytorch.routing import DECOMPOSITION, is_recording, route

DEVICE_TYPE = "cuda"
FEWEST_ELEMENTS = 1 << 24
"""At about this size, an H100 saves as much time as the host loses."""

_PLANES = ((2, 3), (3, 2), (-2, -1), (-1, -2))


def has_kernels(x: Any) -> bool:
    return is_ordinary(x) and x.device.type == DEVICE_TYPE and x.is_floating_point() and route(x) != DECOMPOSITION


def is_large(x: Any, times: int = 1) -> bool:
    """`times` is for what saves less, and so needs that many times the size."""
    return type(x) is Tensor and x.numel() >= times * FEWEST_ELEMENTS and has_kernels(x)


def max_pool2d(x: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    return _pool(x, max_window(x, *args, **kwargs))


def max_window(x: Any, *args: Any, **kwargs: Any) -> fused.Window | None:
    return fused.max_window(x, *args, **kwargs) if is_large(x) and _is_channels_last(x) else None


def avg_pool2d(x: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    return _pool(x, fused.avg_window(x, *args, **kwargs)) if is_large(x) and _is_channels_last(x) else None


def adaptive_avg_pool2d(x: Any, output_size: Any) -> Tensor | None:
    return fused.plane_means(x, None) if _has_large_gradient(x) and _pair(output_size) == (1, 1) else None


def mean(x: Any, dim: Any = None, keepdim: bool = False, *others: Any, **named: Any) -> Tensor | None:
    """`Tensor.mean`."""
    is_over_planes = isinstance(dim, (tuple, list)) and tuple(dim) in _PLANES and not (others or named)
    return fused.plane_means(x, bool(keepdim)) if is_over_planes and _has_large_gradient(x) else None


def gate(x: Tensor, factors: Tensor) -> Tensor | None:
    """Images times a factor for each of their planes. Backward makes both gradients in one pass."""
    if not (is_large(x, 1 if x.requires_grad else 4) and _is_channels_last(x)):
        return None
    fits = factors.shape == (*x.shape[:2], 1, 1) and factors.dtype == x.dtype and factors.device == x.device
    return fused.gate(x, factors) if fits and is_ordinary(factors) else None


def defers_bias(module: Any, x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    """Whether a convolution should leave its bias to `add_bias`. PyTorch adds it in a pass of its own too."""
    # Few convolutions give over 32 times their input, and the whole test costs more than this one.
    if 32 * x.numel() < FEWEST_ELEMENTS or module.groups != 1 or x.ndim != weight.ndim:
        return False
    is_small = x.numel() * module.out_channels < FEWEST_ELEMENTS * module.in_channels * math.prod(module.stride)
    if is_small or "_conv_forward" in module.__dict__:
        return False
    return bias.shape == weight.shape[:1] and bias.dtype == weight.dtype and has_kernels(x) and has_kernels(bias)


def add_bias(module: Any, x: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    return fused.add_bias(x, module.bias, residual, activation)


class WithoutEffect(torch.autograd.Function):
    """x, for a consumer to which a bias makes no difference. The optimizer still gets its gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.bias_form = bias.shape, bias.dtype
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        shape, dtype = ctx.bias_form
        return dy, dy.new_zeros(shape, dtype=dtype)


def _pool(x: Any, window: fused.Window | None) -> Tensor | None:
    return None if window is None else fused.pool(x, window)


def _pair(value: Any) -> Any:
    """Two integers, or None."""
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    return pair if len(pair) == 2 and all(isinstance(each, int) for each in pair) else None


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _has_large_gradient(x: Any) -> bool:
    return is_large(x) and _is_channels_last(x) and is_recording((x,))
