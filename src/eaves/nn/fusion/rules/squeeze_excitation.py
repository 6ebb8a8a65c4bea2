"""The two ends of squeeze-and-excitation on large channels-last images: the mean of each plane, and the product."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import Rule, Substitute, tensor_of
from eaves.nn.fusion.operations.arithmetic import Multiply
from eaves.nn.fusion.operations.pool import PlaneMeans
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_ordinary
from eaves.ops import fused


class MeanWithViewGradient(Rule):
    """PyTorch's gradient is a whole contiguous tensor, which is slow to add to a channels-last one. Ours is a view."""

    consumers, size, depends_on_size = (PlaneMeans,), 1, True

    def fits(self, value: Any, operation: PlaneMeans) -> bool:
        x = tensor_of(value)
        return sizes.is_large_and_channels_last(x) and x.requires_grad and torch.is_grad_enabled()

    def apply(self, window: Window, value: Any, operation: PlaneMeans) -> Any:
        return window.compute(Substitute(lambda x: fused.plane_means(x, operation.keepdim), value))


class Gate(Rule):
    """Images times a factor for each of their planes. Backward makes both gradients in one pass.

    The compiler fuses that product and its gradients by itself.
    """

    consumers, depends_on_size, frames = (Multiply,), True, 0

    def fits(self, value: Any, operation: Multiply) -> bool:
        x, other = tensor_of(operation.x), tensor_of(operation.other)
        is_large = not (sizes.is_small(x, 1) and sizes.is_small(other, 1))
        return is_large and not is_dynamo_compiling() and (_is_gate(x, other) or _is_gate(other, x))

    def apply(self, window: Window, value: Any, operation: Multiply) -> Any:
        x, other = operation.x, operation.other
        images, factors = (x, other) if _is_gate(tensor_of(x), tensor_of(other)) else (other, x)
        return window.compute(Substitute(fused.gate, images, factors))


def _is_gate(images: Any, factors: Any) -> bool:
    # Without a backward, the rule saves a quarter as much.
    if sizes.is_small(images, 1) or not sizes.is_large_and_channels_last(images, 1 if images.requires_grad else 4):
        return False
    if not is_ordinary(factors) or factors.shape != (*images.shape[:2], 1, 1):
        return False
    return factors.dtype == images.dtype and factors.device == images.device
