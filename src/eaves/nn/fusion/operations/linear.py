"""Convolutions and linear layers. PyTorch computes them, and they may run before a norm that waits for its add."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import internals
from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import MAY_DEFER, Operation
from eaves.nn.fusion.operations import padded_linear
from eaves.nn.fusion.operations.head import Head
from eaves.runtime.pytorch.routing import ORDINARY


class Linear(Operation):
    overtakes = True

    def __init__(self, x: Any, weight: Any, bias: Any) -> None:
        self.x, self.weight, self.bias = x, weight, bias

    def fits(self, x: Any) -> bool:
        return (
            type(x) is Tensor and type(self.weight) in ORDINARY and (self.bias is None or type(self.bias) in ORDINARY)
        )

    def reads(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.bias

    def run(self) -> Any:
        return padded_linear.linear(self.x, self.weight, self.bias)


class Convolution(Linear):
    def __init__(
        self,
        function: Callable[..., Tensor],
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> None:
        self.function, self.x, self.weight, self.bias = function, input, weight, bias
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def run(self) -> Any:
        return self.function(self.x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


def convolution_of(function: Callable[..., Tensor], module: Any, input: Any) -> Convolution | None:
    if module.padding_mode != "zeros" or "_conv_forward" in module.__dict__:
        return None
    weight, bias = internals.weight_and_bias(module)
    return Convolution(function, input, weight, bias, module.stride, module.padding, module.dilation, module.groups)


def _of_module(module: nn.Linear, input: Any) -> Operation:
    kind = Head if MAY_DEFER in module.__dict__ and module.training else Linear
    return kind(input, *internals.weight_and_bias(module))


def transposed_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What replay puts in the place of a linear layer that has a column of weights for each output, as GPT-2's does."""
    return functional.linear(x, weight.t(), bias)


def of_transposed(x: Any, weight: Any, bias: Any) -> Linear | None:
    return Linear(x, weight.t(), bias) if type(weight) in ORDINARY and weight.ndim == 2 else None


calls.own_function(transposed_linear, of_transposed)
calls.layer(nn.Linear, _of_module, "linear")
calls.function(functional, "linear", lambda input, weight, bias=None: Linear(input, weight, bias))
