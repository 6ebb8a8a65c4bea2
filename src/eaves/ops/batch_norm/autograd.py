"""Batch norm on PyTorch tensors. Eager calls go straight to the kernels, which also update the running statistics."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import calls, operators, planner
from eaves.ops.batch_norm.calls import Context, Exchange, Options, Saved
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.autograd import KERNELS, floats, is_recording, route, writes_directly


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
    return_saved: bool,
    exchange: Exchange | None,
) -> Any:
    axes, activation, training, _, _ = options
    if out is None or not calls.is_int8(out):
        x, residual = floats("x", x, x), floats("residual", residual, x)
    weight, bias = floats("weight", weight, x), floats("bias", bias, x)
    if not training:
        mean, var = floats("running_mean", mean, x), floats("running_var", var, x)
    tensors = [tensor for tensor in (x, weight, bias, residual, mean, var, lengths) if isinstance(tensor, Tensor)]
    is_direct = route(*tensors) == KERNELS if out is None else writes_directly(*tensors, out)
    kept = residual if return_saved and planner.keeps_residual(activation, residual is not None) else None
    if kept is not None and out is not None:
        kept = kept.clone()  # `out` may overwrite it.

    if not is_direct:
        lengths = operators.lengths_tensor(lengths, x, axes)
        y, statistics, mask = operators.forward(
            x, out, residual, lengths, weight, bias, mean, var, batches, options, return_saved, exchange
        )
    else:
        lengths = calls.host_checked(lengths, x, axes)
        if is_recording(tensors):
            rest = [lengths, mean, var, batches, options, exchange]
            y = _apply(x, weight, bias, residual, rest)
            statistics, mask = rest[-2:]
        else:
            y, statistics, mask = calls.forward(
                x, out, residual, lengths, weight, bias, mean, var, batches, options, return_saved, exchange
            )
    if not return_saved:
        return y
    context = tuple(x.shape), x.stride(), axes, activation, training or mean is None
    had = True, _form(weight), _form(bias), residual is not None
    return y, Saved(statistics, mask, kept, lengths, context, had, exchange)


def backward(arrays: tuple[Any, ...], context: Context, wanted: planner.Wanted, exchange: Exchange | None) -> Any:
    x, dy, statistics, *rest = arrays
    if not isinstance(statistics, Tensor):
        raise TypeError(f"x must be of the kind that it was in forward, a {type(statistics).__name__}, not a tensor")
    x, dy = floats("x", x, x), floats("dy", dy, x)
    arrays = x, dy, statistics, *rest
    if route(x, dy, statistics) == KERNELS and not is_recording((x, dy)):
        return calls.backward(arrays, context, wanted, exchange)
    return operators.backward(arrays, None, None, context, wanted, exchange)


def _form(parameter: Tensor | None) -> planner.Form | None:
    return None if parameter is None else (parameter.shape, NUMPY_TYPES[parameter.dtype])


class EavesBatchNorm(torch.autograd.Function):
    """What has no gradient comes in the list `rest`, and leaves in it: every argument and result costs time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, rest: list[Any]) -> Tensor:
        lengths, mean, var, batches, options, exchange = rest
        y, statistics, mask = calls.forward(
            x, None, residual, lengths, weight, bias, mean, var, batches, options, True, exchange
        )
        rest += statistics, mask
        axes, activation, training, _, _ = options
        wants_x, wants_weight, wants_bias, wants_residual, _ = ctx.needs_input_grad
        # With nothing after the sum, the residual's gradient is dy itself.
        passes_dy = wants_residual and activation is None and lengths is None
        forms = _form(weight) if wants_weight else None, _form(bias) if wants_bias else None
        context = x.shape, x.stride(), axes, activation, training or mean is None
        on_device = isinstance(lengths, Tensor)
        wanted = wants_x, *forms, wants_residual and not passes_dy
        ctx.rest = context, wanted, exchange, passes_dy, None if on_device else lengths
        # The kernels find the parameters among the statistics. Second derivatives need the tensors themselves.
        if activation in (None, "relu"):
            residual = bias = None
        ctx.save_for_backward(x, statistics, mask, residual, lengths if on_device else None, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, statistics, mask, residual, lengths, weight, bias = ctx.saved_tensors
        context, wanted, exchange, passes_dy, host_lengths = ctx.rest
        arrays = x, dy, statistics, mask, residual, host_lengths if lengths is None else lengths
        if torch.is_grad_enabled() or route(dy) != KERNELS:
            dx, dweight, dbias, dresidual = operators.backward(arrays, weight, bias, context, wanted, exchange)
        else:
            dx, dweight, dbias, dresidual = calls.backward(arrays, context, wanted, exchange)
        return dx, dweight, dbias, dy if passes_dy else dresidual, None


# `Function.apply` only adds what `torch.func` needs, and that never comes this way.
_apply = super(torch.autograd.Function, EavesBatchNorm).apply
