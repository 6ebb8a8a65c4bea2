"""A norm's backward adds the gradient of a second consumer of its input or its result.

Autograd would add the two consumers' gradients in a pass of its own. Here the second consumer reads an *alias*: the
same memory, as another result of the norm. Its gradient then reaches the norm's backward apart, whose kernel adds it.
Only operations ever get an alias.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import Operation, Rule, Value
from eaves.nn.fusion.operations.batch_norm import BatchNorm
from eaves.nn.fusion.operations.group_norm import GroupNorm
from eaves.nn.fusion.operations.linear import Convolution, Linear
from eaves.nn.fusion.window import Window
from eaves.ops import fused

TIMES_THE_SIZE = 2
"""An alias saves less than the other rules do, so its tensor must be this many times as large."""
_ONE_CONSUMER = "the tensor has one consumer"


class Alias:
    """A request for an alias, which the norm fills when it runs."""

    def __init__(self, is_of_input: bool) -> None:
        self.is_of_input, self.is_exposed = is_of_input, False
        self._alias: Tensor | None = None
        self._history: Any = None
        self._was_read = False

    def fill(self, alias: Tensor, tensor: Tensor) -> None:
        """A norm that cannot give an alias after all returns the tensor itself."""
        if not self.is_exposed and alias is not tensor:
            self._alias, self._history = alias, None if is_dynamo_compiling() else tensor.grad_fn

    def is_unused(self) -> bool:
        return self._alias is not None

    def read(self, tensor: Tensor) -> Tensor:
        """What the next consumer of the tensor gets."""
        alias, was_read, self._was_read = self._alias, self._was_read, True
        if alias is None or not was_read:
            return tensor
        self._alias = None
        if is_dynamo_compiling():
            return alias
        if not self.is_of_input:
            # Other code may yet get the tensor and ask for its whole gradient, so only backward can choose the path.
            return fused.alias_or_tensor(tensor, alias, self)
        # Code that has had the tensor since before the norm may have changed or detached it.
        return alias if tensor.grad_fn is self._history and tensor.data_ptr() == alias.data_ptr() else tensor

    def expose(self) -> None:
        """Other code now holds the tensor. It may write to it, or ask for its gradient."""
        self._alias, self.is_exposed = None, True


class AliasOfResult(Rule):
    producer, consumers, depends_on_size = BatchNorm, (Linear, Convolution), True
    size = TIMES_THE_SIZE

    def obstacle(self, value: Value, operation: Linear) -> str | None:
        return None if value.is_shared else _ONE_CONSUMER

    def fits(self, value: Value, operation: Linear) -> bool:
        norm = value.pending
        return sizes.is_on_gpu(norm.x) and norm.alias is None and can_give_alias(norm, norm.x)

    def apply(self, window: Window, value: Value, operation: Linear) -> None:
        value.alias = value.pending.alias = Alias(is_of_input=False)


class AliasOfInput(Rule):
    consumers, depends_on_size = (BatchNorm, GroupNorm), True
    size = TIMES_THE_SIZE

    def obstacle(self, value: Any, operation: Operation) -> str | None:
        return None if type(value) is Value and value.is_shared else _ONE_CONSUMER

    def fits(self, value: Value, operation: Operation) -> bool:
        if value.alias is not None or not sizes.is_on_gpu(value.tensor):
            return False
        # The compiler would not pass a write through another name on to the alias.
        return not (value.is_exposed and is_dynamo_compiling()) and can_give_alias(operation, value.tensor)

    def apply(self, window: Window, value: Value, operation: Any) -> None:
        value.alias = operation.alias = Alias(is_of_input=True)


def can_give_alias(norm: Any, x: Tensor) -> bool:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return False
    return norm.training and norm.is_local if isinstance(norm, BatchNorm) else norm.settings.groups is not None
