"""An activation joins the layer before it: `relu(norm(x))`."""

from eaves.nn.fusion.graph import SHARED, Rule, Value
from eaves.nn.fusion.operations.activation import Activate
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.fusion.window import Window


class FuseActivation(Rule):
    producer, consumers = WithEpilogue, (Activate,)

    def obstacle(self, value: Value, operation: Activate) -> str | None:
        if value.is_shared and not operation.in_place:
            return SHARED
        if operation.widens:
            return "its activation changes the type under autocast"
        return None if value.pending.activation.name is None else "it has an activation already"

    def apply(self, window: Window, value: Value, operation: Activate) -> Value:
        value.pending.activation = operation.activation
        return value

    def word(self, operation: Activate) -> str | None:
        return operation.activation.name
