"""Batch norm with statistics over every rank's share of the batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.distributed.collective import gather, has_group
from eaves.ops.batch_norm import api
from eaves.ops.batch_norm.calls import Options
from eaves.runtime import checks

Arrays = tuple[Any, Any, Any, Any, Any, Any]
"""Those that follow x in `api.normalize`."""


def batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channel_axis: int | Sequence[int] = 1,
    residual: Any = None,
    activation: str | None = None,
    lengths: Any = None,
    out: Any = None,
    return_saved: bool = False,
    group: Any = None,
) -> Any:
    """`eaves.batch_norm` on this rank's share of the batch, which may be of any size, or empty.

    Batch statistics are those of all ranks. The gradients of `weight` and `bias` are this rank's share.
    """
    options = api.checked_options(channel_axis, activation, training, checks.number("momentum", momentum), eps)
    arrays = running_mean, running_var, weight, bias, residual, lengths
    return _normalize(x, arrays, options, group, out=out, return_saved=return_saved)


def tracked_batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float | None,
    eps: float,
    *,
    batches_tracked: Any,
    residual: Any = None,
    activation: str | None = None,
    lengths: Any = None,
    group: Any = None,
) -> Any:
    """`batch_norm` for the module. Training adds one to `batches_tracked`, and a momentum of None is 1 / that."""
    options, batches = api.tracked_options(activation, training, momentum, eps, batches_tracked)
    return _normalize(x, (running_mean, running_var, weight, bias, residual, lengths), options, group, batches=batches)


def _normalize(x: Any, arrays: Arrays, options: Options, group: Any, **more: Any) -> Any:
    uses_batch = options[2] or arrays[0] is None
    if uses_batch and has_group():
        return _synchronized(x, arrays, options, group, more)
    return api.normalize(x, *arrays, options, **more)


@torch.compiler.disable
def _synchronized(x: Any, arrays: Arrays, options: Options, group: Any, more: dict[str, Any]) -> Any:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a PyTorch tensor to be synchronized over a process group, not a {type(x).__name__}")
    return api.normalize(x, *arrays, options, exchange=partial(gather, group=group), **more)
