"""The cross entropy module."""

import inspect

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401

from eaves.nn.inputs import is_ordinary
from eaves.ops.loss.op import cross_entropy
from eaves.runtime.pytorch.tensors import autocast_type


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, computed by `eaves.cross_entropy`. Class probabilities are left to PyTorch."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not _has_kernels(self, input, target):
            return super().forward(input, target)
        loss = cross_entropy(
            input,
            target,
            min(input.ndim - 1, 1),
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
        return loss if autocast_type(input) else loss.to(input.dtype)

    # TorchScript compiles the namesake's instead, and looks for `F` in this file.
    vars(forward).update(__signature__=inspect.signature(forward), __wrapped__=nn.CrossEntropyLoss.forward)


def _has_kernels(module: nn.CrossEntropyLoss, x: Tensor, target: Tensor) -> bool:
    """If not, the namesake computes the loss, or words its own error."""
    if not (is_ordinary(x) and is_ordinary(target) and x.is_floating_point() and x.ndim and x.device == target.device):
        return False
    rows = (x.shape[0], *x.shape[2:]) if x.ndim > 1 else ()
    is_usual = module.reduction in ("mean", "sum", "none") and 0 <= module.label_smoothing <= 1
    has_fixed_weight = module.weight is None or (is_ordinary(module.weight) and not module.weight.requires_grad)
    return is_usual and has_fixed_weight and target.dtype in (torch.int64, torch.uint8) and target.shape == rows
