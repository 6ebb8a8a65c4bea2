"""Two batch norms whose results are added and activated run as one, as in a ResNet's projection block.

The earlier norm's result never reaches memory, and backward reads the gradient once for both.
"""

from torch import Tensor

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import SHARED, Rule, Value, is_private, other_operand
from eaves.nn.fusion.operations.arithmetic import Add
from eaves.nn.fusion.operations.batch_norm import BatchNorm
from eaves.nn.fusion.rules.aliases import TIMES_THE_SIZE
from eaves.nn.fusion.rules.residual import is_residual, visibility_obstacle
from eaves.nn.fusion.window import Window
from eaves.ops import fused


class NormPair(BatchNorm):
    """A batch norm whose residual is the result of an earlier one that has not run."""

    def __init__(self, later: BatchNorm, earlier: BatchNorm) -> None:
        super().__init__(later.x, later.state, later.training)
        self.earlier, self.owns_x, self.cancelled_bias = earlier, later.owns_x, later.cancelled_bias

    def is_bare(self) -> bool:
        return False

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        return self.earlier.lets_pass(reads) and super().lets_pass(reads)

    def run(self) -> Tensor:
        arguments = self.x, self.state, self.earlier.x, self.earlier.state, self.activation
        if self.residuals or not fused.can_pair(*arguments):
            self.residuals, self.owns_residuals = (self.earlier.run(), *self.residuals), True
            return super().run()
        y, second = fused.batch_norm_pair(*arguments)
        if self.alias is not None:
            self.alias.fill(second, y)
        return self.after_update(self.earlier.after_update(y))


class PairNorms(Rule):
    producer, earlier_producer, consumers, depends_on_size = BatchNorm, BatchNorm, (Add,), True
    size = TIMES_THE_SIZE

    def obstacle(self, value: Value, operation: Add) -> str | None:
        other = other_operand(value, operation)
        if not (value.pending.is_bare() and other.pending.is_bare()):
            return "one of the norms has an add or an activation already"
        if other.position + 1 != value.position:
            return "another layer is called between the norms"
        return visibility_obstacle(value, operation) if is_private(other) else SHARED

    def fits(self, value: Value, operation: Add) -> bool:
        later, earlier = value.pending, other_operand(value, operation).pending
        if not sizes.is_on_gpu(later.x) or not all(map(_is_usual, (later, earlier))):
            return False
        # The earlier norm's update must be finished before the later one updates the same statistics.
        if earlier.cancelled_bias is not None and earlier.state.running_mean is later.state.running_mean:
            return False
        return is_residual(later, earlier.x, is_first=True)

    def apply(self, window: Window, value: Value, operation: Add) -> Value:
        value.pending = NormPair(value.pending, window.withdraw(other_operand(value, operation)))
        return value


def _is_usual(norm: BatchNorm) -> bool:
    """An alias of its input is given up, which costs less than the pair saves."""
    return norm.training and norm.is_local and norm.may_keep_x() and norm.result().keeps_order
