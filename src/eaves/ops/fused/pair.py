"""Two batch norms in training whose results are added and activated, as in a ResNet's projection block.

The second norm's result never reaches memory, and backward reads the gradient once for both.
"""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import decomposition, planner
from eaves.ops.batch_norm import op as batch_norm
from eaves.ops.batch_norm.op import State
from eaves.ops.batch_norm.planner import Operands, Options
from eaves.ops.batch_norm.problem import BIAS, INVERSE_DEVIATION, MEAN, WEIGHT
from eaves.ops.common.activations import IDENTITY, Activation, Keeps
from eaves.ops.common.norm import Wanted, shape_and_type
from eaves.ops.fused.statistics import MEASURE
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.pytorch.routing import DECOMPOSITION, route
from eaves.runtime.signature import Call, fields_of, replaced


def can_pair(x: Tensor, state: State, second_x: Tensor, second_state: State, activation: Activation) -> bool:
    """Whether the two norms are alike, all their gradients are wanted, and a mask tells backward enough."""
    if activation.keeps is not Keeps.MASK or not (
        torch.is_grad_enabled() and x.requires_grad and second_x.requires_grad
    ):
        return False
    if x.shape != second_x.shape or x.stride() != second_x.stride() or x.dtype != second_x.dtype or not x.numel():
        return False
    parameters = state[0], state[1], second_state[0], second_state[1]
    for each in parameters:
        if each is None or not each.requires_grad or each.shape != x.shape[1:2] or each.dtype != state[0].dtype:
            return False
    return route(x, second_x, *parameters) != DECOMPOSITION


def batch_norm_pair(
    x: Tensor, state: State, second_x: Tensor, second_state: State, activation: Activation
) -> tuple[Tensor, Tensor]:
    """`activation(norm(x) + norm(second_x))` and its alias. The second norm updates its running statistics first."""
    first, options = batch_norm.module_call(x, None, state, activation, True)
    second, second_options = batch_norm.module_call(second_x, None, second_state, IDENTITY, True)
    return _PAIR.call((*first[:-1], *second[:-1]), (options, second_options))


@composed(
    writes=[*planner.TRACKED, *(f"second_{name}" for name in planner.TRACKED)],
    integers=["batches_tracked", "second_batches_tracked"],
    scalars=[*planner.SCALARS, *(f"second_{name}" for name in planner.SCALARS)],
)
def _pair(first: Operands, second: Operands, /, options: Options, second_options: Options) -> tuple[Tensor, ...]:
    second_statistics = MEASURE.call(tuple(second), (second_options,))
    return *_FORWARD.call((*first._replace(residual=second.x), second_statistics), (options,)), second_statistics


def _one_after_the_other(call: Call) -> tuple[Any, ...]:
    second = [getattr(call, f"second_{name}") for name in Operands._fields]
    residual, _, _ = batch_norm.TRAINING.call((*second, None), (call.second_options, False))
    first = replaced(fields_of(call, Operands), residual=residual)
    return *batch_norm.TRAINING.call((*first, None), (call.options, False)), None


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    options = batch_norm.backward_options(call.x, (1,), call.options.activation, True)
    return Backward(_BACKWARD, (options, shape_and_type("weight", call.weight, call.x)), reads={"dy_addend": "dalias"})


def _decomposed_forward(call: Call) -> tuple[Any, ...]:
    channels = decomposition.Channels(call.x, (1,), None)
    rows = [channels.spread(row) for row in call.second_statistics.unbind()]
    residual = (call.residual - rows[MEAN]) * (rows[WEIGHT] * rows[INVERSE_DEVIATION]) + rows[BIAS]
    return decomposition.forward(replaced(call, residual=residual.to(call.x.dtype)))


def _lacks_backward_kernels(call: Call) -> bool:
    # Hooks on saved tensors may hand them back in any layout.
    return call.x.is_cpu or call.dy_addend is None or call.x.stride() != call.second_x.stride()


def _backward_apart(call: Call) -> tuple[Tensor, ...]:
    """The first norm has the mask, and gives the second one its dy."""

    def alone(x: Tensor, dy: Tensor, statistics: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor) -> Any:
        options = replaced(call.options, activation=IDENTITY) if mask is None else call.options
        wanted = Wanted(True, call.parameter, call.parameter, mask is not None)
        arrays = planner.BackwardArrays(x, dy, statistics, mask, None, None)
        return batch_norm.BACKWARD.call((*arrays, None, weight, bias), (options, wanted, False))

    dy = call.dy if call.dy_addend is None else call.dy + call.dy_addend
    *gradients, dz, _ = alone(call.x, dy, call.statistics, call.mask, call.weight, call.bias)
    *second_gradients, _, _ = alone(
        call.second_x, dz, call.second_statistics, None, call.second_weight, call.second_bias
    )
    return *gradients, *second_gradients


_FORWARD = Operation(
    "batch_norm_paired",
    planner.paired_forward,
    ("y", "statistics", "mask"),
    outs={"y": "out"},
    updates=batch_norm.UPDATES,
    exact=("statistics", "second_statistics"),
    parameter="weight",
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=_decomposed_forward,
)
_BACKWARD = Operation(
    "batch_norm_pair_backward",
    planner.paired_backward,
    ("dx", "dweight", "dbias", "dsecond_x", "dsecond_weight", "dsecond_bias"),
    second_order=("weight", "bias", "second_weight", "second_bias"),
    exact=("statistics", "second_statistics"),
    parameter="weight",
    lacks_kernels=_lacks_backward_kernels,
    decomposition=_backward_apart,
)
_PAIR = Operation(
    "batch_norm_pair",
    _pair,
    ("y", "statistics", "mask", "second_statistics"),
    alias_of="y",
    constants=("running_mean", "running_var", "second_running_mean", "second_running_var"),
    exact=("statistics", "second_statistics"),
    parameter="weight",
    decomposition=_one_after_the_other,
    gradient=_gradient,
)
