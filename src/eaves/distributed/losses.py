"""The losses over classes that are split between the ranks, as a vocabulary is under tensor parallelism.

Each rank sums its shard of every row. One all-gather shares those sums, and every rank finishes all rows. Backward
needs nothing from the others.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.distributed.collective import check_shard, gather, has_group
from eaves.ops.loss import op, planner
from eaves.ops.loss.planner import Arrays
from eaves.ops.loss.problem import HITS, Options
from eaves.runtime import checks
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.signature import Call


def cross_entropy(
    x: Any,
    target: Any,
    axis: int | None = None,
    *,
    offset: int,
    group: Any = None,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
) -> Any:
    """`eaves.cross_entropy` of all ranks' shards of the logits. Every rank gets the whole result.

    Args:
        x: This rank's shard, which may be empty.
        target: The same on every rank. It counts the classes of all shards.
        axis: The axis of the classes, along which x is sharded.
        offset: The first class of this rank's shard.
        group: The process group; by default, all ranks.
        weight: One number for each class of this rank's shard.
        ignore_index, reduction, label_smoothing, z_loss, scale, softcap, inplace_backward: As on one device.

    Returns:
        The loss.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has the wrong shape or value, or on the CPU a target lies in no shard or in several.
    """
    options = op.checked_options(axis, ignore_index, scale, softcap, _checked_offset(offset), x=x)
    options = op.for_cross_entropy(options, reduction, label_smoothing, z_loss, x)
    y, _ = _forward(Arrays(x, target, weight), options, bool(inplace_backward), group)
    return y


def log_prob(
    x: Any,
    index: Any,
    axis: int | None = None,
    *,
    offset: int,
    group: Any = None,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    inplace_backward: bool = False,
) -> Any:
    """`eaves.log_prob` of all ranks' shards of the logits. It is called as `cross_entropy` here is."""
    options = op.checked_options(axis, ignore_index, scale, softcap, _checked_offset(offset), x=x)
    y, entropy = _forward(Arrays(x, index), op.for_log_prob(options, return_entropy), bool(inplace_backward), group)
    return (y, entropy) if return_entropy else y


def _checked_offset(offset: Any) -> int:
    first = checks.integer("offset", offset)
    if first < 0 or (first and not has_group()):
        raise ValueError(f"offset must be {'0 or more' if has_group() else '0 without a process group'}, not {first}")
    return first


def _forward(arrays: Arrays, options: Options, inplace: bool, group: Any) -> tuple[Any, Any]:
    if has_group():
        return _forward_sharded(arrays, options, inplace, group)
    y, entropy, _ = op.forward(arrays, options, inplace, False)
    return y, entropy


@torch.compiler.disable
def _forward_sharded(arrays: Arrays, options: Options, inplace: bool, group: Any) -> tuple[Any, Any]:
    check_shard(arrays.x)
    x, target, weight = arrays
    # Only the collective tells how many classes there are.
    operands = x, op.checked_target(target, x, options, classes=math.inf), weight, partial(gather, group=group)
    y, entropy, _ = _SHARDED.call(operands, (options, inplace and op.may_overwrite(x)))
    return y, entropy


@composed(integers=["target"], scalars=["exchange"])
def _sharded(arrays: Arrays, exchange: Any, /, options: Options, inplace: bool) -> tuple[Any, ...]:
    partials = exchange(planner.summarise_shard(*arrays, options)).squeeze(1)
    if arrays.x.is_cpu:
        _check_hits(arrays.target.reshape(-1).long(), partials[:, HITS].sum(0), options)
    return planner.finish_shards(*arrays, partials, options)


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    if call.inplace:
        return Backward(op.BACKWARD_OVER_X, (call.options, False), is_final=True)
    return Backward(op.BACKWARD, (call.options,), is_final=True)


_SHARDED = Operation(
    "sharded_loss",
    _sharded,
    ("y", "entropy", "statistics"),
    constants=("weight",),
    exact=("statistics",),
    is_traceable=False,
    gradient=_gradient,
)


def _check_hits(target: Tensor, hits: Tensor, options: Options) -> None:
    """Every rank sees the same hits, so all raise together."""
    wrong = target[(hits != 1) & (target != options.ignore_index)]
    if len(wrong):
        raise ValueError(
            f"{options.target_name()} must lie in exactly one rank's shard or be the ignore_index "
            f"{options.ignore_index}, but holds {wrong[0]}: check it, and each rank's offset"
        )
