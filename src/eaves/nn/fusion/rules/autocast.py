"""Under autocast a transformer's norms give float32, and each linear layer casts that to a half type for itself."""

from typing import Any

import torch

from eaves.nn.fusion import transformers
from eaves.nn.fusion.graph import SHARED, Operation, Rule, Value, tensor_of
from eaves.nn.fusion.operations.elementwise import MOST_LAYERS_OF_A_CAST, Cast, MultiplyAdd, to_autocast_type
from eaves.nn.fusion.operations.layer_norm import LayerNorm
from eaves.nn.fusion.operations.linear import Linear
from eaves.nn.fusion.window import Window
from eaves.nn.inputs import is_ordinary
from eaves.runtime.pytorch.tensors import autocast_type

_LAST_CAST = "last cast"


class TypeForLinear(Rule):
    """A result whose only consumer is a linear layer is made in that layer's type."""

    producer, consumers = (LayerNorm, MultiplyAdd), (Linear, Cast)
    for_transformers = depends_on_size = True

    def obstacle(self, value: Value, operation: Operation) -> str | None:
        return SHARED if value.is_shared else None

    def fits(self, value: Value, operation: Any) -> bool:
        is_plain = type(operation) is Cast or is_ordinary(operation.weight)
        return is_plain and value.pending.result_type() is torch.float32

    def apply(self, window: Window, value: Value, operation: Operation) -> None:
        value.pending.wanted_type = autocast_type(value.pending.x)


class CastOnce(Rule):
    """The linear layers that read one tensor in turn, as for queries, keys and values, share one cast of it."""

    consumers = (Linear,)
    for_transformers = depends_on_size = True

    def obstacle(self, value: Any, operation: Linear) -> str | None:
        return None if type(operation) is Linear else "it is a convolution"

    def fits(self, value: Any, operation: Linear) -> bool:
        x = tensor_of(value)
        is_cast = type(x) is torch.Tensor and x.dtype is torch.float32 and autocast_type(x) is not None
        return is_cast and transformers.is_large(x) and operation.fits(x)

    def apply(self, window: Window, value: Any, operation: Linear) -> None:
        x = tensor_of(value)
        source, cast, layers = window.notes.get(_LAST_CAST, (None, None, 0))
        if source is not x or layers == MOST_LAYERS_OF_A_CAST:
            cast, layers = to_autocast_type(window.tensor_for_operation(value)), 0
        window.notes[_LAST_CAST] = x, cast, layers + 1
        window.share(value)
        operation.x = cast
