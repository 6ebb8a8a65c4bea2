"""An add joins the layer that makes one of its terms: `norm(x) + residual`. Of two such layers, the later takes it."""

from typing import Any

from torch import Tensor

from eaves.nn.fusion.graph import SHARED, Rule, Value, is_private, other_operand, tensor_of
from eaves.nn.fusion.operations.arithmetic import Add
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_ordinary


class FuseResidual(Rule):
    producer, consumers = WithEpilogue, (Add,)

    def obstacle(self, value: Value, operation: Add) -> str | None:
        layer, other = value.pending, other_operand(value, operation)
        if not layer.takes_residual or layer.activation.name is not None:
            return "no activation follows it directly"
        if type(other) is Value and other.pending is not None:
            return SHARED if other is value else "it is added to the result of a later layer"
        if isinstance(other, (int, float)) and not _is_zero(other):
            return "what is added to it is no tensor"
        return visibility_obstacle(value, operation)

    def fits(self, value: Value, operation: Add) -> bool:
        residual = tensor_of(other_operand(value, operation))
        return _is_zero(residual) or is_residual(value.pending, residual, is_first=value is not operation.x)

    def apply(self, window: Window, value: Value, operation: Add) -> Value:
        layer, other = value.pending, other_operand(value, operation)
        if not _is_zero(other):
            layer.owns_residuals = bool(layer.residuals) or is_private(other)
            layer.residuals = (*layer.residuals, window.tensor_for_operation(other))
        return value

    def word(self, operation: Add) -> str | None:
        return None if _is_zero(operation.x) or _is_zero(operation.other) else "add"


def visibility_obstacle(value: Value, add: Add) -> str | None:
    """The sum takes the place of the layer's result, and under `+=` that of the left operand as well."""
    if value is add.x:
        return SHARED if value.is_shared and not add.in_place else None
    if value.is_shared:
        return SHARED
    may_be_seen = add.in_place and not is_private(add.x) and not _is_zero(add.x)
    return "it is added in place to a tensor that may be in use elsewhere" if may_be_seen else None


def is_residual(layer: WithEpilogue, residual: Any, is_first: bool) -> bool:
    """Whether adding a tensor neither broadcasts, nor promotes the type, nor decides the memory order."""
    if type(residual) is not Tensor or not is_ordinary(residual):
        return False
    x, (dtype, keeps_order) = layer.x, layer.result()
    if residual.dtype != dtype or residual.shape != x.shape or residual.device != x.device:
        return False
    has_same_order = residual.stride() == x.stride() if keeps_order else residual.is_contiguous()
    return has_same_order or not (is_first or 0 in residual.stride())


def _is_zero(term: Any) -> bool:
    """Blocks with optional branches start their sums at 0."""
    return type(term) is int and term == 0
