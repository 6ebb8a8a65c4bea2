"""The activations that kernels can apply, which only rules run, and the layers that hand on their input."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation, Value
from eaves.ops.common.activations import GELU, GELU_TANH, HARDSWISH, LEAKY_RELU, RELU, RELU6, SILU, Activation, restore


class Activate(Operation):
    def __init__(self, x: Any, activation: Activation, in_place: bool = False, widens: bool = False) -> None:
        """One that `widens` is written with a power, and so gives float32 under autocast on a GPU."""
        self.x, self.activation, self.in_place, self.widens = x, activation, in_place, widens


# Each of these has the parameters of its namesake, and gives None for settings that no kernel has.


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Activate | None:
    is_number = isinstance(negative_slope, (int, float)) and -math.inf < negative_slope < math.inf
    return Activate(input, restore(LEAKY_RELU.name, float(negative_slope)), inplace) if is_number else None


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Activate | None:
    are_numbers = isinstance(min_val, (int, float)) and isinstance(max_val, (int, float))
    return Activate(input, RELU6, inplace) if are_numbers and min_val == 0 and max_val == 6 else None


def _gelu(input: Any, *, approximate: str = "none") -> Activate | None:
    return Activate(input, GELU if approximate == "none" else GELU_TANH) if approximate in ("none", "tanh") else None


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    drops_nothing = isinstance(p, (int, float)) and (p == 0 or (training is False and 0 <= p <= 1))
    return input if drops_nothing and type(input) in (Value, Tensor) else None


def _register(layer: type[nn.Module], name: str, activation: Activation) -> None:
    """An activation without settings, as a module and as a function."""
    calls.layer(layer, lambda module, input: Activate(input, activation, module.inplace), name)
    calls.function(functional, name, lambda input, inplace=False: Activate(input, activation, inplace))


_register(nn.ReLU, "relu", RELU)
_register(nn.SiLU, "silu", SILU)
_register(nn.Hardswish, "hardswish", HARDSWISH)
for _owner in (torch, Tensor):
    calls.function(_owner, "relu", lambda input: Activate(input, RELU))
    calls.function(_owner, "relu_", lambda input: Activate(input, RELU, True))

for _layer in (nn.ReLU6, nn.Hardtanh):
    calls.layer(_layer, lambda clamp, input: _hardtanh(input, clamp.min_val, clamp.max_val, clamp.inplace), "hardtanh")
calls.function(functional, "relu6", lambda input, inplace=False: Activate(input, RELU6, inplace))
calls.function(functional, "hardtanh", _hardtanh)
calls.function(functional, "hardtanh_", lambda input, min_val=-1, max_val=1: _hardtanh(input, min_val, max_val, True))

calls.layer(nn.LeakyReLU, lambda module, input: _leaky_relu(input, module.negative_slope, module.inplace), "leaky_relu")
calls.function(functional, "leaky_relu", _leaky_relu)
calls.function(functional, "leaky_relu_", lambda input, negative_slope=0.01: _leaky_relu(input, negative_slope, True))

calls.layer(nn.GELU, lambda module, input: _gelu(input, approximate=module.approximate), "gelu")
calls.function(functional, "gelu", _gelu)

calls.layer(nn.Identity, lambda module, input: input)
for _layer in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d):  # type: ignore[assignment]
    calls.layer(_layer, lambda module, input: _dropout(input, module.p, module.training), _layer.__name__.lower())
    calls.function(functional, _layer.__name__.lower(), _dropout)
