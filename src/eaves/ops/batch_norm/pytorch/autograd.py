"""Batch norm on PyTorch tensors: what api.py calls.

An eager call goes straight to the kernels, which also write `out` and update the running statistics. Any other goes
through the operator or the decomposition, and PyTorch's own operations do that writing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import Context, Operands, Options, is_int8
from eaves.ops.batch_norm.problem import COUNT, MEAN, VARIANCE, time_axis
from eaves.ops.batch_norm.pytorch import decomposition, operators
from eaves.ops.batch_norm.pytorch.operators import FORWARD
from eaves.ops.batch_norm.saved import Exchange, Saved
from eaves.ops.common.norm import Form, Wanted, check_parameter
from eaves.ops.common.pytorch.norm import form, kept_residual
from eaves.runtime import checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.pytorch.fast_path import FastPath
from eaves.runtime.pytorch.gradient import Backward
from eaves.runtime.pytorch.routing import DECOMPOSITION, KERNELS, is_recording, route, writes_directly
from eaves.runtime.pytorch.signature import Call, fields_of, replaced
from eaves.runtime.pytorch.tensors import bounds, compute_type, floats


def forward(operands: Operands, options: Options, return_saved: bool, exchange: Exchange | None) -> Any:
    path = _TRAINING if options.training else _INFERENCE
    if operands.lengths is not None:
        operands = replaced(operands, lengths=_lengths_tensor(operands.lengths, operands.x, options.axes))
    if operands.out is not None:
        writes_directly(*operands)  # It refuses `out` while autograd records.
        if is_int8(operands.out):
            path = _QUANTIZED
        elif isinstance(operands.out, Tensor):
            floats("out", operands.out, operands.x)
    if not return_saved:
        return path.call(operands, (options, False, exchange))[0]

    operands = _as_tensors(operands)
    saved = _saved_but_for_statistics(operands, options, _context(operands, options), exchange)
    y, saved._statistics, saved._mask = path.call(operands, (options, True, exchange))
    return y, saved


def forward_of_module(operands: tuple[Any, ...], options: Options) -> Tensor:
    """`forward` without `out`, `lengths` or `saved`. A model makes this call hundreds of times in a step."""
    return (_TRAINING if options.training else _INFERENCE).call(operands, (options, False, None))[0]


def forward_unrecorded(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor | None]:
    """Training's y, statistics and mask, for a caller that attaches the gradient itself."""
    with torch.no_grad():
        return _TRAINING.call(tuple(operands), (options, True, None))


def measure(operands: Operands, options: Options) -> Tensor:
    """Training's statistics, and its update of the running ones, without y."""
    call = _TRAINING.signature.call_type(*operands, options, True, None)
    _refuse_gradient_of_statistics(call)
    _check_training(call, decomposition.Channels(call.x, options.axes, None))
    with torch.no_grad():
        statistics = operators.MEASURE.call((call.x, call.weight, call.bias, call.eps), ())
    _update_running_statistics(call, statistics)
    return statistics


def adopt(operands: Operands, options: Options, uses_batch: bool) -> Saved:
    """`batch_norm_saved`."""
    x, mean, var = floats("x", operands.x, operands.x), operands.running_mean, operands.running_var
    lengths = None if operands.lengths is None else _lengths_tensor(operands.lengths, x, options.axes)
    mean, var = floats("mean", mean, x).detach(), floats("var", var, x).detach()
    operands = replaced(_as_tensors(operands), running_mean=mean, running_var=var, lengths=lengths)
    context = operators.context_of(x, options.axes, options.activation, uses_batch)
    saved = _saved_but_for_statistics(operands, options, context, None)
    if route(*operands) == KERNELS:
        operands = replaced(operands, lengths=planner.checked_lengths(lengths, x, options.axes))
        saved._statistics, saved._mask = planner.adopt(*operands, options, uses_batch)
        return saved
    with torch.no_grad():
        _, statistics, saved._mask = _INFERENCE.call(operands, (options, True, None))
        count = decomposition.Channels(x, options.axes, lengths).count() if uses_batch else statistics[COUNT]
        saved._statistics = torch.cat([statistics[:COUNT], count.expand(1, statistics.shape[1])])
    return saved


def _as_tensors(operands: Operands) -> Operands:
    weight, bias = floats("weight", operands.weight, operands.x), floats("bias", operands.bias, operands.x)
    return replaced(operands, weight=weight, bias=bias, residual=floats("residual", operands.residual, operands.x))


def _saved_but_for_statistics(
    operands: Operands, options: Options, context: Context, exchange: Exchange | None
) -> Saved:
    """The caller may reuse the memory of its arguments, so backward gets copies or notices the change."""
    needed = operands.residual if planner.keeps_addends(options.activation) else None
    residual, version = kept_residual(needed, operands.out)
    lengths = None if operands.lengths is None else operands.lengths.clone()
    had = Wanted(True, form(operands.weight), form(operands.bias), operands.residual is not None)
    return Saved(None, None, residual, lengths, context, had, exchange, version)


def backward(x: Tensor, dy: Any, saved: Saved, wanted: Wanted) -> tuple[Tensor | None, ...]:
    statistics, residual, context = saved._statistics, saved._residual, saved._context
    if not isinstance(statistics, Tensor):
        raise TypeError(f"x must be of the kind that it was in forward, a {type(statistics).__name__}, not a tensor")
    checks.shape("x", floats("x", x, x), context.shape)
    saved._check_residual()
    flat = Form(tuple(statistics.shape[1:]), NUMPY_TYPES[statistics.dtype])
    weight, bias = [each if each is None or each.shape is not None else flat for each in (wanted.weight, wanted.bias)]
    wanted = Wanted(wanted.x, weight, bias, wanted.residual)
    function, options = operators.backward_for(context, wanted, saved._exchange)
    if residual is not None and not is_recording((x, dy)):
        residual = residual.detach()
    lengths = None if saved._lengths is None else _lengths_tensor(saved._lengths, x, context.axes)
    return function.call((x, dy, statistics, saved._mask, residual, lengths, None, None), options)


def _lengths_tensor(lengths: Any, x: Tensor, axes: tuple[int, ...]) -> Any:
    tensor: Any = bounds("lengths", lengths, x, time_axis(axes, x.ndim))
    return tensor.clone() if tensor is lengths and tensor.is_cpu else tensor  # The caller may reuse a host array.


def _context(operands: Operands, options: Options) -> Context:
    uses_batch = options.training or operands.running_mean is None
    return operators.context_of(operands.x, options.axes, options.activation, uses_batch)


def _refuse_gradient_of_statistics(call: Call) -> None:
    for name, running in (("running_mean", call.running_mean), ("running_var", call.running_var)):
        if is_recording((running,)):
            raise ValueError(f"{name} must not require a gradient, since batch norm gives it none: detach it")


def _kernels(call: Call) -> "partial[Any]":
    _refuse_gradient_of_statistics(call)
    options, saves = call.options, call.saves or is_recording(call)
    lengths = planner.checked_lengths(call.lengths, call.x, options.axes)
    operands = fields_of(call, Operands)._replace(lengths=lengths)
    if call.exchange is None:
        return partial(planner.forward(options.training, is_int8(call.out)), *operands, None, options, saves)
    return partial(_forward_over_ranks, operands, options, saves, call.exchange)


def _forward_over_ranks(operands: Operands, options: Options, saves: bool, exchange: Exchange) -> Any:
    messages = exchange(planner.summarise(operands.x, operands.lengths, options.axes))
    return planner.forward(options.training)(*operands, messages, options, saves)


def _gradient(call: Call, wanted: frozenset[str]) -> Backward:
    return operators.differentiate(call, _context(call, call.options), wanted, call.exchange)


def _by_operator(call: Call) -> tuple[Any, ...]:
    """What the kernels do, for a call that cannot go straight to them."""
    x, residual, options, activation = call.x, call.residual, call.options, call.options.activation
    _refuse_gradient_of_statistics(call)
    checks.shape("out", call.out, x.shape)
    checks.dtype("out", call.out, x.dtype)
    is_quantized = is_int8(call.out)
    if is_quantized:
        checks.dtype("residual", residual, x.dtype)
        x, residual = x.float(), None if residual is None else residual.float()
    channels = decomposition.Channels(x, options.axes, call.lengths)
    mean = var = None
    if options.training:
        _check_training(call, channels)
    elif call.running_mean is not None:
        mean, var = call.running_mean.detach(), call.running_var.detach()

    tensors = x, call.weight, call.bias, residual, mean, var, call.lengths
    settings = channels.axes, activation.name, activation.slope, call.eps
    if call.exchange is not None or route(*tensors) == DECOMPOSITION:
        whole = FORWARD.signature.call_type(*tensors, *settings, call.saves)
        y, statistics, mask = decomposition.forward(whole, call.exchange)
    else:
        y, statistics, mask = FORWARD.call(tensors, (*settings, call.saves or is_recording(tensors)))
    if options.training and statistics is not None:
        _update_running_statistics(call, statistics.detach())
    if call.out is not None:
        y = call.out.copy_(y.nan_to_num(0).round().clamp(-128, 127) if is_quantized else y)
    return y, statistics, mask


def _check_training(call: Call, channels: decomposition.Channels) -> None:
    if call.exchange is None:
        planner.refuse_single_value(call.x.shape, call.x.numel(), channels.size)
    for name, running in (("running_mean", call.running_mean), ("running_var", call.running_var)):
        if running is not None and not isinstance(running, Tensor):
            raise TypeError(f"{name} is written to, so it must be a tensor, not a {type(running).__name__}")
        if running is not None:
            check_parameter(name, running.shape, channels.shape)


def _update_running_statistics(call: Call, statistics: Tensor) -> None:
    with torch.no_grad():
        batches, momentum, count = call.batches_tracked, call.momentum, statistics[COUNT]
        if batches is not None:
            batches.add_(1)
        if call.running_mean is None:
            return
        share = batches.to(statistics.dtype).reciprocal() if call.options.is_cumulative else momentum
        unbiased = statistics[VARIANCE] * count / (count - 1)
        for running, new, fewest in ((call.running_mean, statistics[MEAN], 1), (call.running_var, unbiased, 2)):
            old = running.flatten().to(compute_type(running.dtype, new.dtype))
            running.copy_(torch.where(count >= fewest, (1 - share) * old + share * new, old).reshape(running.shape))


def _fast_path(*as_given: str) -> FastPath:
    arrays = ", ".join(f"Tensor? {name}" for name in Operands._fields if name not in planner.SCALARS)
    return FastPath(
        f"batch_norm({arrays}, Scalar momentum, Scalar eps, Options options, bool saves, Exchange? exchange) "
        "-> (Tensor y, Tensor? statistics, Tensor? mask)",
        kernels=_kernels,
        fallback=_by_operator,
        gradient=_gradient,
        as_given=("out", "lengths", "batches_tracked", *as_given),
    )


# They differ in which arrays are written or hold integers, and so are not converted to tensors of floats.
_TRAINING, _INFERENCE, _QUANTIZED = _fast_path("running_mean", "running_var"), _fast_path(), _fast_path("x", "residual")
