"""Batch norm with statistics over every rank's share of the batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.distributed.collective import gather, has_group
from eaves.ops.batch_norm import decomposition, op, planner
from eaves.ops.batch_norm.op import BatchNormSaved  # noqa: F401 (A pickle of a synchronized one finds it here.)
from eaves.ops.batch_norm.planner import BackwardArrays, BackwardOptions, Operands, Options
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.common.norm import Wanted
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.signature import Call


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
    activation: activations.Argument = None,
    lengths: Any = None,
    out: Any = None,
    return_saved: bool = False,
    group: Any = None,
) -> Any:
    """`eaves.batch_norm` on this rank's share of the batch, which may be of any size, or empty.

    Batch statistics are those of all ranks. The gradients of `weight` and `bias` are this rank's share.

    Args:
        group: The process group, by default the world. The other arguments are those of `eaves.batch_norm`, which
            this is if no process group has been set up.

    Returns:
        This rank's share of `y`, or `(y, saved)`.

    Raises:
        TypeError: There is a process group, and `x` is no PyTorch tensor.
        ValueError: This process is not in `group`. `eaves.batch_norm` lists the other errors.
    """
    if not (has_group() and (training or running_mean is None)):
        given = {"residual": residual, "activation": activation, "lengths": lengths, "out": out}
        arguments = x, running_mean, running_var, weight, bias, training, momentum, eps
        return op.batch_norm(*arguments, channel_axis=channel_axis, return_saved=return_saved, **given)
    options = op.checked_options(channel_axis, activation, training)
    state = weight, bias, running_mean, running_var, None, momentum, eps
    return _synchronized(op.checked_operands(x, out, residual, lengths, state, options), options, return_saved, group)


def normalize(
    x: Any,
    residual: Any,
    state: op.State,
    activation: Activation,
    training: bool,
    lengths: Any = None,
    group: Any = None,
) -> Any:
    """Batch norm as a synchronized module calls it. It is the plain one in inference, or without a process group."""
    if not (training and has_group()):
        return op.normalize(x, residual, state, activation, training, lengths)
    operands, options = op.module_call(x, residual, state, activation, True, lengths)
    return _synchronized(operands[:-1], options, False, group)


@torch.compiler.disable
def _synchronized(operands: tuple[Any, ...], options: Options, return_saved: bool, group: Any) -> Any:
    if not isinstance(x := operands[0], Tensor):
        raise TypeError(f"x must be a PyTorch tensor to be synchronized over a process group, not a {type(x).__name__}")
    return op.forward(_FORWARD, (*operands, partial(gather, group=group)), options, return_saved)


@composed(
    writes=["out", *planner.TRACKED],
    integers=["lengths", "batches_tracked"],
    in_place=[("out", "residual")],
    scalars=[*planner.SCALARS, "exchange"],
)
def _forward(operands: Operands, exchange: decomposition.Exchange, /, options: Options, saves: bool) -> Any:
    lengths = planner.checked_lengths(operands.lengths, operands.x, options.axes)
    messages = exchange(planner.summarise(operands.x, lengths, options.axes))
    return planner.forward(options.training)(*operands._replace(lengths=lengths), messages, options, saves)


@composed(integers=["lengths", "mask"], scalars=["exchange"])
def _backward(
    arrays: BackwardArrays, exchange: decomposition.Exchange, /, options: BackwardOptions, wanted: Wanted
) -> tuple[Any, ...]:
    """The parameters' gradients stay this rank's share. Every rank sends its sums, whatever it wants itself."""
    parameters, inputs = wanted._replace(x=False, residual=False), wanted._replace(weight=None, bias=None)
    _, dweight, dbias, _, message = op.BACKWARD.call((*arrays, None, None, None), (options, parameters, True))
    dx, _, _, dresidual, _ = op.BACKWARD.call((*arrays, exchange(message), None, None), (options, inputs, False))
    return dx, dweight, dbias, dresidual, None


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    backward = op.gradient(call, wanted)
    options, made, _ = backward.options
    return backward._replace(operation=_BACKWARD, options=(options, made), is_collective=True)


_FORWARD = Operation(
    "batch_norm_over_ranks",
    _forward,
    op.TRAINING.results,
    outs={"y": "out"},
    updates=op.UPDATES,
    constants=("running_mean", "running_var"),
    exact=("statistics",),
    is_traceable=False,
    decomposition=decomposition.forward,
    gradient=_gradient,
)
_BACKWARD = Operation(
    "batch_norm_over_ranks_backward",
    _backward,
    op.BACKWARD.results,
    second_order=("weight", "bias"),
    exact=("statistics",),
    is_traceable=False,
    decomposition=decomposition.backward,
)
