"""The mean of each plane of channels-last images, as in a squeeze-and-excitation block.

PyTorch's gradient is a whole contiguous tensor, which is slow to add to a channels-last one. Ours is a broadcast view.
"""

import torch
from torch import Tensor
from torch.nn import functional

from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.pytorch.routing import DISPATCHER, route
from eaves.runtime.signature import Sizes


def plane_means(x: Tensor, keepdim: bool | None) -> Tensor:
    """`x.mean((2, 3), keepdim)`. With None it is `adaptive_avg_pool2d(x, 1)`, whose result has strides of its own."""
    return _FORWARD.call((x,), (keepdim,))


def _means(x: Tensor, /, keepdim: bool | None) -> Tensor:
    return functional.adaptive_avg_pool2d(x, 1) if keepdim is None else x.mean((2, 3), keepdim)


@composed()
def _backward(dy: Tensor, /, shape: Sizes) -> Tensor:
    batch, channels, height, width = shape
    dx = (dy / (height * width)).reshape(batch, channels, 1, 1).expand(shape)
    # In a half type, the compiler makes a sum with the view contiguous. It fuses this copy into that sum.
    return dx.contiguous(memory_format=torch.channels_last) if route(dy) == DISPATCHER else dx


_BACKWARD = Operation("plane_means_backward", _backward, ("dx",))
_FORWARD = Operation(
    "plane_means",
    composed()(_means),
    ("y",),
    decomposition=lambda call: _means(call.x, call.keepdim),
    gradient=lambda call, _: Backward(_BACKWARD, (tuple(call.x.shape),)),
)
