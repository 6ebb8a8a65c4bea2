"""Softmax over an axis that is split over the ranks.

Each rank summarises its shard of every row. One all-gather shares the summaries, and each rank finishes its shard.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.distributed.collective import check_shard, gather, has_group
from eaves.ops.softmax import op, planner
from eaves.ops.softmax.problem import Options
from eaves.runtime import checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.dtypes import DType
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.pytorch.tensors import autocast_type, float_type


def softmax(
    x: Any, axis: int = -1, *, dim: int | None = None, dtype: Any = None, scale: float = 1.0, group: Any = None
) -> Any:
    """This rank's shard of the softmax over all ranks' shards, joined along `axis`. Shards may be unequal or empty.

    The arguments and errors are those of `eaves.softmax`. `group` is the process group, by default that of all ranks.
    """
    if not has_group():
        return op.softmax(x, axis, dim=dim, dtype=dtype, scale=scale)
    return _forward(x, dtype, Options(op.row_axes(axis, dim), scale=checks.positive("scale", scale, x)), group)


def log_softmax(
    x: Any, axis: int = -1, *, dim: int | None = None, dtype: Any = None, scale: float = 1.0, group: Any = None
) -> Any:
    """This rank's shard of the log-softmax over all ranks' shards. It is called as `softmax` here is."""
    if not has_group():
        return op.log_softmax(x, axis, dim=dim, dtype=dtype, scale=scale)
    return _forward(
        x, dtype, Options(op.row_axes(axis, dim), log=True, scale=checks.positive("scale", scale, x)), group
    )


@torch.compiler.disable
def _forward(x: Tensor, dtype: Any, options: Options, group: Any) -> Tensor:
    check_shard(x)
    if options.axes is None or len(options.axes) != 1:
        raise TypeError(f"axis must be the one integer along which x is sharded, not {options.axes}")
    checks.axes("axis", tuple(options.axes), x.ndim)
    if dtype is None:
        dtype = torch.float32 if x.is_cuda and autocast_type(x) else x.dtype
    return _FORWARD.call((x, partial(gather, group=group)), (float_type("dtype", dtype), options))


def _two_passes(x: Tensor, dy: Tensor | None, exchange: Any, dtype: Any, options: Options) -> Tensor:
    summaries = exchange(planner.summarise_shard(x, dy, NUMPY_TYPES[dtype], options))
    return planner.finish_shard(x, dy, summaries, NUMPY_TYPES[dtype], options)


@composed(scalars=["exchange"])
def _sharded(x: Tensor, exchange: Any, /, dtype: DType, options: Options) -> Tensor:
    return _two_passes(x, None, exchange, dtype, options)


@composed(scalars=["exchange"])
def _sharded_backward(y: Tensor, dy: Tensor, exchange: Any, /, dtype: DType, options: Options) -> Tensor:
    return _two_passes(y, dy, exchange, dtype, options)


_BACKWARD = Operation("sharded_softmax_backward", _sharded_backward, ("dx",), is_traceable=False)
_FORWARD = Operation(
    "sharded_softmax",
    _sharded,
    ("y",),
    is_traceable=False,
    gradient=lambda call, _: Backward(_BACKWARD, (call.x.dtype, call.options), is_collective=True, is_final=True),
)
