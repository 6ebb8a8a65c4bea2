"""A batch norm in training, a rising activation and a max pool, as in a ResNet's stem.

In each channel the norm's result rises or falls with x, so the pool can choose among the values of x itself. Only the
chosen ones are normalized, and neither the norm's whole result nor its gradient ever reaches memory.
"""

from typing import Any

from torch import Tensor

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import SHARED, Operation, Rule, Value
from eaves.nn.fusion.operations.batch_norm import BatchNorm
from eaves.nn.fusion.operations.pool import MaxPool
from eaves.nn.fusion.rules.aliases import TIMES_THE_SIZE
from eaves.nn.fusion.window import Window
from eaves.ops import fused


class PooledNorm(Operation):
    def __init__(self, norm: BatchNorm, window: Any) -> None:
        self.norm, self.window = norm, window

    def run(self) -> Tensor:
        norm = self.norm
        return norm.after_update(fused.batch_norm_max_pool(norm.x, norm.state, norm.activation, self.window))


class PoolBeforeNorm(Rule):
    producer, consumers, depends_on_size = BatchNorm, (MaxPool,), True
    size = TIMES_THE_SIZE

    def obstacle(self, value: Value, operation: MaxPool) -> str | None:
        is_alone = type(value.pending) is BatchNorm and not value.pending.residuals
        return SHARED if value.is_shared else None if is_alone else "the norm has an add, or is synchronized"

    def fits(self, value: Value, operation: MaxPool) -> bool:
        norm = value.pending
        if not (norm.training and sizes.is_large_and_channels_last(norm.x)):
            return False
        return operation.window(norm.x) is not None and fused.can_pool_batch_norm(norm.x, norm.state, norm.activation)

    def apply(self, window: Window, value: Value, operation: MaxPool) -> Value:
        value.pending = PooledNorm(value.pending, operation.window(value.pending.x))
        return value
