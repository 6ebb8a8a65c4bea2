"""The activations that models write out in elementary operations, known by their values on a sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from eaves.nn.fusion import calls
from eaves.nn.fusion.operations.activation import Activate
from eaves.nn.fusion.operations.elementwise import ACTIVATIONS
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.runtime.any_array import widened_type


def activation_of(function: Callable[[Tensor], Tensor]) -> Activation | None:
    """The activation that a smooth element-wise function computes, if its constants have eight digits or more."""
    x = torch.linspace(-4, 4, 64, dtype=torch.float64, device="cpu").sinh()
    y = function(x.clone())
    names = [name for name, known in ACTIVATIONS.items() if torch.allclose(y, known(x), rtol=0, atol=1e-8)]
    return activations.ACTIVATIONS[names[0]] if names else None


def written_activation(x: Tensor, name: str, widens: bool) -> Tensor:
    """What replay puts in the place of the steps of an activation."""
    return ACTIVATIONS[name](x.to(widened_type(x) or x.dtype) if widens else x)


calls.own_function(
    written_activation, lambda x, name, widens: Activate(x, activations.ACTIVATIONS[name], widens=widens)
)
