"""Batch norm as PyTorch operators: for each, its kernels, its fake results, its decomposition and its gradient.

They change no argument. Under a tracer, PyTorch's own operations update the running statistics.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import BackwardArrays, Context, Operands, Options
from eaves.ops.batch_norm.problem import STATISTICS
from eaves.ops.batch_norm.pytorch import decomposition
from eaves.ops.batch_norm.saved import Exchange
from eaves.ops.common.activations import IDENTITY, Activation, restore
from eaves.ops.common.norm import Form, Wanted
from eaves.ops.common.pytorch.norm import form
from eaves.runtime import checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES, TORCH_TYPES
from eaves.runtime.pytorch.fast_path import FastPath
from eaves.runtime.pytorch.gradient import Backward
from eaves.runtime.pytorch.operator import Operator
from eaves.runtime.pytorch.signature import Call
from eaves.runtime.pytorch.tensors import compute_type, fake_like
from eaves.runtime.view import contiguous_strides, memory_order, strides_like


def context_of(x: Tensor, axes: tuple[int, ...], activation: Activation, uses_batch: bool) -> Context:
    return Context(tuple(x.shape), x.stride(), axes, activation, uses_batch)


def backward_for(context: Context, wanted: Wanted, exchange: Exchange | None) -> tuple[FastPath, tuple[Any, ...]]:
    """The function that makes these gradients, and its options."""
    activation = context.activation
    # Only the order matters, and with these strides all sizes have the same options.
    strides = contiguous_strides([2] * len(context.shape), memory_order(context.shape, context.strides))
    forward = strides, context.axes, activation.name, activation.slope, context.uses_batch
    options = *forward, wanted.x, wanted.residual, *_shape_and_dtype(wanted.weight), *_shape_and_dtype(wanted.bias)
    return (BACKWARD, options) if exchange is None or not context.uses_batch else (_SYNCHRONIZED, (*options, exchange))


def _shape_and_dtype(form: Form | None) -> tuple[Any, Any]:
    return (None, None) if form is None or form.dtype is None else (tuple(form.shape or ()), TORCH_TYPES[form.dtype])


def differentiate(call: Call, context: Context, names: frozenset[str], exchange: Exchange | None = None) -> Backward:
    """For a call of any forward that names its tensors and results as `FORWARD` does."""
    # With nothing after the sum, the residual's gradient is dy itself.
    gets_dy = ("residual",) if not context.activation and call.lengths is None else ()
    wanted = Wanted(
        x="x" in names,
        weight=form(call.weight) if "weight" in names else None,
        bias=form(call.bias) if "bias" in names else None,
        residual="residual" in names and not gets_dy,
    )
    # The kernels find the parameters among the statistics. Only second derivatives need the tensors themselves.
    omits = () if planner.keeps_addends(context.activation) else ("residual", "bias")
    # A frozen layer's dx is dy times a constant, so it keeps no more than a mask.
    needs_x = context.uses_batch or wanted.weight is not None or planner.keeps_addends(context.activation)
    function, options = backward_for(context, wanted, exchange)
    return Backward(function, options, omits, ("statistics",), gets_dy, takes_dy_as=() if needs_x else ("x",))


def _forward_kernels(call: Call) -> "partial[Any]":
    lengths = planner.checked_lengths(call.lengths, call.x, call.axes)
    operands = Operands(call.x, None, call.residual, lengths, call.weight, call.bias, call.mean, call.var, eps=call.eps)
    options = Options(call.axes, restore(call.activation, call.slope), training=False)
    return partial(planner.forward(training=False), *operands, None, options, call.saves or call.mean is None)


def _fake_forward(call: Call) -> tuple[Tensor | None, ...]:
    x, channels = call.x, decomposition.Channels(call.x, call.axes, call.lengths)
    channels.check(call)
    if call.mean is not None and not call.saves:
        return fake_like(x), None, None
    statistics = x.new_empty((STATISTICS, channels.size), dtype=compute_type(x.dtype))
    activation = restore(call.activation, call.slope)
    has_mask = planner.keeps_mask(activation, call.residual is not None, uses_batch=call.mean is None)
    return fake_like(x), statistics, x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8) if has_mask else None


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    context = context_of(call.x, call.axes, restore(call.activation, call.slope), uses_batch=call.mean is None)
    return differentiate(call, context, wanted)


FORWARD = Operator(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? var, Tensor? lengths, "
    "int[] axes, str? activation, float slope, float eps, bool saves) -> (Tensor y, Tensor? statistics, Tensor? mask)",
    kernels=_forward_kernels,
    fake=_fake_forward,
    decomposition=decomposition.forward,
    gradient=_gradient,
    as_given=["lengths"],
)


def _statistics_kernels(call: Call) -> "partial[Any]":
    operands = Operands(call.x, weight=call.weight, bias=call.bias, eps=call.eps)
    return partial(planner.measure, *operands, Options((1,), IDENTITY, training=True))


def _decomposed_statistics(call: Call) -> Any:
    whole = FORWARD.signature.call_type(call.x, call.weight, call.bias, *[None] * 4, (1,), None, 0.0, call.eps, True)
    _, statistics, _ = decomposition.forward(whole)
    return statistics


MEASURE = Operator(
    "batch_norm_statistics(Tensor x, Tensor? weight, Tensor? bias, Scalar eps) -> (Tensor statistics)",
    kernels=_statistics_kernels,
    fake=lambda call: call.x.new_empty((STATISTICS, call.x.shape[1]), dtype=compute_type(call.x.dtype)),
    decomposition=_decomposed_statistics,
)


def _backward_arguments(call: Call) -> tuple[BackwardArrays, Context, Wanted]:
    """The planner's arrays but for the messages, its context, and what is wanted of it."""
    lengths = planner.checked_lengths(call.lengths, call.x, call.axes)
    context = Context(call.x.shape, call.strides, call.axes, restore(call.activation, call.slope), call.uses_batch)
    weight = None if call.dweight_shape is None else Form(call.dweight_shape, NUMPY_TYPES[call.dweight_dtype])
    bias = None if call.dbias_shape is None else Form(call.dbias_shape, NUMPY_TYPES[call.dbias_dtype])
    arrays = BackwardArrays(call.x, call.dy, call.statistics, call.mask, call.residual, lengths)
    return arrays, context, Wanted(call.wants_x, weight, bias, call.wants_residual)


def _backward_kernels(call: Call) -> "partial[Any]":
    arrays, context, wanted = _backward_arguments(call)
    return partial(planner.backward, *arrays, None, context, wanted, False)


def _fake_backward(call: Call) -> tuple[Tensor | None, ...]:
    x = call.x
    checks.shape("dy", call.dy, x.shape)
    strides = strides_like(x.shape, planner.gradient_strides(x.stride(), call.strides))
    return (
        x.new_empty_strided(x.shape, strides) if call.wants_x else None,
        None if call.dweight_shape is None else x.new_empty(call.dweight_shape, dtype=call.dweight_dtype),
        None if call.dbias_shape is None else x.new_empty(call.dbias_shape, dtype=call.dbias_dtype),
        x.new_empty_strided(x.shape, strides) if call.wants_residual else None,
    )


_BACKWARD_TENSORS = (
    "Tensor x, Tensor dy, Tensor statistics, Tensor? mask, Tensor? residual, Tensor? lengths, Tensor? weight, "
    "Tensor? bias"
)
_BACKWARD_OPTIONS = (
    "int[] strides, int[] axes, str? activation, float slope, bool uses_batch, bool wants_x, bool wants_residual, "
    "SymInt[]? dweight_shape, ScalarType? dweight_dtype, SymInt[]? dbias_shape, ScalarType? dbias_dtype"
)
_GRADIENTS = "(Tensor? dx, Tensor? dweight, Tensor? dbias, Tensor? dresidual)"

BACKWARD = Operator(
    f"batch_norm_backward({_BACKWARD_TENSORS}, {_BACKWARD_OPTIONS}) -> {_GRADIENTS}",
    kernels=_backward_kernels,
    fake=_fake_backward,
    decomposition=decomposition.backward,
    as_given=["mask", "lengths"],
)


def _fork_backward_kernels(call: Call) -> "partial[Any]":
    if call.x.is_cpu:
        return partial(decomposition.fork_backward, call)
    arrays, context, wanted = _backward_arguments(call)
    arrays = arrays._replace(dy_addend=call.dy_addend, dx_addend=call.dx_addend)
    return partial(planner.backward, *arrays, None, context, wanted, False)


FORK_BACKWARD = Operator(
    f"batch_norm_fork_backward({_BACKWARD_TENSORS}, Tensor? dy_addend, Tensor? dx_addend, {_BACKWARD_OPTIONS}) "
    f"-> {_GRADIENTS}",
    kernels=_fork_backward_kernels,
    fake=_fake_backward,
    decomposition=decomposition.fork_backward,
    as_given=["mask", "lengths"],
)


def _backward_over_ranks(call: Call) -> tuple[Any, ...]:
    """The parameters' gradients stay this rank's share. Every rank sends its sums, whatever it wants itself."""
    arrays, context, wanted = _backward_arguments(call)
    parameters, inputs = wanted._replace(x=False, residual=False), wanted._replace(weight=None, bias=None)
    _, dweight, dbias, _, message = planner.backward(*arrays, None, context, parameters, True)
    dx, _, _, dresidual, _ = planner.backward(*arrays, call.exchange(message), context, inputs, False)
    return dx, dweight, dbias, dresidual


_SYNCHRONIZED = FastPath(
    f"synchronized_backward({_BACKWARD_TENSORS}, {_BACKWARD_OPTIONS}, Exchange exchange) -> {_GRADIENTS}",
    kernels=lambda call: partial(_backward_over_ranks, call),
    fallback=lambda call: decomposition.backward(call, call.exchange),
    as_given=["mask", "lengths"],
)
