"""Faster forms of what lies between the norms of a network: pooling, a squeeze-and-excitation gate, and a bias.

PyTorch's kernels for these run at half the speed of a copy or less. Ours cost the host more, so they take only large
tensors on a GPU. Each function gives None where PyTorch's own operation should run.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.nn.inputs import is_ordinary
from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import Operands
from eaves.ops.batch_norm.pytorch import autograd as batch_norm
from eaves.ops.common.activations import IDENTITY, Activation
from eaves.ops.pool.problem import LARGEST_WINDOW, Options
from eaves.ops.pool.pytorch import operators as pooling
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


# These three have the parameters of PyTorch's pools.


def max_window(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Options | None:
    is_usual = _pair(dilation) == (1, 1) and not return_indices
    return _window(x, kernel_size, stride, padding, ceil_mode, True, False) if is_usual else None


def avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    is_usual = divisor_override is None
    return _pool(x, _window(x, kernel_size, stride, padding, ceil_mode, False, count_include_pad)) if is_usual else None


def adaptive_avg_pool2d(x: Any, output_size: Any) -> Tensor | None:
    return _PlaneMeans.apply(x, None) if _has_large_gradient(x) and _pair(output_size) == (1, 1) else None


def mean(x: Any, dim: Any = None, keepdim: bool = False, *others: Any, **named: Any) -> Tensor | None:
    """`Tensor.mean`."""
    is_over_planes = isinstance(dim, (tuple, list)) and tuple(dim) in _PLANES and not (others or named)
    return _PlaneMeans.apply(x, bool(keepdim)) if is_over_planes and _has_large_gradient(x) else None


def gate(x: Tensor, factors: Tensor) -> Tensor | None:
    """Images times a factor for each of their planes. Backward makes both gradients in one pass."""
    if not (is_large(x, 1 if x.requires_grad else 4) and _is_channels_last(x)):
        return None
    fits = factors.shape == (*x.shape[:2], 1, 1) and factors.dtype == x.dtype and factors.device == x.device
    return _affine(x, (0, 1), factors.flatten(1), None) if fits and is_ordinary(factors) else None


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
    return _affine(x, (1,), None, module.bias, residual, activation)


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


def _affine(
    x: Tensor, axes: tuple[int, ...], weight: Any, bias: Any, residual: Any = None, activation: Activation = IDENTITY
) -> Tensor:
    """A batch norm whose statistics change nothing."""
    shape = [x.shape[axis] for axis in axes]
    operands = Operands(x, None, residual, None, weight, bias, x.new_zeros(shape), x.new_zeros(shape), eps=1.0)
    return batch_norm.forward_of_module(tuple(operands), planner.Options(axes, activation, False))


def _pool(x: Any, window: Options | None) -> Tensor | None:
    return None if window is None else pooling.pool(x, window)


def _window(x: Any, size: Any, stride: Any, padding: Any, *flags: bool) -> Options | None:
    if not (is_large(x) and _is_channels_last(x)):
        return None
    size, stride, padding = _pair(size), _pair(stride or size), _pair(padding)
    if size is None or stride is None or padding is None or math.prod(size) > LARGEST_WINDOW:
        return None
    for length, window, step, margin in zip(x.shape[2:], size, stride, padding, strict=True):
        if not (0 < step <= window <= length + 2 * margin < 1 << 30 and 0 <= 2 * margin <= window):
            return None
    ceil_mode, is_max, counts_padding = [bool(flag) for flag in flags]
    return Options(size, stride, padding, ceil_mode, is_max, counts_padding)


def _pair(value: Any) -> Any:
    """Two integers, or None."""
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    return pair if len(pair) == 2 and all(isinstance(each, int) for each in pair) else None


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _has_large_gradient(x: Any) -> bool:
    return is_large(x) and _is_channels_last(x) and is_recording((x,))


class _PlaneMeans(torch.autograd.Function):
    """PyTorch's gradient is a whole contiguous tensor, which is slow to add to a channels-last one. Ours is a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keepdim: bool | None) -> Tensor:
        """Without a `keepdim` this is the pool, whose result has strides of its own."""
        ctx.shape = x.shape
        return functional.adaptive_avg_pool2d(x, 1) if keepdim is None else x.mean((2, 3), keepdim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        batch, channels, height, width = ctx.shape
        dx = (dy / (height * width)).reshape(batch, channels, 1, 1).expand(ctx.shape)
        # In a half type, the compiler makes a sum with the view contiguous. It fuses this copy into that sum.
        return dx.contiguous(memory_format=torch.channels_last) if torch.compiler.is_compiling() else dx, None
