"""A diffusion transformer's `norm(x) * (1 + scale) + shift`: each sample gives the norm its own weight and bias."""

from typing import Any

import torch
from torch import Tensor

from eaves.nn.fusion import transformers
from eaves.nn.fusion.graph import Rule, Value, obstacle_to_operand, other_operand, tensor_of
from eaves.nn.fusion.operations.arithmetic import Add, Multiply
from eaves.nn.fusion.operations.layer_norm import LayerNorm
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import has_kernels


class NumberOvertakes(Rule):
    """`1 + scale` runs while the norm that it will multiply goes on waiting."""

    consumers, for_transformers, depends_on_size, frames = (Add,), True, True, 0

    def obstacle(self, value: Any, operation: Add) -> str | None:
        has_number = isinstance(operation.x, (int, float)) or isinstance(operation.other, (int, float))
        return None if has_number and not operation.in_place else "it adds no number, or writes to its operand"

    def apply(self, window: Window, value: Any, operation: Add) -> None:
        operation.overtakes = window.may_read()  # type: ignore[misc]


class _Modulates(Rule):
    producer, for_transformers, depends_on_size = LayerNorm, True, True

    def obstacle(self, value: Value, operation: Any) -> str | None:
        return obstacle_to_operand(value, operation)

    def fits(self, value: Value, operation: Any) -> bool:
        norm, vectors = value.pending, tensor_of(other_operand(value, operation))
        x, dtype = norm.x, norm.result_type()
        if not (has_kernels(vectors) and vectors.device == x.device and x.ndim > 2):
            return False
        has_shape = vectors.shape == (len(x), *[1] * (x.ndim - 2), x.shape[-1]) and vectors.stride(-1) == 1
        return has_shape and torch.promote_types(dtype, vectors.dtype) is dtype and not norm.activation


class ScaleIntoNorm(_Modulates):
    consumers = (Multiply,)

    def fits(self, value: Value, operation: Multiply) -> bool:
        norm, x = value.pending, value.pending.x
        is_plain = norm.modulation is None and norm.lets_pass(()) and norm.settings.axis is None
        is_plain = is_plain and len(norm.shape()) == 1 and x.is_contiguous() and x.shape[-1] > 1
        # PyTorch's product keeps the factor only if the norm's result needs a gradient, and ours always does.
        may_keep = x.requires_grad or not torch.is_grad_enabled()
        return is_plain and may_keep and transformers.is_large_on_gpu(x) and super().fits(value, operation)

    def apply(self, window: Window, value: Value, operation: Multiply) -> Value:
        value.pending.modulation = _vectors(window, value, operation), None
        return value


class ShiftIntoNorm(_Modulates):
    consumers = (Add,)

    def fits(self, value: Value, operation: Add) -> bool:
        factor, shift = value.pending.modulation or (None, None)
        return factor is not None and shift is None and super().fits(value, operation)

    def apply(self, window: Window, value: Value, operation: Add) -> Value:
        factor, _ = value.pending.modulation
        value.pending.modulation = factor, _vectors(window, value, operation)
        return value


def _vectors(window: Window, value: Value, operation: Any) -> Tensor:
    return window.tensor_for_operation(other_operand(value, operation)).flatten(1)
