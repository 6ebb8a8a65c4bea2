"""Attention unbinds its queries, keys and values from a permuted tensor: `qkv.permute(2, 0, 3, 1, 4).unbind(0)`.

Backward stacks the three gradients in that permuted order, and then copies the stack into the linear layer's order.
The same views, taken along the axes in memory order, give a stack that needs no copy.
"""

from typing import Any

import torch
from torch import Tensor

from eaves.nn.fusion import calls, transformers
from eaves.nn.fusion.graph import Operation, Rule, tensor_of
from eaves.nn.fusion.window import Window
from eaves.runtime.view import memory_order


class Unbind(Operation):
    def __init__(self, input: Any, dim: Any = 0) -> None:
        self.x, self.dim = input, dim


class UnbindInMemoryOrder(Rule):
    consumers, frames = (Unbind,), 0
    for_transformers = depends_on_size = True

    def fits(self, value: Any, operation: Unbind) -> bool:
        x, dim = tensor_of(value), operation.dim
        is_permuted = transformers.is_large_on_gpu(x) and not x.is_contiguous()
        return is_permuted and x.requires_grad and torch.is_grad_enabled() and type(dim) is int and 0 <= dim < x.ndim

    def apply(self, window: Window, value: Any, operation: Unbind) -> tuple[Tensor, ...]:
        window.run_pending()
        x = window.unwrap(value)
        order = memory_order(x.shape, x.stride())
        others = [axis for axis in order if axis != operation.dim]
        back = [others.index(axis) for axis in sorted(others)]
        return tuple(part.permute(back) for part in x.permute(order).unbind(order.index(operation.dim)))


calls.function(Tensor, "unbind", Unbind)
