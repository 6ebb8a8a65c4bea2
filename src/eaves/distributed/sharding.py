"""Softmax over an axis that is split over the ranks."""

from typing import Any

import torch
from torch import Tensor

from eaves.distributed.collective import gather, has_group
from eaves.ops.softmax import api, sharded
from eaves.runtime import checks, pytorch


def softmax(x: Any, axis: int = -1, *, group: Any = None) -> Any:
    """This rank's shard of the softmax over all ranks' shards, joined along `axis`. Shards may be unequal or empty."""
    return _forward(x, axis, False, group) if has_group() else api.softmax(x, axis)


def log_softmax(x: Any, axis: int = -1, *, group: Any = None) -> Any:
    """This rank's shard of the log-softmax over all ranks' shards, joined along `axis`."""
    return _forward(x, axis, True, group) if has_group() else api.log_softmax(x, axis)


@torch.compiler.disable
def _forward(x: Tensor, axis: int, log: bool, group: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a PyTorch tensor to be sharded over a process group, not a {type(x).__name__}")
    (axis,) = checks.axes("axis", (checks.integer("axis", axis),), x.ndim)
    if x.is_cuda and pytorch.autocast_type(pytorch.floats("x", x, x)):
        x = x.float()
    return _Sharded.apply(x, axis, log, group)


def _two_passes(x: Tensor, dy: Tensor | None, axis: int, log: bool, group: Any) -> Tensor:
    return sharded.finish(x, dy, gather(sharded.summarise(x, dy, axis, log), group), axis, log)


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *options: Any) -> Tensor:
        y = _two_passes(x, None, *options)
        ctx.options = options
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _two_passes(ctx.saved_tensors[0], dy, *ctx.options), None, None, None
