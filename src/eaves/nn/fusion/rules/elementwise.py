"""Two element-wise steps of a transformer run as one kernel, in forward and in backward."""

from typing import Any

from eaves.nn.fusion.graph import SHARED, Rule, Value, obstacle_to_operand, other_operand, tensor_of
from eaves.nn.fusion.operations import elementwise
from eaves.nn.fusion.operations.activation import Activate
from eaves.nn.fusion.operations.arithmetic import Add, Multiply
from eaves.nn.fusion.operations.elementwise import MultiplyAdd, Projection
from eaves.nn.fusion.operations.linear import Linear
from eaves.nn.fusion.window import Window


class BiasIntoActivation(Rule):
    """`activation(linear(x))`. The activation's backward also sums the gradient of the layer's bias."""

    producer, consumers, for_transformers = Projection, (Activate,), True

    def obstacle(self, value: Value, operation: Activate) -> str | None:
        if operation.activation.name not in elementwise.ACTIVATIONS:
            return "PyTorch's backward does not keep its input"
        return SHARED if value.is_shared else None

    def apply(self, window: Window, value: Value, operation: Activate) -> Value:
        layer = window.withdraw(value)
        step = MultiplyAdd(window.hold(Linear(layer.x, layer.weight, None)), operation.activation, operation.widens)
        window.force(step.x)
        step.bias = layer.bias
        return window.hold(step)


class _TakesOperand(Rule):
    producer, for_transformers = MultiplyAdd, True

    def obstacle(self, value: Value, operation: Any) -> str | None:
        return obstacle_to_operand(value, operation)

    def fits(self, value: Value, operation: Any) -> bool:
        return elementwise.is_operand_of(value.pending.x, tensor_of(other_operand(value, operation)))


class GatedActivation(_TakesOperand):
    """`activation(gate) * up`. Backward keeps the two operands, and not the activation's result."""

    consumers = (Multiply,)

    def obstacle(self, value: Value, operation: Multiply) -> str | None:
        return super().obstacle(value, operation) if value.pending.factor is None else "it has a factor already"

    def fits(self, value: Value, operation: Multiply) -> bool:
        # PyTorch keeps no gate that needs no gradient, so the model would be free to overwrite that.
        gate, up = value.pending, tensor_of(other_operand(value, operation))
        may_keep_gate = gate.owns_x or gate.x.requires_grad
        return super().fits(value, operation) and (may_keep_gate or not up.requires_grad)

    def apply(self, window: Window, value: Value, operation: Multiply) -> Value:
        value.pending.factor = window.tensor_for_operation(other_operand(value, operation))
        return value


class ScaleIntoAdd(_TakesOperand):
    """`x * factor + skip`: a layer scale, a gate or a mask on the added branch, or the modulation of a norm."""

    consumers = (Add,)

    def obstacle(self, value: Value, operation: Add) -> str | None:
        is_product = value.pending.factor is not None and value.pending.skip is None
        return super().obstacle(value, operation) if is_product else "it is no product"

    def apply(self, window: Window, value: Value, operation: Add) -> Value:
        value.pending.skip = window.tensor_for_operation(other_operand(value, operation))
        return value
