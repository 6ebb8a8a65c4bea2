"""Enlarging images. PyTorch's kernels run at a tenth of the speed of a copy, and its backward adds atomically."""

import math
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import Rule, Substitute, tensor_of
from eaves.nn.fusion.operations.resize import Interpolate
from eaves.nn.fusion.window import Window
from eaves.runtime.pytorch.tensors import autocast_type


class FasterResize(Rule):
    """The compiler fuses a resize with the steps round it, which is better still."""

    consumers, depends_on_size = (Interpolate,), True

    def fits(self, value: Any, operation: Interpolate) -> bool:
        x = tensor_of(value)
        size = None if is_dynamo_compiling() or not sizes.is_on_gpu(x) else operation.result_size(x)
        return size is not None and math.prod((*x.shape[:2], *size)) >= sizes.fewest_elements()

    def apply(self, window: Window, value: Any, operation: Interpolate) -> Any:
        x = tensor_of(value)
        dtype = torch.float32 if x.is_cuda and autocast_type(x) else x.dtype  # A GPU's autocast widens it.
        return window.compute(Substitute(lambda x: operation.resize(x, dtype), value))
