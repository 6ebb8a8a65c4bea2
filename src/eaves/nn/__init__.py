"""PyTorch modules, and `convert`, which puts them into an existing model."""

from eaves.runtime.extras import require as _require

_require("torch", extra="torch")

from eaves.nn.adapters.timm import _new_synchronized  # noqa: E402, F401
from eaves.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm  # noqa: E402
from eaves.nn.conv1d import Conv1d  # noqa: E402
from eaves.nn.conversion import convert, revert  # noqa: E402
from eaves.nn.convolution import Conv2d, Conv3d  # noqa: E402
from eaves.nn.fusion.blocks import _load_fused_graph, _new_block  # noqa: E402, F401
from eaves.nn.group_norm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d  # noqa: E402
from eaves.nn.layer_norm import LayerNorm, RMSNorm  # noqa: E402
from eaves.nn.loss import CrossEntropyLoss  # noqa: E402
from eaves.nn.lrn import LocalResponseNorm  # noqa: E402
from eaves.nn.report import summary  # noqa: E402
from eaves.nn.row_conv import RowConv  # noqa: E402
from eaves.nn.softmax import LogSoftmax, Softmax  # noqa: E402
from eaves.stored import look_up_in_nn as __getattr__  # noqa: E402, F401

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "CrossEntropyLoss",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LocalResponseNorm",
    "LogSoftmax",
    "RMSNorm",
    "RowConv",
    "Softmax",
    "SyncBatchNorm",
    "convert",
    "revert",
    "summary",
]
