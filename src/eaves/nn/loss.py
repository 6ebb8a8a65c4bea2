"""The cross entropy module, and what `convert` shares with it to match PyTorch's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eaves.nn.inputs import is_ordinary
from eaves.nn.namesake import REPLACED, Namesake
from eaves.ops.loss.op import cross_entropy, cross_entropy_of_copies
from eaves.runtime.pytorch.tensors import autocast_type


class Settings(NamedTuple):
    weight: Any
    ignore_index: Any
    reduction: Any
    label_smoothing: Any


class CrossEntropyLoss(Namesake, nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, computed by `eaves.cross_entropy`. Class probabilities are left to PyTorch."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.is_left_to_pytorch() or not fits(settings := settings_of(self), input, target):
            return super().forward(input, target)
        # A program that was written for PyTorch's loss may overwrite the logits before backward.
        function = cross_entropy_of_copies if REPLACED in self.__dict__ else cross_entropy
        return compute(settings, input, target, function)


def settings_of(module: nn.CrossEntropyLoss) -> Settings:
    return Settings(module.weight, module.ignore_index, module.reduction, module.label_smoothing)


def fits(settings: Settings, x: Tensor, target: Tensor) -> bool:
    """Whether Eaves takes a call. If not, PyTorch computes the loss, or words its own error."""
    if not (is_ordinary(x) and is_ordinary(target) and x.is_floating_point() and x.ndim and x.device == target.device):
        return False
    rows, weight = (x.shape[0], *x.shape[2:]) if x.ndim > 1 else (), settings.weight
    is_usual = settings.reduction in ("mean", "sum", "none") and 0 <= settings.label_smoothing <= 1
    has_fixed_weight = weight is None or (is_ordinary(weight) and not weight.requires_grad)
    return is_usual and has_fixed_weight and target.dtype in (torch.int64, torch.uint8) and target.shape == rows


def compute(settings: Settings, x: Tensor, target: Tensor, function: Callable[..., Tensor]) -> Tensor:
    """The loss in PyTorch's type, by `function`, which takes the arguments of `eaves.cross_entropy`."""
    weight, ignore_index, reduction, smoothing = settings
    axis = min(x.ndim - 1, 1)
    loss = function(
        x, target, axis, weight=weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )
    return loss if autocast_type(x) else loss.to(x.dtype)
