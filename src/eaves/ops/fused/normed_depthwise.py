"""A batch norm, an activation and a depthwise convolution, as in the blocks of MobileNets and EfficientNets.

The convolution normalizes and activates its input as it loads it, so the widest tensor of a block is never written.
Its backward gathers the norm's sums as it makes its own gradient, which saves the norm's backward its first pass.
In inference a second norm may follow, and is folded into the weights. Only a GPU has the kernels.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves.ops.batch_norm import op as batch_norm
from eaves.ops.batch_norm import planner as norm_planner
from eaves.ops.batch_norm.op import State
from eaves.ops.batch_norm.planner import BackwardArrays, Operands, Options
from eaves.ops.batch_norm.problem import BIAS, MEAN, VARIANCE, WEIGHT
from eaves.ops.common.activations import IDENTITY, Activation
from eaves.ops.common.norm import Wanted as NormWanted
from eaves.ops.common.norm import wanted_of
from eaves.ops.depthwise_conv import op as depthwise
from eaves.ops.depthwise_conv.planner import plan_backward, plan_forward
from eaves.ops.depthwise_conv.problem import Norm, Wanted, Window
from eaves.runtime import checks
from eaves.runtime.copy import gapless
from eaves.runtime.dtypes import DType
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.pytorch.tensors import autocast_type, compute_type
from eaves.runtime.signature import Call, fields_of
from eaves.runtime.view import View


class Filter(NamedTuple):
    """The convolution's parameters."""

    taps: Any
    offset: Any


class Convolution(NamedTuple):
    window: Window
    activation: Activation
    """The one that comes last, after any second norm."""
    dtype: DType


def convolution_for(x: Tensor, window: Window, activation: Activation) -> Convolution:
    return Convolution(window, activation, autocast_type(x) or x.dtype)  # type: ignore[arg-type]


# Training.


def train_norm_and_convolve(
    x: Tensor, state: State, activation: Activation, filter: Filter, how: Convolution
) -> Tensor:
    """The convolution of `activation(norm(x))`, where the norm takes the batch's statistics and updates its state."""
    operands, options = batch_norm.module_call(x, None, state, activation, True)
    return _TRAINING.on_tensors.call((*operands[:-1], *filter), (options, how, False))[0]


@planned(
    writes=norm_planner.TRACKED,
    integers=["batches_tracked"],
    scalars=norm_planner.SCALARS,
    unversioned=["running_mean", "running_var"],
)
def training(
    plan: Plan, norm: Operands, filter: Filter, /, options: Options, how: Convolution, saves: bool
) -> tuple[View, View]:
    statistics = norm_planner.measure.planner(plan, norm, options)
    assert isinstance(statistics, View)
    before = _norm_of(statistics, norm.eps)
    return _convolve(plan, norm.x, filter, how, before=before, input_activation=options.activation), statistics


def _convolve(plan: Plan, x: View, filter: Filter, how: Convolution, **norms: Any) -> View:
    return plan_forward(plan, x, filter.taps, filter.offset, None, how.window, how.activation, how.dtype, **norms)


def _norm_of(statistics: View, eps: Any) -> Norm:
    mean, var, scale, shift = (statistics.select(0, row) for row in (MEAN, VARIANCE, WEIGHT, BIAS))
    return Norm(mean, var, scale, shift, eps)


def _decomposed_training(call: Call) -> tuple[Tensor, Tensor]:
    """The running statistics are left to the operation's `updates`."""
    alone = fields_of(call, Operands)._replace(running_mean=None, running_var=None, batches_tracked=None)
    normalized, statistics, _ = batch_norm.TRAINING.call((*alone, None), (call.options, True))
    return _convolved(call, normalized), statistics


def _convolved(call: Call, x: Tensor) -> Tensor:
    return depthwise.FORWARD.call((x, call.taps, call.offset, None), tuple(call.how))


class _Kept(NamedTuple):
    x: Any
    dy: Any
    statistics: Any
    eps: Any


@planned(scalars=["eps"])
def backward(
    plan: Plan, kept: _Kept, filter: Filter, /, activation: Activation, how: Convolution, wanted: NormWanted
) -> tuple[View | None, ...]:
    x, dy, statistics, eps = kept
    sums, before = plan.empty((1, 2, x.shape[1]), statistics.dtype), _norm_of(statistics, eps)
    every = Wanted(True, True, True)
    dz, dtaps, doffset = plan_backward(
        plan, x, *filter, dy, how.window, how.activation, every, sums, before=before, input_activation=activation
    )
    arrays = BackwardArrays(x, dz, statistics, None, None, None)
    options = norm_planner.BackwardOptions(x.strides, (1,), IDENTITY, True)
    dx, dweight, dbias, *_ = norm_planner.backward.planner(plan, arrays, sums, options, wanted, False)  # type: ignore[misc]
    return dx, dweight, dbias, dtaps, doffset


def _decomposed_backward(call: Call) -> tuple[Tensor | None, ...]:
    x, activation, how = call.x, call.activation, call.how
    norm = Operands(x, weight=call.weight, bias=call.bias, eps=call.eps)
    normalized, *_ = batch_norm.TRAINING.call((*norm, None), (Options((1,), activation, True), False))
    every = Wanted(True, True, call.offset is not None)
    gradient, dtaps, doffset = depthwise.BACKWARD.call(
        (normalized, call.taps, call.offset, call.dy), (how.window, how.activation, every)
    )
    arrays = BackwardArrays(x, gradient, call.statistics, None, None, None)
    options = batch_norm.backward_options(x, (1,), activation, True), call.wanted, False
    dx, dweight, dbias, *_ = batch_norm.BACKWARD.call((*arrays, None, call.weight, call.bias), options)
    return dx, dweight, dbias, dtaps, doffset


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    # The norm's second pass is what writes the gradients of its parameters, so it runs even if x needs none.
    return Backward(_BACKWARD, (call.options.activation, call.how, wanted_of(call, {*wanted, "x"})))


def _flops(call: Call) -> int:
    return depthwise.flops_of_one_pass(call.x, call.taps, call.how.window)


_BACKWARD = Operation(
    "batch_norm_depthwise_backward",
    backward,
    ("dx", "dweight", "dbias", "dtaps", "doffset"),
    second_order=("weight", "bias"),
    exact=("statistics",),
    parameter="taps",
    flops=lambda call: 2 * _flops(call),
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=_decomposed_backward,
)
_TRAINING = Operation(
    "batch_norm_depthwise",
    training,
    ("y", "statistics"),
    updates=batch_norm.UPDATES,
    constants=("running_mean", "running_var"),
    exact=("statistics",),
    parameter="taps",
    flops=_flops,
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=_decomposed_training,
    gradient=_gradient,
)


# Inference.


class _NextNorm(NamedTuple):
    next_mean: Any
    next_var: Any
    next_scale: Any
    next_shift: Any
    next_eps: Any


def convolve_between_norms(
    x: Tensor, before: State | None, activation: Activation, filter: Filter, after: State | None, how: Convolution
) -> Tensor:
    """`how.activation(after(convolve(activation(before(x)))))` with running statistics. It has no gradient."""
    norms = [Norm() if each is None else _frozen(each) for each in (before, after)]
    return _INFERENCE.on_tensors.call((x, *filter, *norms[0], *norms[1]), (activation, how))


def _frozen(state: State) -> Norm:
    weight, bias, mean, var, _, _, eps = state
    return Norm(mean, var, weight, bias, eps)


@planned(scalars=["eps", "next_eps"])
def inference(
    plan: Plan, x: View, filter: Filter, before: Norm, after: _NextNorm, /, activation: Activation, how: Convolution
) -> View:
    def checked(norm: Norm) -> Norm | None:
        vectors = {name: view for name, view in norm._asdict().items() if isinstance(view, View)}
        for name, view in vectors.items():
            checks.shape(name, view, x.shape[1:2])
        if not vectors or plan.is_outline:
            return None
        return norm._replace(**{name: gapless(plan, view) for name, view in vectors.items()})

    first, second = checked(before), checked(Norm(*after))
    return _convolve(plan, x, filter, how, before=first, after=second, input_activation=activation)


def _decomposed_inference(call: Call) -> Tensor:
    x = _normalized(call.x, fields_of(call, Norm), call.activation)
    sums = depthwise.FORWARD.call((x, call.taps, call.offset, None), (call.how.window, IDENTITY, x.dtype))
    return _normalized(sums, Norm(*fields_of(call, _NextNorm)), call.how.activation).to(call.how.dtype)


def _normalized(x: Tensor, norm: Norm, activation: Activation) -> Tensor:
    x = x.to(compute_type(x.dtype))
    if norm.mean is None:
        return activation.pytorch.forward(torch, x, activation.slope)
    state = norm.scale, norm.shift, norm.mean, norm.var, None, 0.0, norm.eps
    return batch_norm.normalize(x, None, state, activation, False)


_INFERENCE = Operation(
    "depthwise_between_norms",
    inference,
    ("y",),
    is_constant=True,
    parameter="taps",
    flops=_flops,
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=_decomposed_inference,
)
