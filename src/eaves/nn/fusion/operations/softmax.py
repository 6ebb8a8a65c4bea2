"""Softmax and log softmax, as modules, functions and methods of a tensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import has_kernels
from eaves.ops.softmax.op import log_softmax, softmax


class Softmax(Operation):
    name = "softmax"
    function = staticmethod(softmax)

    def __init__(self, input: Any, dim: Any = None, dtype: Any = None) -> None:
        self.x, self.axis, self.dtype = input, dim, dtype

    def obstacle(self) -> str | None:
        return "it is given no dim" if self.axis is None else None

    def fits(self, x: Any) -> bool:
        """PyTorch casts to `dtype` first, which gives the same only where that is exact."""
        if not (has_kernels(x) and type(self.axis) is int and -x.ndim <= self.axis < x.ndim):
            return False
        if is_dynamo_compiling() and x.ndim > 2 and self.axis % x.ndim == x.ndim - 1:
            return False  # This is attention, which the compiler fuses with the scale, the bias and the casts round it.
        return self.dtype is None or self.dtype is x.dtype or (self.dtype is torch.float32 and x.element_size() == 2)

    def run(self) -> Any:
        return self.function(self.x.contiguous(), self.axis, dtype=self.dtype)


class LogSoftmax(Softmax):
    name = "log_softmax"
    function = staticmethod(log_softmax)  # type: ignore[assignment]


def _register(layer: type[nn.Module], name: str, operation: type[Softmax]) -> None:
    calls.layer(layer, lambda module, input: operation(input, module.dim), name)
    calls.function(functional, name, lambda input, dim=None, _stacklevel=3, dtype=None: operation(input, dim, dtype))
    calls.function(torch, name, operation)
    calls.function(Tensor, name, operation)
    calls.kind(name, layer)


_register(nn.Softmax, "softmax", Softmax)
_register(nn.LogSoftmax, "log_softmax", LogSoftmax)
