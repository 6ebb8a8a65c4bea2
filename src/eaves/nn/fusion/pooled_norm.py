"""A batch norm in training, a rising activation and a max pool, as in a ResNet's stem.

In each channel the norm's result rises or falls with x, so the pool can choose among the values of x itself. Only the
chosen ones are normalized, and neither the norm's whole result nor its gradient ever reaches memory.
"""

from typing import Any

import torch
from torch import Tensor

from eaves.nn import batch_norm
from eaves.nn.fusion import neighbours
from eaves.ops.batch_norm.problem import INVERSE_DEVIATION, MEAN, VARIANCE
from eaves.ops.batch_norm.pytorch import autograd, operators
from eaves.ops.common.activations import IDENTITY, RELU, RELU6, Activation, restore
from eaves.ops.common.norm import Wanted
from eaves.ops.common.pytorch.norm import form
from eaves.ops.pool.problem import Options as Window
from eaves.ops.pool.pytorch import operators as pooling
from eaves.runtime.pytorch.private.autograd import autograd_function
from eaves.runtime.pytorch.routing import is_recording
from eaves.runtime.pytorch.tensors import compute_type

_RISING = (IDENTITY.name, RELU.name, RELU6.name)


def normalize_and_pool(module: Any, x: Tensor, activation: Activation, *args: Any, **kwargs: Any) -> Tensor | None:
    """`max_pool2d(activation(module(x)), *args, **kwargs)`, or None if they must run apart."""
    window, call = neighbours.max_window(x, *args, **kwargs), batch_norm.training_call(module, x, None, activation)
    if window is None or call is None or activation.name not in _RISING or not is_recording((x,)):
        return None
    operands, options = call
    # Backward works from the parameters' gradients, so it needs both, and unrounded.
    for parameter in (operands.weight, operands.bias):
        if parameter is None or not parameter.requires_grad or parameter.dtype != compute_type(x.dtype):
            return None
    attach = torch.ops.eaves.batch_norm_max_pool if torch.compiler.is_compiling() else _apply
    statistics = autograd.measure(operands, options)
    geometry = list(window.size), list(window.stride), list(window.padding), window.ceil_mode
    return attach(x, operands.weight, operands.bias, statistics, operands.eps, activation.name, *geometry)


def _forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, *settings: Any) -> Tensor:
    eps, name, size, stride, padding, ceil_mode = settings
    window = Window(tuple(size), tuple(stride), tuple(padding), ceil_mode, is_max=True)
    chosen, places = pooling.FORWARD.call((x, weight), (*window, True))
    tensors = chosen, weight, bias, None, statistics[MEAN], statistics[VARIANCE], None
    y, _, mask = operators.FORWARD.call(tensors, ((1,), name, 0.0, eps, True))
    ctx.statistics, ctx.window, ctx.activation = statistics, window, restore(name, 0.0)
    ctx.save_for_backward(x, weight, bias, chosen, places, mask)
    return y


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, chosen, places, mask = ctx.saved_tensors
    statistics, pool_options = ctx.statistics, (*ctx.window, tuple(x.shape))

    def norm_backward(x: Tensor, dy: Tensor, mask: Tensor | None, uses_batch: bool) -> Any:
        context = operators.context_of(x, (1,), ctx.activation, uses_batch)
        function, options = operators.backward_for(context, Wanted(True, form(weight), form(bias), False), None)
        return function.call((x, dy, statistics, mask, None, None, weight, bias), options)

    if torch.is_grad_enabled():  # Second derivatives need the statistics as functions of x.
        scattered = pooling.BACKWARD.call((dy, places, None, None), pool_options)
        dx, dweight, dbias, _ = norm_backward(x, scattered, None, uses_batch=True)
    else:
        dchosen, dweight, dbias, _ = norm_backward(chosen, dy, mask, uses_batch=False)
        # Each value of x also moved the mean and the variance.
        share = weight * statistics[INVERSE_DEVIATION] * (-x.shape[1] / x.numel())
        line = torch.stack([statistics[MEAN], share * statistics[INVERSE_DEVIATION] * dweight, share * dbias])
        dx = pooling.BACKWARD.call((dchosen, places, x, line), pool_options)
    return dx, dweight, dbias, *[None] * 7


_apply = autograd_function("EavesBatchNormMaxPool", _forward, _backward)

# Inside an operator, the compiler runs the function as it is.
_LIBRARY = torch.library.Library("eaves", "FRAGMENT")
_LIBRARY.define(
    "batch_norm_max_pool(Tensor x, Tensor weight, Tensor bias, Tensor statistics, float eps, str? activation, "
    "int[] size, int[] stride, int[] padding, bool ceil_mode) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.impl("batch_norm_max_pool", _apply, "CompositeImplicitAutograd")
