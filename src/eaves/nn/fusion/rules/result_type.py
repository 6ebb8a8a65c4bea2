"""A group norm makes its result in the type and the memory order that its only consumer would give it first.

Under autocast on a GPU, PyTorch's is contiguous and float32, and the convolution after it converts that back.
"""

import torch

from eaves.nn.fusion.graph import SHARED, Rule, Value
from eaves.nn.fusion.operations.conv1d import DepthwiseConv1d
from eaves.nn.fusion.operations.group_norm import GroupNorm
from eaves.nn.fusion.operations.linear import Convolution, Linear
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_channels_last, is_ordinary
from eaves.nn.namesake import Result
from eaves.runtime.pytorch.tensors import autocast_type


class ResultForConsumer(Rule):
    producer, consumers, depends_on_size = GroupNorm, (Linear, Convolution, DepthwiseConv1d), True

    def obstacle(self, value: Value, operation: Linear) -> str | None:
        return SHARED if value.is_shared else None

    def fits(self, value: Value, operation: Linear) -> bool:
        return is_ordinary(operation.weight)

    def apply(self, window: Window, value: Value, operation: Linear) -> None:
        norm, weight = value.pending, operation.weight
        x, (dtype, keeps_order) = norm.x, norm.result()
        if not norm.residuals and dtype == torch.float32:
            dtype = autocast_type(x) or dtype
        # With such a weight, a convolution's result is channels-last whatever the order of its input.
        has_weight_last = weight.ndim == x.ndim and weight.stride(1) == 1 < weight.shape[1] == weight.stride(-1)
        norm.wanted = Result(dtype, keeps_order or (has_weight_last and is_channels_last(x.stride())))
