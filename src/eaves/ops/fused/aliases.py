"""A norm whose result or input has a second consumer.

Autograd would add the two consumers' gradients in a pass of its own. Here the second consumer reads an *alias*: the
same memory, as another result of the norm. Its gradient then reaches the norm's backward apart, whose kernel adds it.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from eaves.ops.batch_norm import op as batch_norm
from eaves.ops.common.activations import Activation
from eaves.ops.common.norm import checked_eps
from eaves.ops.group_norm import op as group_norm
from eaves.ops.layer_norm import op as layer_norm
from eaves.ops.layer_norm.planner import Arrays, Result
from eaves.ops.layer_norm.problem import Options
from eaves.runtime.operation import Backward, Operation, composed
from eaves.runtime.pytorch.private.autograd import may_reach_a_hook


def batch_norm_with_alias(
    x: Tensor, residual: Tensor | None, state: batch_norm.State, activation: Activation, of_input: bool
) -> tuple[Tensor, Tensor]:
    """Batch norm in training. Returns y, and an alias of x or of y."""
    operands, options = batch_norm.module_call(x, residual, state, activation, True)
    # Only the kernels that make dx take a second gradient.
    if x.requires_grad and (not of_input or (residual is None and _may_alias_input(state[0], state[1]))):
        return (_ALIAS_OF_X if of_input else _ALIAS_OF_Y).on_tensors.call(operands, (options, False))
    y, _, _ = batch_norm.TRAINING.on_tensors.call(operands, (options, False))
    return y, x if of_input else y


def group_norm_with_alias(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    activation: Activation,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Group norm. Returns y, and an alias of x."""
    if not (x.requires_grad and _may_alias_input(weight, bias)):
        return group_norm.normalize(x, None, weight, bias, groups, eps, activation, dtype), x
    options = group_norm.checked_options(groups, 1, activation)
    return _GROUP_NORM.on_tensors.call((x, None, None, weight, bias, checked_eps(eps, x)), (options, dtype, False))


def layer_norm_with_alias(
    arrays: Arrays, options: Options, dtype: torch.dtype, *, may_have_hooks: bool = True
) -> tuple[Tensor, Tensor]:
    """Layer or RMS norm without a skip. Returns y, and an alias of x. The tensors of a capture have no hooks."""
    if not (arrays.x.requires_grad and (not may_have_hooks or _may_alias_input(arrays.weight, arrays.bias))):
        return layer_norm.normalize(arrays, options, dtype, False), arrays.x
    return _LAYER_NORM.on_tensors.call(tuple(arrays), (options, dtype, Result(), False))


def _may_alias_input(weight: Tensor | None, bias: Tensor | None) -> bool:
    """If only the alias of x is used, backward still visits the parameters, and would call their hooks with None."""
    return is_compiling() or not (may_reach_a_hook(weight) or may_reach_a_hook(bias))


def _adding_alias(backward: Backward, addend: str) -> Backward:
    return backward._replace(reads={**backward.reads, addend: "dalias"})


_ALIAS_OF_Y = batch_norm.TRAINING.variant(
    "batch_norm_with_alias_of_y",
    alias_of="y",
    gradient=lambda call, wanted: _adding_alias(batch_norm.gradient(call, wanted, may_pass_dy=False), "dy_addend"),
)
_ALIAS_OF_X = batch_norm.TRAINING.variant(
    "batch_norm_with_alias_of_x",
    alias_of="x",
    gradient=lambda call, wanted: _adding_alias(batch_norm.gradient(call, wanted), "dx_addend"),
)
_GROUP_NORM = group_norm.FORWARD.variant(
    "group_norm_with_alias",
    alias_of="x",
    gradient=lambda call, wanted: _adding_alias(group_norm.gradient(call, wanted), "dx_addend"),
)
_LAYER_NORM = layer_norm.FORWARD.variant(
    "layer_norm_with_alias",
    alias_of="x",
    gradient=lambda call, wanted: _adding_alias(layer_norm.gradient(call, wanted), "dsum"),
)


class Flag(Protocol):
    is_exposed: bool
    """Whether other code holds the tensor. It may ask for the tensor's gradient, which must then be whole."""


def alias_or_tensor(tensor: Tensor, alias: Tensor, flag: Flag) -> Tensor:
    """What the second consumer reads. The tensor may be exposed after that, so only backward chooses between the two.

    A compiled graph exposes no tensor of its own.
    """
    return alias if alias is tensor or is_compiling() else _CHOICE.on_tensors.call((tensor, alias, flag), ())


@composed(scalars=["flag"])
def _choice(tensor: Tensor, other: Tensor, flag: Any, /) -> Tensor:
    return other.detach()


@composed(scalars=["flag"])
def _choice_backward(dy: Tensor, flag: Any, /) -> tuple[Tensor | None, Tensor | None]:
    return (dy, None) if flag.is_exposed else (None, dy)


_CHOICE_BACKWARD = Operation("alias_or_tensor_backward", _choice_backward, ("dtensor", "dother"), is_traceable=False)
_CHOICE = Operation(
    "alias_or_tensor",
    _choice,
    ("y",),
    is_traceable=False,
    decomposition=lambda call: call.tensor,
    gradient=lambda call, _: Backward(_CHOICE_BACKWARD, ()),
)
