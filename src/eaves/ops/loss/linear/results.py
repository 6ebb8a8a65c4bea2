"""The results of each direction as empty tensors. `blocks.py` fills them, and tracers need only their layouts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves.ops.loss.linear.problem import Gradients, Settings, Tensors, Wanted
from eaves.runtime.pytorch.tensors import compute_type
from eaves.runtime.signature import Call, fields_of


class Rows(NamedTuple):
    """What forward finds for each row. The statistics of one block follow those of the block before."""

    y: Tensor
    entropy: Tensor | None
    argmax: Tensor | None
    statistics: Tensor | None


def empty_rows(tensors: Tensors, settings: Settings, keeps_statistics: bool) -> Rows:
    x, target, real = tensors.x, tensors.target, compute_type(tensors.x.dtype)
    fields = settings.loss.statistics_fields(tensors.weight is not None)
    return Rows(
        y=x.new_empty(target.shape, dtype=real),
        entropy=x.new_empty(target.shape, dtype=real) if settings.loss.returns_entropy else None,
        argmax=x.new_empty(target.shape, dtype=torch.int64) if settings.returns_argmax else None,
        statistics=x.new_empty(fields * target.numel(), dtype=real) if keeps_statistics else None,
    )


def empty_gradients(tensors: Tensors, wanted: Wanted) -> Gradients:
    """The parameters' gradients are sums over the blocks, and so have the compute type."""
    x, real = tensors.x, compute_type(tensors.x.dtype)
    return Gradients(
        x.new_empty(x.shape) if wanted.x else None,
        x.new_empty(tensors.linear_weight.shape, dtype=real) if wanted.linear_weight else None,
        x.new_empty(tensors.linear_bias.shape, dtype=real) if wanted.linear_bias else None,
    )


def in_own_types(gradients: Gradients, tensors: Tensors) -> tuple[Any, ...]:
    return tuple(each if each is None else each.to(own.dtype) for each, own in zip(gradients, tensors, strict=False))


def of_forward(call: Call) -> tuple[Any, ...]:
    tensors = fields_of(call, Tensors)
    y, *others = empty_rows(tensors, call.settings, call.saves and not any(call.early))
    return y if call.settings.loss.reduction == "none" else y.sum(), *others, *empty_gradients(tensors, call.early)


def of_backward(call: Call) -> tuple[Any, ...]:
    tensors = fields_of(call, Tensors)
    return in_own_types(empty_gradients(tensors, call.wanted), tensors)
