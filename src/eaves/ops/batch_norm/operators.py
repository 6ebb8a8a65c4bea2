"""Batch norm as PyTorch operators, for tracers and transforms. They change no argument: other operations do that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import calls, plain, planner
from eaves.ops.batch_norm.calls import Arrays, Exchange, Kept
from eaves.ops.batch_norm.layout import check_parameter, time_axis
from eaves.ops.batch_norm.planner import Context, Form, Options, Wanted
from eaves.ops.batch_norm.problem import COUNT, MEAN, STATISTICS, VARIANCE
from eaves.runtime import checks, pytorch
from eaves.runtime.arrays.tensor import NUMPY_TYPES, TORCH_TYPES
from eaves.runtime.pytorch import Operator


def forward(arrays: Arrays, options: Options, saves: bool, exchange: Exchange | None) -> tuple[Any, Any, Any]:
    """As `calls.forward`."""
    x, out, residual, lengths, weight, bias, mean, var, batches = arrays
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
    tensors = x, weight, bias, residual, given[0], given[1], lengths
    if exchange is not None or pytorch.route(*tensors) == pytorch.PLAIN:
        y, statistics, mask = plain.forward(*tensors, channels.axes, activation, eps, saves, exchange)
    else:
        y, statistics, mask = FORWARD.call(
            tensors, (channels.axes, activation, eps, saves or pytorch.is_recording(tensors))
        )
    if training:
        _track(statistics.detach(), mean, var, batches, momentum)
    if out is not None:
        y = out.copy_(y.nan_to_num(0).round().clamp(-128, 127) if is_quantized else y)
    return y, statistics, mask if planner.keeps_mask(activation, residual is not None) else None


def backward(
    arrays: Kept, weight: Any, bias: Any, context: Context, wanted: Wanted, exchange: Exchange | None
) -> list[Tensor | None]:
    """As `calls.backward`. The gradients are differentiable in `weight` and `bias` too, where those are given."""
    shape, strides, axes, activation, uses_batch = context
    x, dy, statistics, mask, residual, lengths = arrays
    checks.shape("x", x, shape)
    wants = wanted[0], wanted[1] is not None, wanted[2] is not None, wanted[3]
    tensors = x, dy, statistics, mask, residual, lengths_tensor(lengths, x, axes), weight, bias
    options = strides, axes, activation, uses_batch, wants
    results = BACKWARD.call(tensors, options) if exchange is None else plain.backward(*tensors, *options, exchange)
    gradients = [result if is_wanted else None for result, is_wanted in zip(results, wants, strict=True)]
    for index, owner in ((1, wanted[1]), (2, wanted[2])):
        if owner:
            gradients[index] = results[index].reshape(owner[0]).to(TORCH_TYPES[owner[1]])
    return gradients


def lengths_tensor(lengths: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    return None if lengths is None else pytorch.bounds("lengths", lengths, x, time_axis(axes, x.ndim))


def form(parameter: Tensor | None) -> Form | None:
    return None if parameter is None else (parameter.shape, NUMPY_TYPES[parameter.dtype])


def _track(statistics: Tensor, mean: Any, var: Any, batches: Any, momentum: float | None) -> None:
    with torch.no_grad():
        if batches is not None:
            batches.add_(1)
        if mean is None:
            return
        share = batches.to(statistics.dtype).reciprocal() if momentum is None else momentum
        count = statistics[COUNT]
        for running, new, fewest in ((mean, statistics[MEAN], 1), (var, statistics[VARIANCE] * count / (count - 1), 2)):
            old = running.flatten().to(pytorch.compute_type(running.dtype, new.dtype))
            running.copy_(torch.where(count >= fewest, (1 - share) * old + share * new, old).reshape(running.shape))


def _arrange_forward(*arguments: Any) -> tuple[Any, ...]:
    x, weight, bias, residual, mean, var, lengths, axes, activation, eps, saves = arguments
    options = tuple(axes), activation, False, 0.0, eps
    lengths = calls.checked_lengths(lengths, x, options[0])
    return x, None, residual, lengths, weight, bias, mean, var, None, None, options, saves or mean is None


def _finish_forward(results: Sequence[Any], x: Tensor) -> tuple[Tensor, ...]:
    y, statistics, mask = results
    return y, x.new_empty(0) if statistics is None else statistics, _no_mask(x) if mask is None else mask


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, residual, mean, var, lengths, axes, activation, _, saves = arguments
    channels = plain.Channels(x, axes, lengths)
    channels.check(weight, bias, residual, mean, var)
    if mean is not None and not saves:
        return pytorch.fake_like(x), x.new_empty(0), _no_mask(x)
    statistics = x.new_empty((STATISTICS, channels.size), dtype=pytorch.compute_type(x.dtype))
    mask_bytes = (x.numel() + 7) // 8 if planner.keeps_mask(activation, residual is not None) else 0
    return pytorch.fake_like(x), statistics, x.new_empty(mask_bytes, dtype=torch.uint8)


def _no_mask(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8)


def _arrange_backward(*arguments: Any) -> tuple[Any, ...]:
    x, dy, statistics, mask, residual, lengths, _, _, strides, axes, activation, uses_batch, wants = arguments
    lengths = calls.checked_lengths(lengths, x, tuple(axes))
    context = x.shape, tuple(strides), tuple(axes), activation, uses_batch
    wanted = wants[0], () if wants[1] else None, () if wants[2] else None, wants[3]
    return x, dy, statistics, mask, residual, lengths, None, context, wanted, False


def _finish_backward(gradients: Sequence[Any], x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if gradient is None else gradient for gradient in gradients[:4])


def _fake_backward(x: Tensor, dy: Tensor, statistics: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    checks.shape("dy", dy, x.shape)
    flat = statistics.shape[1:]
    results = pytorch.fake_like(x), statistics.new_empty(flat), statistics.new_empty(flat), pytorch.fake_like(x)
    return tuple(result if wants else x.new_empty(0) for result, wants in zip(results, rest[-1], strict=True))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias, residual, mean, _, lengths, axes, activation, _, _ = inputs
    statistics, mask = output[1:]
    ctx.mark_non_differentiable(statistics, mask)
    ctx.set_materialize_grads(False)
    ctx.context = x.shape, x.stride(), tuple(axes), activation, mean is None
    ctx.forms = form(weight), form(bias)
    mask = mask if planner.keeps_mask(activation, residual is not None) else None
    if not planner.keeps_addends(activation):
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
    planner=planner.forward(training=False),
    arrange=_arrange_forward,
    finish=_finish_forward,
    fake=_fake_forward,
    plain=plain.forward,
    setup=_setup,
    backward=_gradient,
)
BACKWARD = Operator(
    "batch_norm_backward(Tensor x, Tensor dy, Tensor statistics, Tensor? mask, Tensor? residual, Tensor? lengths, "
    "Tensor? weight, Tensor? bias, SymInt[] strides, int[] axes, str? activation, bool uses_batch, bool[] wants) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    planner=planner.backward,
    arrange=_arrange_backward,
    finish=_finish_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
