"""A batch norm in training, a rising activation and a max pool, as in a ResNet's stem.

In each channel the norm's result rises or falls with x, so the pool can choose among the values of x itself. Only the
chosen ones are normalized, and neither the norm's whole result nor its gradient ever reaches memory.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves.ops.batch_norm import op as batch_norm
from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.op import State
from eaves.ops.batch_norm.planner import Operands, Options
from eaves.ops.batch_norm.problem import INVERSE_DEVIATION, MEAN, VARIANCE
from eaves.ops.common.activations import IDENTITY, RELU, RELU6, Activation
from eaves.ops.common.norm import Wanted, shape_and_type
from eaves.ops.fused.statistics import MEASURE
from eaves.ops.pool import op as pool
from eaves.ops.pool.problem import Options as Window
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.pytorch.routing import is_recording
from eaves.runtime.pytorch.tensors import compute_type, from_bits
from eaves.runtime.signature import Call, fields_of

_RISING = (IDENTITY.name, RELU.name, RELU6.name)


def can_pool_batch_norm(x: Tensor, state: State, activation: Activation) -> bool:
    """Backward works from the gradients of the weight and the bias, so it needs both, and in the compute type."""
    for parameter in (state[0], state[1]):
        if parameter is None or not parameter.requires_grad or parameter.dtype != compute_type(x.dtype):
            return False
    return activation.name in _RISING and x.numel() > 0 and is_recording((x,))


def batch_norm_max_pool(x: Tensor, state: State, activation: Activation, window: Window) -> Tensor:
    """`max_pool2d(activation(norm(x)))`. The result is channels-last."""
    operands, options = batch_norm.module_call(x, None, state, activation, True)
    return _FORWARD.call(operands[:-1], (options, window))[0]


@composed(writes=planner.TRACKED, integers=["batches_tracked"], scalars=planner.SCALARS)
def _forward(norm: Operands, /, options: Options, window: Window) -> tuple[Tensor, ...]:
    statistics = MEASURE.call(tuple(norm), (options,))
    chosen, places = pool.FORWARD.call((norm.x, norm.weight), (window, True))
    rows = from_bits(statistics)
    frozen = Operands(chosen, None, None, None, norm.weight, norm.bias, rows[MEAN], rows[VARIANCE], eps=norm.eps)
    y, _, mask = batch_norm.INFERENCE.call((*frozen, None), (Options((1,), options.activation, False), True))
    return y, statistics, chosen, places, mask


def _decomposed_forward(call: Call) -> tuple[Any, ...]:
    y, _, _ = batch_norm.TRAINING.call((*fields_of(call, Operands), None), (call.options, False))
    return pool.pool(y, call.window), None, None, None, None


class _Kept(NamedTuple):
    x: Any
    dy: Any
    statistics: Any
    chosen: Any
    places: Any
    mask: Any
    weight: Any
    bias: Any


@composed(integers=["places", "mask"])
def _backward(kept: _Kept, /, activation: Activation, window: Window) -> tuple[Tensor, ...]:
    x, rows = kept.x, from_bits(kept.statistics)
    dchosen, dweight, dbias = _norm_backward(kept._replace(x=kept.chosen), activation, uses_batch=False)
    # Each value of x also moved the mean and the variance.
    share = kept.weight * rows[INVERSE_DEVIATION] * (-x.shape[1] / x.numel())
    line = torch.stack([rows[MEAN], share * rows[INVERSE_DEVIATION] * dweight, share * dbias])
    return pool.BACKWARD.call((dchosen, kept.places, x, line), (window, tuple(x.shape))), dweight, dbias


def _decomposed_backward(call: Call) -> tuple[Tensor, ...]:
    """Second derivatives need the statistics as functions of x, so the whole norm is differentiated."""
    scattered = pool.BACKWARD.call((call.dy, call.places, None, None), (call.window, tuple(call.x.shape)))
    return _norm_backward(fields_of(call, _Kept)._replace(dy=scattered, mask=None), call.activation, uses_batch=True)


def _norm_backward(kept: _Kept, activation: Activation, *, uses_batch: bool) -> tuple[Tensor, ...]:
    arrays = planner.BackwardArrays(kept.x, kept.dy, kept.statistics, kept.mask, None, None)
    parameter = shape_and_type("weight", kept.weight, kept.x)
    options = (
        batch_norm.backward_options(kept.x, (1,), activation, uses_batch),
        Wanted(True, parameter, parameter, False),
    )
    return batch_norm.BACKWARD.call((*arrays, None, kept.weight, kept.bias), (*options, False))[:3]


_BACKWARD = Operation(
    "batch_norm_max_pool_backward",
    _backward,
    ("dx", "dweight", "dbias"),
    exact=("statistics",),
    parameter="weight",
    decomposition=_decomposed_backward,
)
_FORWARD = Operation(
    "batch_norm_max_pool",
    _forward,
    ("y", "statistics", "chosen", "places", "mask"),
    constants=("running_mean", "running_var"),
    exact=("statistics",),
    parameter="weight",
    decomposition=_decomposed_forward,
    gradient=lambda call, _: Backward(_BACKWARD, (call.options.activation, call.window)),
)
