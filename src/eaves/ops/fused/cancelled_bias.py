"""A bias for each channel, before a norm that subtracts each channel's mean. The bias need never be added."""

import torch
from torch import Tensor

from eaves.ops.batch_norm.decomposition import unversioned
from eaves.ops.batch_norm.op import State
from eaves.ops.common.norm import as_number


def weight_for_cancelled_bias(bias: Tensor, weight: Tensor | None) -> Tensor:
    """The weight to give the norm, whose input lacks the bias.

    It is `weight` where the bias is finite and NaN elsewhere, so such a bias spoils the same results and gradients as
    it would have. A finite bias gets its gradient of zeros through it.
    """
    factor = (bias - bias).exp()
    return factor if weight is None else (weight * factor).to(weight.dtype)


def track_cancelled_bias(bias: Tensor, state: State) -> None:
    """Give the running statistics what they missed, right after the batch norm has updated them."""
    _, _, mean, var, count, momentum, _ = state
    if mean is None or (momentum is None and count is None):
        return
    with torch.no_grad():
        bias = bias.to(mean.dtype)
        unversioned(mean).add_(bias / count if momentum is None else bias * as_number(momentum))
        unversioned(var).add_(bias - bias)
