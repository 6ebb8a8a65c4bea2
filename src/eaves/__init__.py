"""Neural-network layers whose speed is set by memory traffic, on CPU, CUDA and OpenCL."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from eaves import stored as _stored  # noqa: F401
from eaves.ops.batch_norm.op import batch_norm, batch_norm_backward, batch_norm_saved
from eaves.ops.depthwise_conv.op import depthwise_conv, depthwise_conv_backward
from eaves.ops.group_norm.op import group_norm, group_norm_backward
from eaves.ops.layer_norm.op import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from eaves.ops.loss.linear.op import linear_cross_entropy, linear_log_prob
from eaves.ops.loss.op import cross_entropy, cross_entropy_backward, log_prob, log_prob_backward
from eaves.ops.lrn.op import lrn, lrn_backward
from eaves.ops.row_conv.op import row_conv, row_conv_backward
from eaves.ops.row_conv.stream import RowConvStream
from eaves.ops.softmax.op import log_softmax, log_softmax_backward, softmax, softmax_backward
from eaves.runtime.cpu.threads import get_num_threads, set_num_threads
from eaves.runtime.explain import explain

__all__ = [
    "RowConvStream",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_saved",
    "cross_entropy",
    "cross_entropy_backward",
    "depthwise_conv",
    "depthwise_conv_backward",
    "explain",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear_cross_entropy",
    "linear_log_prob",
    "log_prob",
    "log_prob_backward",
    "log_softmax",
    "log_softmax_backward",
    "lrn",
    "lrn_backward",
    "rms_norm",
    "rms_norm_backward",
    "row_conv",
    "row_conv_backward",
    "set_num_threads",
    "softmax",
    "softmax_backward",
]

# A pickle then names these as users do, and not by the private modules that hold them.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> _ModuleType:
    """`eaves.nn`, `eaves.compat` and `eaves.distributed` need PyTorch, so they are imported on first use."""
    if name in ("nn", "compat", "distributed"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
