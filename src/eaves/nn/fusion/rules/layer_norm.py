"""A layer or RMS norm takes the add before it, and its backward adds the gradient of the residual stream."""

from typing import Any

import torch

from eaves.nn.fusion import transformers
from eaves.nn.fusion.graph import SHARED, Rule, Value, tensor_of
from eaves.nn.fusion.operations.elementwise import Sum
from eaves.nn.fusion.operations.layer_norm import LayerNorm, SumOfNorm
from eaves.nn.fusion.rules.aliases import AliasOfInput
from eaves.nn.fusion.window import Window


class EnterTransformer(Rule):
    """A large layer norm brings the rules for transformers into force, in a block that has other fusions too."""

    consumers, depends_on_size, frames = (LayerNorm,), True, 0

    def fits(self, value: Any, operation: LayerNorm) -> bool:
        return transformers.is_large(tensor_of(value))

    def apply(self, window: Window, value: Any, operation: LayerNorm) -> None:
        window.in_transformer = True


class SumIntoNorm(Rule):
    """`norm(x + skip)`. The gradient that the norm gives the sum then goes straight to its two terms.

    Code that got the sum could ask for its gradient, and would miss that part. So the sum must be private or hidden.
    """

    producer, consumers, for_transformers = Sum, (LayerNorm,), True

    def obstacle(self, value: Value, operation: LayerNorm) -> str | None:
        return SHARED if value.is_shared and not value.is_hidden else None

    def fits(self, value: Value, operation: LayerNorm) -> bool:
        wider, narrower = _wider_first(value.pending)
        has_type_of_sum = torch.promote_types(wider.dtype, narrower.dtype) is wider.dtype
        return has_type_of_sum and operation.fits(wider)

    def apply(self, window: Window, value: Value, operation: LayerNorm) -> Value:
        operation.x, operation.skip = _wider_first(window.withdraw(value))
        operation.owns_x, operation.gives_sum = True, value.is_shared  # Backward keeps the sum in place of x.
        result = window.hold(operation)
        if value.is_shared:
            value.pending, value.position = SumOfNorm(operation), result.position
            window.pending.append(value)
        return result

    def word(self, operation: LayerNorm) -> str:
        return "add"


def _wider_first(terms: Sum) -> tuple[Any, Any]:
    """The terms of a dry run have no types, and keep their order."""
    x, other = terms.x, terms.other
    are_tensors = isinstance(x, torch.Tensor) and isinstance(other, torch.Tensor)
    return (other, x) if are_tensors and other.element_size() > x.element_size() else (x, other)


class AliasOfStream(AliasOfInput):
    """In `x + branch(norm(x))`, the gradient of the first term reaches the norm's backward, whose kernel adds it."""

    consumers = (LayerNorm,)  # type: ignore[assignment]
    size, for_transformers = 0, True

    def fits(self, value: Value, operation: LayerNorm) -> bool:  # type: ignore[override]
        x = value.tensor
        return value.alias is None and transformers.is_large_on_gpu(x) and x.requires_grad and torch.is_grad_enabled()
