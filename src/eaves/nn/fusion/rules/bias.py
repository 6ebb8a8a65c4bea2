"""A large convolution leaves its bias to what follows. PyTorch adds it in a pass of its own too.

The bias then joins the add and the activation after it. Before a norm that would subtract it again, it cancels.
"""

import math
from typing import Any

from torch import Tensor

from eaves.nn.fusion import context, sizes
from eaves.nn.fusion.graph import SHARED, Rule, Value, tensor_of
from eaves.nn.fusion.operations.batch_norm import BatchNorm
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.fusion.operations.group_norm import GroupNorm
from eaves.nn.fusion.operations.linear import Convolution
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_ordinary
from eaves.ops import fused
from eaves.runtime.signature import replaced


class Bias(WithEpilogue):
    def __init__(self, x: Any, bias: Tensor) -> None:
        self.x, self.bias = x, bias

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return fused.add_bias(x, self.bias, residual, self.activation)


class DeferBias(Rule):
    consumers, depends_on_size, frames = (Convolution,), True, 0
    size = 1 / 32  # Few convolutions give over 32 times their input.

    def fits(self, value: Any, operation: Convolution) -> bool:
        x, weight, bias, stride = tensor_of(value), operation.weight, operation.bias, operation.stride
        if bias is None or not (is_ordinary(weight) and sizes.is_on_gpu(x) and sizes.is_on_gpu(bias)):
            return False
        if (
            operation.groups != 1
            or x.ndim != weight.ndim
            or bias.shape != weight.shape[:1]
            or bias.dtype != weight.dtype
        ):
            return False
        shrinkage = stride ** (x.ndim - 2) if isinstance(stride, int) else math.prod(stride)
        outputs, inputs = weight.shape[:2]
        return x.numel() * outputs >= sizes.fewest_elements() * inputs * shrinkage

    def apply(self, window: Window, value: Any, operation: Convolution) -> Value | None:
        if window.pending:  # A norm that waits for this result would lose its add to the bias.
            return None
        bias, operation.bias = operation.bias, None
        y = window.compute(operation)
        return None if y is None else window.hold(Bias(y, bias))


class CancelBias(Rule):
    producer, consumers, depends_on_size, frames = Bias, (BatchNorm, GroupNorm), True, 0

    def obstacle(self, value: Value, operation: WithEpilogue) -> str | None:
        if value.is_shared or not value.pending.is_bare():
            return SHARED if value.is_shared else "an add or an activation lies between them"
        return operation.obstacle()

    def fits(self, value: Value, operation: Any) -> bool:
        x = value.pending.x
        if not operation.fits(x):
            return False
        if isinstance(operation, BatchNorm):
            # A checkpoint's recomputation can stop in the norm, before the running mean has been given the bias.
            return operation.training and operation.is_local and context.checkpoint_decisions() is None
        settings = operation.settings
        return settings.groups in (None, x.shape[1]) and settings.rank in (None, x.ndim)

    def apply(self, window: Window, value: Value, operation: Any) -> Value:
        left_out = window.withdraw(value)
        operation.x, operation.owns_x, bias = left_out.x, True, left_out.bias
        if isinstance(operation, BatchNorm):
            state, operation.cancelled_bias = operation.state, bias
            operation.state = replaced(state, weight=fused.weight_for_cancelled_bias(bias, state.weight))
        else:
            settings = operation.settings
            operation.settings = replaced(settings, weight=fused.weight_for_cancelled_bias(bias, settings.weight))
        return window.hold(operation)
