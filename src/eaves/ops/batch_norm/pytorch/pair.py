"""Two batch norms in training whose results are added and activated, as in a ResNet's projection block.

The second norm's result never reaches memory, and backward reads the gradient once for both. As in fork.py, the result
comes with a twin. This serves only eager calls.
"""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.planner import Operands, Options, PairedArrays
from eaves.ops.batch_norm.pytorch import autograd, operators
from eaves.ops.common.activations import IDENTITY, Activation, Keeps
from eaves.ops.common.norm import Wanted
from eaves.ops.common.pytorch.norm import form
from eaves.runtime.pytorch.private.autograd import autograd_function
from eaves.runtime.pytorch.routing import KERNELS, route
from eaves.runtime.pytorch.signature import replaced


def fits(first: Operands, second: Operands, activation: Activation) -> bool:
    """Whether the two are alike, all their gradients are wanted, and a mask tells backward enough."""
    inputs, parameters = (first.x, second.x), (first.weight, first.bias, second.weight, second.bias)
    if activation.keeps is not Keeps.MASK or not all(
        each is not None and each.requires_grad for each in inputs + parameters
    ):
        return False
    if route(*first, *second) != KERNELS or not torch.is_grad_enabled() or not first.x.numel():
        return False
    return first.x.stride() == second.x.stride() and len(set(map(form, parameters))) == 1


def forward(first: Operands, options: Options, second: Operands, second_options: Options) -> tuple[Tensor, Tensor]:
    """Returns y and its twin. The second norm has no activation, and updates its running statistics first."""
    if first.x.is_cpu:
        residual, second_statistics, _ = autograd.forward_unrecorded(second, second_options)
        made = autograd.forward_unrecorded(replaced(first, residual=residual), options)
    else:
        second_statistics = planner.measure(*second, second_options)
        made = planner.paired_forward(*replaced(first, residual=second.x), second_statistics, options)
    inputs = first.x, first.weight, first.bias, second.x, second.weight, second.bias
    return _apply(*inputs, (*made, second_statistics, operators.context_of(first.x, (1,), options.activation, True)))


def _forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    *inputs, (y, ctx.statistics, mask, ctx.second_statistics, ctx.context) = arguments
    ctx.save_for_backward(*inputs, mask)
    ctx.set_materialize_grads(False)
    return y.detach(), y.detach()


def _backward(ctx: Any, dy: Tensor | None, dtwin: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, second_x, second_weight, second_bias, mask = ctx.saved_tensors
    given = [gradient for gradient in (dy, dtwin) if gradient is not None]
    if not given:
        return (None,) * len(ctx.needs_input_grad)
    # Hooks on saved tensors may hand them back in any layout.
    is_usual = len(given) == 2 and not (x.is_cpu or torch.is_grad_enabled()) and x.stride() == second_x.stride()
    if is_usual and route(x, second_x, *given) == KERNELS:
        arrays = PairedArrays(x, second_x, dy, dtwin, ctx.statistics, ctx.second_statistics, mask)
        return *planner.paired_backward(*arrays, ctx.context, form(weight)), None
    *gradients, dz = _alone(ctx, x, sum(given[1:], given[0]), ctx.statistics, mask, weight, bias)
    *second_gradients, _ = _alone(ctx, second_x, dz, ctx.second_statistics, None, second_weight, second_bias)
    return *gradients, *second_gradients, None


def _alone(ctx: Any, x: Tensor, dy: Tensor, statistics: Tensor, mask: Any, weight: Tensor, bias: Tensor) -> Any:
    """One norm's gradients. The norm that has the mask also gives dz."""
    context = ctx.context._replace(activation=IDENTITY) if mask is None else ctx.context
    function, options = operators.backward_for(context, Wanted(True, form(weight), form(bias), mask is not None), None)
    return function.call((x, dy, statistics, mask, None, None, weight, bias), options)


_apply = autograd_function("EavesBatchNormPair", _forward, _backward)
