"""A language model's head waits for its loss, which then needs no logits. Scales and a soft cap may come between."""

import math
from typing import Any

from torch import Tensor

from eaves.nn.adapters.transformers import CausalLoss
from eaves.nn.fusion.graph import SHARED, Rule, Value, tensor_of
from eaves.nn.fusion.operations.arithmetic import Multiply
from eaves.nn.fusion.operations.head import Head, OnLogits, Step
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_ordinary

_WORDS = {"mul": "scale", "div": "scale", "tanh": "softcap"}


class DeferHead(Rule):
    consumers, frames = (Head,), 0

    def fits(self, value: Any, operation: Head) -> bool:
        return operation.fits(tensor_of(value))

    def apply(self, window: Window, value: Any, operation: Head) -> Value:
        deferred = window.defer(operation)
        if isinstance(operation.x, Tensor):  # A dry run has no tensors.
            operation.isolate()
        return deferred


class FollowLogits(Rule):
    producer, consumers = Head, (Multiply, OnLogits)

    def obstacle(self, value: Value, operation: Any) -> str | None:
        step = _step_of(value, operation)
        if isinstance(step.number, (Tensor, Value)):
            return "its result is combined with a tensor"
        if step.method == "tanh" and step in value.pending.steps:
            return "its result is capped twice"
        return SHARED if value.is_shared else None

    def fits(self, value: Value, operation: Any) -> bool:
        method, number = _step_of(value, operation)
        is_usual = method not in ("mul", "div") or (type(number) in (int, float) and 0 < number < math.inf)
        return is_usual and value.pending.has_same_modes()

    def apply(self, window: Window, value: Value, operation: Any) -> Value:
        value.pending.steps = (*value.pending.steps, _step_of(value, operation))
        return value

    def word(self, operation: Any) -> str | None:
        return _WORDS.get(getattr(operation, "method", "mul"))


def _step_of(logits: Value, operation: Multiply | OnLogits) -> Step:
    """Where the logits are a divisor, they are the step's own number, and so rule it out."""
    if isinstance(operation, OnLogits):
        return Step(operation.method, operation.other)
    return Step("mul", operation.other if operation.x is logits else operation.x)


class LossWithoutLogits(Rule):
    """The head stays deferred. Code that reads the logits after the loss still gets them, from a product of its own."""

    producer, consumers = Head, (CausalLoss,)

    def fits(self, value: Value, operation: CausalLoss) -> bool:
        head = value.pending
        has_classes = head.weight.shape[:-1] == (operation.vocab_size,)
        return has_classes and is_ordinary(operation.targets) and head.has_same_modes()

    def apply(self, window: Window, value: Value, operation: CausalLoss) -> Any:
        head = operation.head = value.pending
        operation.words = ("linear", *getattr(head, "words", ()))
        loss = window.compute(operation)
        head.has_loss = loss is not None
        return loss
