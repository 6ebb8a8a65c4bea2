"""The modules and functions of PyTorch that a deferred norm can meet without having to run first."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from eaves.nn import batch_norm, conv1d, group_norm
from eaves.nn.fusion import neighbours
from eaves.nn.group_norm import Result
from eaves.ops.common.activations import GELU, HARDSWISH, LEAKY_RELU, RELU, RELU6, SILU, Activation, Keeps, restore


@dataclass(frozen=True, slots=True)
class Norm:
    """How to run one kind of norm module, or another module that is held back like one."""

    prepare: Callable[[Any, Any], Any]
    """From the module and x to the x that `run` takes, or to None if the module must take it itself."""
    run: Callable[..., Any]
    """It takes the module, that x, the residual and the activation; and a `Result`, if the norm `has_choice`."""
    has_choice: bool = False
    """Whether its result need not have the type and order of x, so that it pays to wait and see the consumer."""
    is_linear: bool = False
    """Whether it is a convolution. That takes no residual, and is a linear layer to a norm before it."""
    run_and_fork: Any = None
    """`run`, if it can also give a twin: see forks.py. Without `has_choice`, it takes whether that is the twin of x."""
    run_pair: Any = None
    """Runs it with an earlier norm of its kind as the residual, if that can be: see `batch_norm.normalize_pair`."""
    cancels_bias: Any = None
    """From the module, x and a convolution's bias, to whether the bias can be left out of x."""

    def result(self, module: Any, x: Any) -> Result:
        return group_norm.usual_result(module, x) if self.has_choice else Result(x.dtype, True)

    def keeps_residual(self, activation: Activation) -> bool:
        """Whether backward reads the residual again. Only batch norm keeps a mask in its place."""
        return activation.keeps is Keeps.INPUT or (self.has_choice and activation.keeps is Keeps.MASK)


BATCH_NORM = Norm(
    batch_norm.prepare,
    batch_norm.normalize,
    run_and_fork=batch_norm.normalize_and_fork,
    run_pair=batch_norm.normalize_pair,
    cancels_bias=batch_norm.cancels_bias,
)
GROUP_NORM = Norm(
    group_norm.prepare,
    group_norm.normalize,
    has_choice=True,
    run_and_fork=group_norm.normalize_and_fork,
    cancels_bias=group_norm.cancels_bias,
)
CONV1D = Norm(conv1d.prepare, conv1d.convolve, is_linear=True)
BIAS = Norm(lambda module, x: x, neighbours.add_bias)
"""What is left to do of a convolution that ran without its bias."""


class Step(NamedTuple):
    """What a call does to its first argument."""

    activation: Activation
    in_place: bool = False


# Each of these has the parameters of its namesake but the first, and gives None for settings that no kernel has.


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Step | None:
    is_number = isinstance(negative_slope, (int, float)) and -math.inf < negative_slope < math.inf
    return Step(restore(LEAKY_RELU.name, float(negative_slope)), inplace) if is_number else None


def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Step | None:
    are_numbers = isinstance(min_val, (int, float)) and isinstance(max_val, (int, float))
    return Step(RELU6, inplace) if are_numbers and min_val == 0 and max_val == 6 else None


def _gelu(approximate: str = "none", out: Any = None) -> Step | None:
    return Step(GELU) if approximate == "none" and out is None else None


ACTIVATION_FUNCTIONS: tuple[tuple[Any, Callable[..., Step | None]], ...] = (
    (functional.relu, lambda inplace=False: Step(RELU, inplace)),
    (functional.silu, lambda inplace=False: Step(SILU, inplace)),
    (functional.hardtanh, _hardtanh),
    (functional.hardswish, lambda inplace=False: Step(HARDSWISH, inplace)),
    (functional.leaky_relu, _leaky_relu),
    (functional.gelu, _gelu),
    (functional.relu6, lambda inplace=False: Step(RELU6, inplace)),
    (torch.relu, lambda: Step(RELU)),
    (torch.relu_, lambda: Step(RELU, True)),
    (functional.hardtanh_, lambda min_val=-1.0, max_val=1.0: _hardtanh(min_val, max_val, True)),
    (functional.leaky_relu_, lambda negative_slope=0.01: _leaky_relu(negative_slope, True)),
)
DROPOUT_FUNCTIONS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
POOL_FUNCTIONS: tuple[tuple[Any, Callable[..., Any]], ...] = (
    (functional.max_pool2d, neighbours.max_pool2d),
    (functional.avg_pool2d, neighbours.avg_pool2d),
    (functional.adaptive_avg_pool2d, neighbours.adaptive_avg_pool2d),
)
ADD_FUNCTION, CONCATENATE_FUNCTION = torch.add, torch.cat


def drops_nothing(p: Any = 0.5, training: bool = True, inplace: bool = False) -> bool:
    """Whether dropout with these settings returns its input."""
    return isinstance(p, (int, float)) and (p == 0 or (not training and 0 <= p <= 1))


class Role:
    """What a module is to a deferral. Each value names the method that calls such a one.

    It is no enum, since the compiler cannot look an attribute up by a member of one.
    """

    NORM = "_call_norm"
    ACTIVATION = "_call_activation"
    FUNCTION = "_call_as_function"
    """It only calls dropout or a pool."""
    IDENTITY = "_call_identity"
    LINEAR = "_call_linear"
    """It changes none of its inputs and returns a new tensor, so it may run before a pending norm."""


@dataclass(frozen=True, slots=True)
class Layer:
    role: str
    forward: Any
    """The method that this record describes. Users may have patched the class since."""
    describe: Any = None
    """From the module to an activation's `Step`, or else to the function that it calls and its settings."""
    norm: Any = None
    """The `Norm` that runs it."""
    function: str = ""
    original: Any = None
    """An activation's name in `torch.nn.functional`, and what that was. Users may have patched it too."""


def _layers(role: str, *classes: type[nn.Module]) -> dict[type, Layer]:
    return {each: Layer(role, each.forward) for each in classes}


def _activation(module_class: type[nn.Module], name: str, describe: Callable[[Any], Step | None]) -> dict[type, Layer]:
    return {module_class: Layer(Role.ACTIVATION, module_class.forward, describe, None, name, getattr(functional, name))}


_AS_FUNCTIONS: dict[type[nn.Module], Callable[[Any], tuple[Any, ...]]] = {
    nn.Dropout: lambda module: (functional.dropout, module.p, module.training, module.inplace),
    nn.Dropout1d: lambda module: (functional.dropout1d, module.p, module.training, module.inplace),
    nn.Dropout2d: lambda module: (functional.dropout2d, module.p, module.training, module.inplace),
    nn.Dropout3d: lambda module: (functional.dropout3d, module.p, module.training, module.inplace),
    nn.MaxPool2d: lambda pool: (
        *(functional.max_pool2d, pool.kernel_size, pool.stride, pool.padding),
        *(pool.dilation, pool.ceil_mode, pool.return_indices),
    ),
    nn.AvgPool2d: lambda pool: (
        *(functional.avg_pool2d, pool.kernel_size, pool.stride, pool.padding),
        *(pool.ceil_mode, pool.count_include_pad, pool.divisor_override),
    ),
    nn.AdaptiveAvgPool2d: lambda pool: (functional.adaptive_avg_pool2d, pool.output_size),
}

LAYERS: dict[type, Layer] = {
    **{each: Layer(Role.NORM, each.forward, norm=BATCH_NORM) for each in batch_norm.CLASSES},
    **{each: Layer(Role.NORM, each.forward, norm=GROUP_NORM) for each in group_norm.CLASSES},
    conv1d.Conv1d: Layer(Role.NORM, conv1d.Conv1d.forward, norm=CONV1D),
    **_layers(Role.IDENTITY, nn.Identity),
    **_layers(Role.LINEAR, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear),
    **_activation(nn.ReLU, "relu", lambda module: Step(RELU, module.inplace)),
    **_activation(nn.SiLU, "silu", lambda module: Step(SILU, module.inplace)),
    **_activation(nn.ReLU6, "hardtanh", lambda module: _hardtanh(module.min_val, module.max_val, module.inplace)),
    **_activation(nn.Hardtanh, "hardtanh", lambda module: _hardtanh(module.min_val, module.max_val, module.inplace)),
    **_activation(nn.Hardswish, "hardswish", lambda module: Step(HARDSWISH, module.inplace)),
    **_activation(nn.LeakyReLU, "leaky_relu", lambda module: _leaky_relu(module.negative_slope, module.inplace)),
    **_activation(nn.GELU, "gelu", lambda module: _gelu(module.approximate)),
    **{each: Layer(Role.FUNCTION, each.forward, describe) for each, describe in _AS_FUNCTIONS.items()},
}
