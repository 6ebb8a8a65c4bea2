"""The pooling that PyTorch runs at half the speed of a copy or less."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import Rule, Substitute, tensor_of
from eaves.nn.fusion.operations.pool import MaxPool, Pool
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import has_kernels, suggests_channels_last
from eaves.ops import fused
from eaves.runtime.pytorch.routing import is_recording

_FEWEST_ON_CPU = 1 << 16
_NARROWEST_RESULT = 8
"""Narrower planes leave most lanes of a vector empty."""


class FasterPool(Rule):
    """Large channels-last images on a GPU."""

    consumers, size, depends_on_size = (Pool,), 1, True

    def fits(self, value: Any, operation: Pool) -> bool:
        x = tensor_of(value)
        return sizes.is_large_and_channels_last(x) and operation.window(x) is not None

    def apply(self, window: Window, value: Any, operation: Pool) -> Any:
        geometry = operation.window(tensor_of(value))
        return window.compute(Substitute(lambda x: fused.pool(x, geometry), value))


class FasterMaxima(Rule):
    """Contiguous images on a CPU."""

    consumers, depends_on_size = (MaxPool,), True

    def fits(self, value: Any, operation: MaxPool) -> bool:
        x = tensor_of(value)
        if is_dynamo_compiling() or not (has_kernels(x) and x.is_cpu and _FEWEST_ON_CPU <= x.numel() < 1 << 31):
            return False
        geometry = operation.window(x) if x.is_contiguous() and x.dtype in (torch.float32, torch.float64) else None
        return (
            geometry is not None
            and not suggests_channels_last(x)
            and geometry.pooled_shape(x.shape)[-1] >= _NARROWEST_RESULT
        )

    def apply(self, window: Window, value: Any, operation: MaxPool) -> Any:
        geometry = operation.window(tensor_of(value))
        return window.compute(Substitute(lambda x: fused.max_pool_planes(x, geometry, is_recording((x,))), value))
