"""Pooling, and the mean over each plane of images. Only rules run these."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.ops import fused

_PLANES = ((2, 3), (3, 2), (-2, -1), (-1, -2))


class Pool(Operation):
    """A call of `functional.avg_pool2d`."""

    window_of = staticmethod(fused.avg_window)

    def __init__(self, input: Any, *args: Any, **kwargs: Any) -> None:
        self.x, self._args, self._kwargs = input, args, kwargs

    def window(self, x: Tensor) -> Any:
        """The geometry for this x, or None if no kernel has it."""
        try:
            return self.window_of(x, *self._args, **self._kwargs)
        except TypeError:  # PyTorch words the error.
            return None


class MaxPool(Pool):
    """A call of `functional.max_pool2d`."""

    window_of = staticmethod(fused.max_window)  # type: ignore[assignment]


class PlaneMeans(Operation):
    def __init__(self, x: Any, keepdim: bool | None) -> None:
        """Without a `keepdim` this is an adaptive pool, whose result has strides of its own."""
        self.x, self.keepdim = x, keepdim


def _max_pool(pool: nn.MaxPool2d, input: Any) -> MaxPool:
    return MaxPool(
        input, pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices
    )


def _avg_pool(pool: nn.AvgPool2d, input: Any) -> Pool:
    flags = pool.ceil_mode, pool.count_include_pad, pool.divisor_override
    return Pool(input, pool.kernel_size, pool.stride, pool.padding, *flags)


def _adaptive_pool(input: Any, output_size: Any) -> PlaneMeans | None:
    sizes = output_size if isinstance(output_size, (tuple, list)) else (output_size, output_size)
    return PlaneMeans(input, None) if len(sizes) == 2 and all(type(n) is int and n == 1 for n in sizes) else None


def _mean(input: Any, dim: Any = None, keepdim: Any = False) -> PlaneMeans | None:
    is_over_planes = isinstance(dim, (tuple, list)) and tuple(dim) in _PLANES and type(keepdim) is bool
    return PlaneMeans(input, keepdim) if is_over_planes else None


calls.layer(nn.MaxPool2d, _max_pool, "max_pool2d")
calls.layer(nn.AvgPool2d, _avg_pool, "avg_pool2d")
calls.layer(nn.AdaptiveAvgPool2d, lambda pool, input: _adaptive_pool(input, pool.output_size), "adaptive_avg_pool2d")
calls.function(functional, "max_pool2d", MaxPool)
calls.function(functional, "avg_pool2d", Pool)
calls.function(functional, "adaptive_avg_pool2d", _adaptive_pool)
calls.function(Tensor, "mean", _mean)
