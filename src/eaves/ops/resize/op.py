"""Bilinear and nearest resizing of images. Only `convert` uses it, and only a GPU has kernels for it."""

from typing import Any

from eaves.ops.resize import planner
from eaves.ops.resize.problem import Options
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.signature import Call


def resize(x: Any, options: Options, size: tuple[int, int], is_channels_last: bool, dtype: Any) -> Any:
    """The result has this height and width, this memory format and this type."""
    return FORWARD.on_tensors.call((x,), (options, size, is_channels_last, dtype))


def _gradient(call: Call, _: frozenset[str]) -> Backward:
    return Backward(BACKWARD, (call.options, tuple(call.x.shape[2:]), call.is_channels_last, call.x.dtype))


FORWARD = Operation(
    "resize",
    planner.forward,
    ("y",),
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=f"{__package__}.decomposition:forward",
    gradient=_gradient,
)
BACKWARD = Operation(
    "resize_backward",
    planner.backward,
    ("dx",),
    lacks_kernels=lambda call: call.dy.is_cpu,
    decomposition=f"{__package__}.decomposition:backward",
)
