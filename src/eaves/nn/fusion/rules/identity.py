"""A layer that does nothing, such as dropout in inference, hands on its input, be that pending or not."""

from typing import Any

from torch import Tensor

from eaves.nn.fusion.graph import Operation, Rule, Value
from eaves.nn.fusion.operations.activation import Identity
from eaves.nn.fusion.window import Window


class PassOver(Rule):
    consumers, frames = (Identity,), 0

    def fits(self, value: Any, operation: Identity) -> bool:
        return type(value) is Value or type(value) is Tensor

    def apply(self, window: Window, value: Any, operation: Identity) -> Any:
        return value


class PassOverPending(PassOver):
    producer = Operation
