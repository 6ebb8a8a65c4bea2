"""A batch norm in training, a rising activation and a max pool, as in a ResNet's stem.

In each channel the norm's result rises or falls with x, so the pool can choose among the values of x itself. Only the
chosen ones are normalized, and neither the norm's whole result nor its gradient ever reaches memory.
"""

from typing import Any

from torch import Tensor

from eaves.nn import batch_norm
from eaves.nn.fusion import neighbours
from eaves.ops import fused
from eaves.ops.common.activations import Activation


def normalize_and_pool(module: Any, x: Tensor, activation: Activation, *args: Any, **kwargs: Any) -> Tensor | None:
    """`max_pool2d(activation(module(x)), *args, **kwargs)`, or None if they must run apart."""
    window, state = neighbours.max_window(x, *args, **kwargs), batch_norm.state_of(module)
    if window is None or not batch_norm.trains_alone(module) or not fused.can_pool_batch_norm(x, state, activation):
        return None
    return fused.batch_norm_max_pool(x, state, activation, window)
