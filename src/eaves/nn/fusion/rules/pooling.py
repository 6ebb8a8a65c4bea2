"""Max and average pooling of large channels-last images. PyTorch's kernels run at half the speed of a copy or less."""

from typing import Any

from eaves.nn.fusion import sizes
from eaves.nn.fusion.graph import Rule, Substitute, tensor_of
from eaves.nn.fusion.operations.pool import Pool
from eaves.nn.fusion.window import Window
from eaves.ops import fused


class FasterPool(Rule):
    consumers, size, depends_on_size = (Pool,), 1, True

    def fits(self, value: Any, operation: Pool) -> bool:
        x = tensor_of(value)
        return sizes.is_large_and_channels_last(x) and operation.window(x) is not None

    def apply(self, window: Window, value: Any, operation: Pool) -> Any:
        geometry = operation.window(tensor_of(value))
        return window.compute(Substitute(lambda x: fused.pool(x, geometry), value))
