"""Batch norm in training, where its result or its input has a second consumer.

Autograd would add the two consumers' gradients in a pass of its own. Here the second consumer reads a *twin*: the same
memory, as another output of the norm. Its gradient then reaches the norm's backward apart, whose kernel adds it.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import Context, Operands, Options
from eaves.ops.batch_norm.pytorch import autograd, operators
from eaves.ops.common.activations import Activation, restore
from eaves.ops.common.norm import Wanted
from eaves.ops.common.pytorch.norm import form
from eaves.runtime.pytorch.private.autograd import autograd_function
from eaves.runtime.view import Shape

_MOST_LAYERS = 1024
_NO_GRADIENTS = (None,) * 6
"""For the results and the options that `_forward` is handed."""


def forward(operands: Operands, options: Options, forks_input: bool) -> tuple[Tensor, Tensor]:
    """Returns y, and the twin of y or of x. The gradient of x must be wanted."""
    inputs, activation = (operands.x, operands.weight, operands.bias, operands.residual), options.activation
    attach = torch.ops.eaves.batch_norm_fork if torch.compiler.is_compiling() else _apply
    return attach(
        *inputs, *autograd.forward_unrecorded(operands, options), activation.name, activation.slope, forks_input
    )


def _options(shape: Shape, strides: Shape, activation: Activation, weight: Any, bias: Any, residual: bool) -> Any:
    context = Context(shape, strides, (1,), activation, uses_batch=True)
    _, options = operators.backward_for(context, Wanted(True, weight, bias, residual), None)
    return options


_remembered_options = lru_cache(_MOST_LAYERS)(_options)


def _forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    y, ctx.statistics, mask, name, slope, ctx.forks_input = rest
    activation, (_, wants_weight, wants_bias, wants_residual, *_) = restore(name, slope), ctx.needs_input_grad
    forms = form(weight) if wants_weight else None, form(bias) if wants_bias else None
    options_for = _remembered_options if type(x) is Tensor else _options  # The compiler's sizes cannot be hashed.
    ctx.options = options_for(x.shape, x.stride(), activation, *forms, wants_residual)
    ctx.save_for_backward(x, mask, weight, *((bias, residual) if planner.keeps_addends(activation) else (None, None)))
    ctx.set_materialize_grads(False)
    return y.detach(), (x if ctx.forks_input else y).detach()


def _backward(ctx: Any, dy: Tensor | None, dtwin: Tensor | None) -> tuple[Tensor | None, ...]:
    if dy is None and (ctx.forks_input or dtwin is None):
        return dtwin, None, None, None, *_NO_GRADIENTS
    if dy is None:
        dy, dtwin = dtwin, None
    x, mask, weight, bias, residual = ctx.saved_tensors
    tensors = x, dy, ctx.statistics, mask, residual, None, weight, bias
    if dtwin is None:
        return *operators.BACKWARD.call(tensors, ctx.options), *_NO_GRADIENTS
    addends = (None, dtwin) if ctx.forks_input else (dtwin, None)
    return *operators.FORK_BACKWARD.call((*tensors, *addends), ctx.options), *_NO_GRADIENTS


_apply = autograd_function("EavesBatchNormFork", _forward, _backward)

# Inside an operator, the compiler runs the function as it is. Traced, it would get zeros for a twin that is not used.
_LIBRARY = torch.library.Library("eaves", "FRAGMENT")
_LIBRARY.define(
    "batch_norm_fork(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor y, Tensor statistics, "
    "Tensor? mask, str? activation, float slope, bool forks_input) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.impl("batch_norm_fork", _apply, "CompositeImplicitAutograd")
