"""A depthwise convolution of channels-last images takes the batch norm before it, and in inference the one after it."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import SHARED, Rule, Value
from eaves.nn.fusion.operations.batch_norm import BatchNorm
from eaves.nn.fusion.operations.depthwise import DepthwiseConv2d
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_ordinary
from eaves.nn.namesake import Result
from eaves.ops import fused
from eaves.ops.common.activations import IDENTITY
from eaves.runtime.pytorch.routing import is_recording
from eaves.runtime.pytorch.tensors import autocast_type

_WINDOW = (3, 3)
"""Larger windows are bound by arithmetic, and the norm would cost them as much as its own pass does."""


class NormedDepthwise(WithEpilogue):
    takes_residual = False
    after: BatchNorm | None = None

    def __init__(self, x: Tensor, before: BatchNorm | None, convolution: DepthwiseConv2d) -> None:
        self.x, self.before, self.convolution = x, before, convolution

    def result(self) -> Result:
        return Result(autocast_type(self.x) or self.x.dtype, True)

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        before, after, settings = self.before, self.after, self.convolution.settings
        filter = fused.Filter(settings.weight, settings.bias)
        how = fused.convolution_for(x, settings.window(), self.activation)
        if before is not None and before.training:
            return before.after_update(fused.train_norm_and_convolve(x, before.state, before.activation, filter, how))
        first, second = (None if norm is None else norm.state for norm in (before, after))
        activation = IDENTITY if before is None else before.activation
        return fused.convolve_between_norms(x, first, activation, filter, second, how)


class NormIntoDepthwise(Rule):
    producer, consumers, size, depends_on_size = BatchNorm, (DepthwiseConv2d,), 1, True

    def obstacle(self, value: Value, operation: DepthwiseConv2d) -> str | None:
        if type(value.pending) is not BatchNorm or value.pending.residuals or value.pending.alias is not None:
            return "the norm has an add or an alias, or is synchronized"
        return SHARED if value.is_shared else operation.obstacle()

    def fits(self, value: Value, operation: DepthwiseConv2d) -> bool:
        norm, x = value.pending, value.pending.x
        if not (_takes_images(x) and operation.fits(x) and operation.waits and operation.is_tuned()):
            return False
        weight, bias, _, _, dilation, _ = operation.settings
        if not (weight.shape[2:] == _WINDOW and tuple(dilation) == (1, 1) and _is_usual(norm, x)):
            return False
        return x.numel() > x.shape[1] if norm.training else _is_frozen(norm, x, weight, bias)

    def apply(self, window: Window, value: Value, operation: DepthwiseConv2d) -> Value | None:
        if window.pending[-1] is not value:  # The norms must update their statistics in the order of their calls.
            return None
        norm = window.withdraw(value)
        return window.hold(NormedDepthwise(norm.x, norm, operation))


class NormIntoWeights(Rule):
    producer, consumers, depends_on_size = (DepthwiseConv2d, NormedDepthwise), (BatchNorm,), True

    def obstacle(self, value: Value, operation: BatchNorm) -> str | None:
        if type(operation) is not BatchNorm or operation.training:
            return "the norm is in training"
        is_bare = value.pending.is_bare() and getattr(value.pending, "after", None) is None
        return SHARED if value.is_shared else None if is_bare else "another step lies between them"

    def fits(self, value: Value, operation: BatchNorm) -> bool:
        normed, x = _as_normed(value.pending), value.pending.x
        weight, bias, *_ = normed.convolution.settings
        # The norm's checks need only the type and the channels of the convolution's result.
        result = x.new_empty((0, x.shape[1], 1, 1), dtype=normed.result().dtype) if _takes_images(x) else None
        if result is None or not (operation.fits(result) and _is_usual(operation, x)):
            return False
        return _is_frozen(operation, x, weight, bias) and not (normed.before is not None and normed.before.training)

    def apply(self, window: Window, value: Value, operation: BatchNorm) -> Value | None:
        if window.pending[-1] is not value:  # A later norm in training may update the statistics that this one reads.
            return None
        value.pending = _as_normed(value.pending)
        value.pending.after = operation
        return value


def _as_normed(operation: Any) -> NormedDepthwise:
    return operation if type(operation) is NormedDepthwise else NormedDepthwise(operation.x, None, operation)


def _takes_images(x: Tensor) -> bool:
    """Up to these sizes, the kernel that slides takes every tuned window."""
    is_image = not is_dynamo_compiling() and sizes.is_large_and_channels_last(x, 0)
    return is_image and x.numel() < 1 << 30 and x.stride(2) < 1 << 26


def _is_usual(norm: BatchNorm, x: Tensor) -> bool:
    """A norm with any other state is left alone, and PyTorch then words its error."""
    weight, bias, mean, var, count, momentum, eps = norm.state
    vectors = [each for each in (weight, bias, mean, var) if each is not None]
    if not all(map(is_ordinary, vectors)) or len({(each.shape, each.dtype) for each in vectors}) > 1:
        return False
    if not all(each is None or each.device == x.device for each in (*vectors, count)):
        return False
    has_momentum = momentum is None or (type(momentum) is float and 0 <= momentum <= 1)
    has_count = count is None or (count.dtype is torch.int64 and count.ndim == 0)
    return has_momentum and has_count and type(eps) is float and 1e-30 <= eps <= 1 and (mean is None) is (var is None)


def _is_frozen(norm: BatchNorm, *tensors: Tensor | None) -> bool:
    """Whether the norm has running statistics, and neither it nor these tensors need a gradient."""
    state = norm.state
    return state.running_mean is not None and not is_recording(
        (*tensors, state.weight, state.bias, state.running_mean, state.running_var)
    )
