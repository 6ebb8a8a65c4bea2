"""Group norm whose input has a second consumer, as in a pre-activation block. This serves only eager calls.

That consumer reads a *twin* of x, so that the norm's backward adds its gradient: see batch norm's fork.py.
"""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.group_norm.planner import Arrays, Options
from eaves.ops.group_norm.pytorch.operators import BACKWARD, FORWARD, settings_of
from eaves.runtime.pytorch.private.autograd import autograd_function


def forward(arrays: Arrays, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns y and the twin of x. There must be no residual, and the gradient of x must be wanted."""
    return _apply(arrays.x, arrays.weight, arrays.bias, arrays.eps, settings_of(options, dtype))


def _forward(ctx: Any, x: Tensor, weight: Any, bias: Any, eps: float, settings: Any) -> tuple[Tensor, Tensor]:
    y, ctx.statistics = FORWARD.call((x, weight, bias, None, eps), (*settings, True))
    _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
    types = weight.dtype if wants_weight else None, bias.dtype if wants_bias else None
    ctx.eps, ctx.options = eps, (*settings, True, False, *types)
    ctx.save_for_backward(x, weight, bias)
    ctx.set_materialize_grads(False)
    return y, x.detach()


def _backward(ctx: Any, dy: Tensor | None, dtwin: Tensor | None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return dtwin, None, None, None, None
    x, weight, bias = ctx.saved_tensors
    dx, dweight, dbias, _ = BACKWARD.call((x, dy, ctx.statistics, None, weight, bias, dtwin, ctx.eps), ctx.options)
    return dx, dweight, dbias, None, None


_apply = autograd_function("EavesGroupNormFork", _forward, _backward)
