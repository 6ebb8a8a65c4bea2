"""In a transformer, a large sum, product, activation or linear layer waits, since the next step may take it in.

What is pending runs first, as it would before a step that does not wait.
"""

from typing import Any

import torch

from eaves.nn.fusion import transformers
from eaves.nn.fusion.graph import SHARED, Rule, Value, is_private, tensor_of
from eaves.nn.fusion.operations import elementwise
from eaves.nn.fusion.operations.activation import Activate
from eaves.nn.fusion.operations.arithmetic import Add, Multiply
from eaves.nn.fusion.operations.elementwise import MultiplyAdd, Projection, Sum
from eaves.nn.fusion.operations.layer_norm import SumOfNorm
from eaves.nn.fusion.operations.linear import Linear
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import has_kernels
from eaves.runtime.pytorch.tensors import autocast_type

_IN_PLACE = "it writes to its operand"


class _Waits(Rule):
    for_transformers, frames = True, 0

    def obstacle(self, value: Any, operation: Any) -> str | None:
        if isinstance(operation.x, (int, float)) or isinstance(operation.other, (int, float)):
            return "an operand is a number"
        return _IN_PLACE if getattr(operation, "in_place", False) else None


def _hold_alone(window: Window, operation: Any) -> Value:
    if window.pending:
        window.force(window.pending[-1])
    return window.hold(operation)


class SumWaits(_Waits):
    consumers = (Add,)

    def fits(self, value: Any, operation: Add) -> bool:
        x, other = tensor_of(value), tensor_of(operation.other)
        if not (transformers.is_large(x) and has_kernels(other)):
            return False
        return x.shape == other.shape and x.stride() == other.stride() and x.device == other.device

    def apply(self, window: Window, value: Any, operation: Add) -> Value:
        return _hold_alone(window, Sum(value, operation.other))


class ProductWaits(_Waits):
    consumers = (Multiply,)

    def fits(self, value: Any, operation: Multiply) -> bool:
        x, factor = map(tensor_of, _larger_first(operation))
        return transformers.is_large_on_gpu(x) and elementwise.is_operand_of(x, factor)

    def apply(self, window: Window, value: Any, operation: Multiply) -> Value:
        x, factor = _larger_first(operation)
        product = MultiplyAdd(x)
        held = _hold_alone(window, product)
        product.factor = window.tensor_for_operation(factor)
        return held


def _larger_first(product: Multiply) -> tuple[Any, Any]:
    x, other = product.x, product.other
    return (x, other) if elementwise.larger_first(tensor_of(x), tensor_of(other)) else (other, x)


class ActivationWaits(_Waits):
    consumers = (Activate,)

    def obstacle(self, value: Any, operation: Activate) -> str | None:
        if operation.activation.name not in elementwise.ACTIVATIONS:
            return "PyTorch's backward does not keep its input"
        if operation.widens and not is_private(value):  # PyTorch keeps a copy, so the model may overwrite the input.
            return SHARED
        return _IN_PLACE if operation.in_place else None

    def fits(self, value: Any, operation: Activate) -> bool:
        x = tensor_of(value)
        return transformers.is_large_on_gpu(x) and elementwise.channel_axis_of(x) > 0

    def apply(self, window: Window, value: Any, operation: Activate) -> Value:
        return _hold_alone(window, MultiplyAdd(value, operation.activation, operation.widens))


class LinearWaits(_Waits):
    """The matrix product adds its bias for nothing, so only the bias's gradient has something to gain."""

    consumers = (Linear,)

    def obstacle(self, value: Any, operation: Linear) -> str | None:
        return None if type(operation) is Linear and operation.bias is not None else "it is no linear layer with a bias"

    def fits(self, value: Any, operation: Linear) -> bool:
        x, weight, bias = tensor_of(value), operation.weight, operation.bias
        if not (has_kernels(bias) and bias.requires_grad and torch.is_grad_enabled()):
            return False
        if not (transformers.is_large_on_gpu(x) and has_kernels(weight) and x.ndim > 1 and weight.ndim == 2):
            return False
        # An error must be raised where the layer is called.
        are_alike = x.dtype is weight.dtype is bias.dtype or all(map(autocast_type, (x, weight, bias)))
        fits_weight = weight.shape == (*bias.shape, x.shape[-1]) and x.device == weight.device == bias.device
        return are_alike and fits_weight and weight.numel() > 0

    def apply(self, window: Window, value: Any, operation: Linear) -> Value | None:
        # A layer that overtakes a pending operation makes the second operand of that one's consumer.
        if any(type(each.pending) is not SumOfNorm for each in window.pending):
            return None
        return _hold_alone(window, Projection(operation.x, operation.weight, operation.bias))
