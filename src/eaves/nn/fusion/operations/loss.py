"""Cross entropy, as a module and as a call of `functional.cross_entropy`."""

from typing import Any

from torch import nn
from torch.nn import functional

from eaves.nn import loss
from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import has_kernels
from eaves.ops.loss.op import cross_entropy_of_copies
from eaves.runtime.pytorch.tensors import autocast_type


class CrossEntropy(Operation):
    name = "cross_entropy"

    def __init__(self, x: Any, target: Any, settings: loss.Settings) -> None:
        self.x, self.target, self.settings = x, target, settings

    def fits(self, x: Any) -> bool:
        if not (has_kernels(x) and loss.fits(self.settings, x, self.target)):
            return False
        weight = self.settings.weight
        return weight is None or weight.dtype is x.dtype or autocast_type(x) is not None

    def run(self) -> Any:
        return loss.compute(self.settings, self.x, self.target, cross_entropy_of_copies)


def _of_call(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> CrossEntropy | None:
    if size_average is not None or reduce is not None:  # PyTorch warns that these are deprecated.
        return None
    return CrossEntropy(input, target, loss.Settings(weight, ignore_index, reduction, label_smoothing))


def _of_module(module: nn.CrossEntropyLoss, input: Any, target: Any) -> CrossEntropy:
    return CrossEntropy(input, target, loss.settings_of(module))


calls.layer(nn.CrossEntropyLoss, _of_module, "cross_entropy")
calls.function(functional, "cross_entropy", _of_call)
calls.kind("cross_entropy", nn.CrossEntropyLoss)
calls.LAYERS_AS_FUNCTIONS.append((nn.CrossEntropyLoss, functional.cross_entropy))
