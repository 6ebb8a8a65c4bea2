"""Batch norm as PyTorch operators, for tracers and transforms. They change no argument: other operations do that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import calls, plain, planner
from eaves.ops.batch_norm.calls import Context, Exchange, Options
from eaves.ops.batch_norm.layout import check_parameter
from eaves.ops.batch_norm.problem import COUNT, MEAN, STATISTICS, VARIANCE
from eaves.runtime import autograd, checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES, TORCH_TYPES
from eaves.runtime.autograd import Operator


def forward(
    x: Tensor,
    out: Any,
    residual: Any,
    lengths: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    batches: Any,
    options: Options,
    saves: bool,
    exchange: Exchange | None,
) -> tuple[Any, Any, Any]:
    """As `calls.forward`."""
    axes, activation, training, momentum, eps = options
    checks.shape("out", out, x.shape)
    checks.dtype("out", out, x.dtype)
    is_quantized = x.dtype == torch.int8
    if is_quantized:
        checks.dtype("residual", residual, x.dtype)
        x, residual = x.float(), None if residual is None else residual.float()
    channels = plain.Channels(x, axes, lengths)
    if training:
        if exchange is None:
            planner.refuse_single_value(x.shape, x.numel(), channels.size)
        for name, running in (("running_mean", mean), ("running_var", var)):
            if running is not None and not isinstance(running, Tensor):
                raise TypeError(f"{name} is written to, so it must be a tensor, not a {type(running).__name__}")
            if running is not None:
                check_parameter(name, running.shape, channels.shape)

    given = (None, None) if training or mean is None else (mean.detach(), var.detach())
    arrays = x, weight, bias, residual, given[0], given[1], lengths
    arguments = *arrays, channels.axes, activation, eps
    tensors = [tensor for tensor in arrays if tensor is not None]
    if exchange is not None or autograd.route(*tensors) == autograd.PLAIN:
        y, statistics, mask = plain.forward(*arguments, saves, exchange)
    else:
        y, statistics, mask = FORWARD(*arguments, saves or autograd.is_recording(tensors))
    if training:
        _track(statistics.detach(), mean, var, batches, momentum)
    if out is not None:
        y = out.copy_(y.nan_to_num(0).round().clamp(-128, 127) if is_quantized else y)
    return y, statistics, mask if planner.keeps_mask(activation, residual is not None) else None


def backward(
    arrays: tuple[Any, ...], weight: Any, bias: Any, context: Context, wanted: planner.Wanted, exchange: Exchange | None
) -> list[Tensor | None]:
    """As `calls.backward`. The gradients are differentiable in `weight` and `bias` too, where those are given."""
    shape, strides, axes, activation, uses_batch = context
    x, dy, statistics, mask, residual, lengths = arrays
    checks.shape("x", x, shape)
    wants = [wanted[0], wanted[1] is not None, wanted[2] is not None, wanted[3]]
    tensors = x, dy, statistics, mask, residual, lengths_tensor(lengths, x, axes), weight, bias
    arguments = *tensors, strides, axes, activation, uses_batch, wants
    results = BACKWARD(*arguments) if exchange is None else plain.backward(*arguments, exchange)
    gradients = [result if is_wanted else None for result, is_wanted in zip(results, wants, strict=True)]
    for index, form in ((1, wanted[1]), (2, wanted[2])):
        if form:
            gradients[index] = results[index].reshape(form[0]).to(TORCH_TYPES[form[1]])
    return gradients


def lengths_tensor(lengths: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if lengths is None or isinstance(lengths, Tensor):
        return lengths
    return torch.as_tensor(lengths if torch.compiler.is_compiling() else calls.host_checked(lengths, x, axes))


def _track(statistics: Tensor, mean: Any, var: Any, batches: Any, momentum: float | None) -> None:
    with torch.no_grad():
        if batches is not None:
            batches.add_(1)
        if mean is None:
            return
        share = batches.to(statistics.dtype).reciprocal() if momentum is None else momentum
        count = statistics[COUNT]
        for running, new, fewest in ((mean, statistics[MEAN], 1), (var, statistics[VARIANCE] * count / (count - 1), 2)):
            old = running.flatten().to(autograd.compute_type(running.dtype, new.dtype))
            running.copy_(torch.where(count >= fewest, (1 - share) * old + share * new, old).reshape(running.shape))


def _run_forward(
    x: Tensor,
    weight: Any,
    bias: Any,
    residual: Any,
    mean: Any,
    var: Any,
    lengths: Any,
    axes: Sequence[int],
    activation: str | None,
    eps: float,
    saves: bool,
) -> tuple[Tensor, ...]:
    options = tuple(axes), activation, False, 0.0, eps
    lengths = calls.host_checked(lengths, x, options[0])
    keeps = saves or mean is None
    y, statistics, mask = calls.forward(x, None, residual, lengths, weight, bias, mean, var, None, options, keeps, None)
    return y, x.new_empty(0) if statistics is None else statistics, _no_mask(x) if mask is None else mask


def _fake_forward(
    x: Tensor,
    weight: Any,
    bias: Any,
    residual: Any,
    mean: Any,
    var: Any,
    lengths: Any,
    axes: Sequence[int],
    activation: str | None,
    eps: float,
    saves: bool,
) -> tuple[Tensor, ...]:
    channels = plain.Channels(x, axes, lengths)
    channels.check(weight, bias, residual, mean, var)
    if mean is not None and not saves:
        return autograd.fake_like(x), x.new_empty(0), _no_mask(x)
    statistics = x.new_empty((STATISTICS, channels.size), dtype=autograd.compute_type(x.dtype))
    mask_bytes = (x.numel() + 7) // 8 if planner.keeps_mask(activation, residual is not None) else 0
    return autograd.fake_like(x), statistics, x.new_empty(mask_bytes, dtype=torch.uint8)


def _no_mask(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    x, dy, statistics, mask, residual, lengths, _, _, strides, axes, activation, uses_batch, wants = arguments
    arrays = x, dy, statistics, mask, residual, calls.host_checked(lengths, x, tuple(axes))
    context = x.shape, tuple(strides), tuple(axes), activation, uses_batch
    wanted = wants[0], () if wants[1] else None, () if wants[2] else None, wants[3]
    return tuple(x.new_empty(0) if each is None else each for each in calls.backward(arrays, context, wanted, None))


def _fake_backward(x: Tensor, dy: Tensor, statistics: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    checks.shape("dy", dy, x.shape)
    flat = statistics.shape[1:]
    results = autograd.fake_like(x), statistics.new_empty(flat), statistics.new_empty(flat), autograd.fake_like(x)
    return tuple(result if wants else x.new_empty(0) for result, wants in zip(results, rest[-1], strict=True))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias, residual, mean, _, lengths, axes, activation, _, _ = inputs
    statistics, mask = output[1:]
    ctx.mark_non_differentiable(statistics, mask)
    ctx.set_materialize_grads(False)
    ctx.context = x.shape, x.stride(), tuple(axes), activation, mean is None
    ctx.forms = [None if each is None else (each.shape, NUMPY_TYPES[each.dtype]) for each in (weight, bias)]
    mask = mask if planner.keeps_mask(activation, residual is not None) else None
    if activation in (None, "relu"):
        residual = bias = None
    ctx.save_for_backward(x, statistics, mask, residual, lengths, weight, bias)


def _gradient(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 11
    x, *kept, weight, bias = ctx.saved_tensors
    wants = ctx.needs_input_grad
    wanted = wants[0], ctx.forms[0] if wants[1] else None, ctx.forms[1] if wants[2] else None, wants[3]
    return *backward((x, dy, *kept), weight, bias, ctx.context, wanted, None), *(None,) * 7


FORWARD = Operator(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? var, Tensor? lengths, "
    "int[] axes, str? activation, float eps, bool saves) -> (Tensor, Tensor, Tensor)",
    run=_run_forward,
    fake=_fake_forward,
    plain=plain.forward,
    setup=_setup,
    backward=_gradient,
)
BACKWARD = Operator(
    "batch_norm_backward(Tensor x, Tensor dy, Tensor statistics, Tensor? mask, Tensor? residual, Tensor? lengths, "
    "Tensor? weight, Tensor? bias, SymInt[] strides, int[] axes, str? activation, bool uses_batch, bool[] wants) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    run=_run_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
