"""The element-wise steps of a transformer while they wait for the next step. Only rules make these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.nn.fusion.operations import padded_linear
from eaves.nn.fusion.operations.arithmetic import Multiply
from eaves.nn.inputs import has_kernels
from eaves.ops import fused
from eaves.ops.common.activations import GELU, GELU_TANH, IDENTITY, QUICK_GELU, SILU, Activation
from eaves.ops.elementwise.problem import Options, takes_operand
from eaves.runtime.any_array import widened_type
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.pytorch.tensors import autocast_type

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    SILU.name: functional.silu,
    GELU.name: functional.gelu,
    GELU_TANH.name: partial(functional.gelu, approximate="tanh"),
    QUICK_GELU.name: lambda x: QUICK_GELU.pytorch.forward(torch, x, QUICK_GELU.slope),
}
"""PyTorch's backward keeps the input of these, as the kernel's does."""


class MultiplyAdd(Operation):
    """`activation(x + bias) * factor + skip`. Rules fill it in step by step. PyTorch computes a single step."""

    is_pure = True
    bias: Any = None
    factor: Any = None
    skip: Any = None
    wanted_type: torch.dtype | None = None
    """The type to which the only consumer would convert the result first."""

    def __init__(self, x: Any, activation: Activation = IDENTITY, widens: bool = False) -> None:
        self.x, self.activation, self.widens = x, activation, widens

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        return True

    def result_type(self) -> torch.dtype:
        """The bias is that of a linear layer, and has no part in the type."""
        dtype = (widened_type(self.x) if self.widens else None) or self.x.dtype
        for operand in (self.factor, self.skip):
            dtype = dtype if operand is None else torch.promote_types(dtype, operand.dtype)
        return dtype

    def run(self) -> Any:
        x, bias, factor, skip = self.x, self.bias, self.factor, self.skip
        is_one_step = bias is None and skip is None and (factor is None or not self.activation)
        if is_one_step and not self.widens and self.activation is not QUICK_GELU:
            return ACTIVATIONS[self.activation.name](x) if factor is None else x * factor
        options = Options(self.activation, channel_axis_of(x))
        return fused.multiply_add(x, bias, factor, skip, options, self.wanted_type or self.result_type())


class Sum(Operation):
    """The sum of two tensors with one shape and one memory order."""

    is_pure = True

    def __init__(self, x: Any, other: Any) -> None:
        self.x, self.other = x, other

    def run(self) -> Any:
        return self.x + self.other


class Projection(Operation):
    """A linear layer with a bias."""

    def __init__(self, x: Any, weight: Tensor, bias: Tensor) -> None:
        self.x, self.weight, self.bias = x, weight, bias

    def run(self) -> Any:
        return padded_linear.linear(self.x, self.weight, self.bias)


class Cast(Operation):
    """A call of `to_autocast_type`."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def fits(self, x: Any) -> bool:
        return type(x) is Tensor

    def run(self) -> Any:
        return to_autocast_type(self.x)


MOST_LAYERS_OF_A_CAST = 4
"""The gradients of the layers that share a cast are added in the half type, so each adds a rounding error."""


def to_autocast_type(x: Tensor) -> Tensor:
    """The one cast for several linear layers that read x. Each would cast it for itself, and make it contiguous."""
    return x.to(autocast_type(x) or x.dtype, memory_format=torch.contiguous_format)


def channel_axis_of(x: Tensor) -> int:
    """The fastest axis of x, or 0 if PyTorch's element-wise results would have an order that the kernel's have not."""
    if x.is_contiguous():
        return x.ndim - 1
    if x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return 1
    strides = x.stride()
    return x.ndim - 1 if strides[-1] == 1 and list(strides) == sorted(set(strides), reverse=True) else 0


def is_operand_of(x: Tensor, operand: Any) -> bool:
    """Whether the kernel takes a tensor beside x, and that tensor has no say in the memory order of the result."""
    axis = channel_axis_of(x)
    if not (axis > 0 and has_kernels(operand) and operand.device == x.device):
        return False
    if operand.shape == x.shape:
        return channel_axis_of(operand) == axis
    return (
        operand.ndim > 0
        and operand.stride(-1) == 1
        and takes_operand(operand.shape, x.shape, axis, operand.requires_grad)
    )


def larger_first(first: Any, second: Any) -> bool:
    """Whether two operands come with the larger first. Those of a dry run have no size, and pass."""
    return not (type(first) in ORDINARY and type(second) in ORDINARY and first.numel() < second.numel())


calls.own_function(to_autocast_type, Cast)
calls.function(Tensor, "mul", lambda input, other: Multiply(input, other), operands=2)
