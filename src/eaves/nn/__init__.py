"""PyTorch modules, and `convert`, which puts them into an existing model."""

from eaves.runtime.extras import require as _require

_require("torch", extra="torch")

from eaves.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm  # noqa: E402
from eaves.nn.conversion import convert  # noqa: E402
from eaves.nn.fusion.blocks import _new_fused_block  # noqa: E402
from eaves.nn.layers import LocalResponseNorm, LogSoftmax, RowConv, Softmax  # noqa: E402

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "LocalResponseNorm",
    "LogSoftmax",
    "RowConv",
    "Softmax",
    "SyncBatchNorm",
    "convert",
]

# A pickle names these by module. Naming the package leaves its files free to move.
for _stored in (_new_fused_block, *(globals()[name] for name in __all__)):
    _stored.__module__ = __name__
