"""A DenseNet joins the same tensors again and again, each time with one more, and normalizes the result.

Each concatenation here reads an alias of the last one in place of those tensors. Its gradient then goes back as one
slice, which the last norm's backward adds, and not as a slice for each tensor that autograd must add.
"""

import operator
from typing import NamedTuple

from torch import Tensor

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import SHARED, Rule, Value
from eaves.nn.fusion.operations.arithmetic import JoinChannels
from eaves.nn.fusion.operations.batch_norm import BatchNorm
from eaves.nn.fusion.rules.aliases import Alias, can_give_alias
from eaves.nn.fusion.window import Window

_NOTE = "last concatenation"


class _Concatenation(NamedTuple):
    value: Value
    parts: tuple[Tensor, ...]

    def is_start_of(self, parts: tuple[Tensor, ...]) -> bool:
        return len(parts) > len(self.parts) and all(map(operator.is_, self.parts, parts))


class ExtendConcatenation(Rule):
    producer, consumers, depends_on_size = JoinChannels, (BatchNorm,), True
    frames = 2  # The caller of the layer keeps the list of tensors.

    def obstacle(self, value: Value, operation: BatchNorm) -> str | None:
        """Another consumer would see the next concatenation's gradient in that of this one."""
        return SHARED if value.is_shared else None

    def fits(self, value: Value, operation: BatchNorm) -> bool:
        newest = value.pending.parts[-1]
        return sizes.is_on_gpu(newest) and can_give_alias(operation, newest)

    def apply(self, window: Window, value: Value, operation: BatchNorm) -> None:
        join, last = value.pending, window.notes.get(_NOTE)
        window.notes[_NOTE] = _Concatenation(value, join.parts)
        if last is not None and last.value.alias.is_unused() and last.is_start_of(join.parts):
            join.parts = (window.tensor_for_operation(last.value), *join.parts[len(last.parts) :])
        value.alias = operation.alias = Alias(is_of_input=True)
