"""A language model's head under `keep_logits=False`, and the steps that may lie between its logits and the loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation, is_deferred
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.runtime.pytorch.tensors import autocast_type


class Step(NamedTuple):
    """A call of a method of the logits, with a number for `mul` and `div`."""

    method: str
    number: Any = None


class Head(Operation):
    """A linear layer, and the `steps` on its result. It is deferred, and runs only if some code needs the logits."""

    defers = True
    steps: tuple[Step, ...] = ()
    records: bool = False
    half: torch.dtype | None = None
    """Whether autograd was recording when the layer was called, and the type of any autocast then."""
    has_loss = False
    """Whether a loss has been computed without the logits, so that the model may leave them out of its output."""

    def __init__(self, x: Any, weight: Any, bias: Any) -> None:
        self.x, self.weight, self.bias = x, weight, bias

    def fits(self, x: Any) -> bool:
        return has_kernels(x) and is_ordinary(self.weight) and (self.bias is None or is_ordinary(self.bias))

    def isolate(self) -> None:
        """Code that the window cannot see runs before the product does. It may overwrite x, or change the modes."""
        self.x = self.x.clone()
        self.records, self.half = torch.is_grad_enabled(), autocast_type(self.x)

    def has_same_modes(self) -> bool:
        return self.records == torch.is_grad_enabled() and self.half == autocast_type(self.x)

    def is_left_out_of(self, result_class: type, field: str) -> bool:
        """An output class of `transformers` gets no logits if the loss did not need them."""
        return self.has_loss and field == "logits" and hasattr(result_class, "to_tuple")

    def scale_and_softcap(self) -> tuple[float, float | None]:
        """The steps as `softcap * tanh(scale * logits / softcap)`, or without a tanh as `scale * logits`."""
        scale, softcap = 1.0, None
        for method, number in self.steps:
            if method == "tanh":
                softcap = 1.0
            elif number is not None:
                factor = number if method == "mul" else 1 / number
                scale, softcap = scale * factor, None if softcap is None else softcap * factor
        return scale, softcap

    def run(self) -> Any:
        with torch.set_grad_enabled(self.records), torch.autocast(self.x.device.type, self.half, self.half is not None):
            logits = functional.linear(self.x, self.weight, self.bias)
            for step in self.steps:
                logits = getattr(logits, step.method)(*(() if step.number is None else (step.number,)))
        return logits


class OnLogits(Operation):
    """A step that only a deferred head takes. On any other tensor it is made as it was written."""

    def __init__(self, x: Any, method: str, other: Any = None) -> None:
        self.x, self.method, self.other = x, method, other


def _describe(method: str) -> calls.Describe:
    return lambda input: OnLogits(input, method) if is_deferred(input) else None


calls.OPERATORS["truediv"] = lambda x, other: OnLogits(x, "div", other)
for _owner, _name in (
    (torch, "tanh"),
    (functional, "tanh"),
    (Tensor, "tanh"),
    (Tensor, "float"),
    (Tensor, "contiguous"),
):
    calls.function(_owner, _name, _describe(_name))
