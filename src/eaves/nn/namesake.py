"""What the modules that subclass a layer of `torch.nn` have in common."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from eaves.nn.fusion import calls, context
from eaves.nn.fusion.constants import constant
from eaves.ops.common.activations import Activation

REPLACED = "_eaves_replaced"
"""The attribute that tells a module whose class `convert` changed from one that the user built."""


class Result(NamedTuple):
    """The type and memory order of a layer's result."""

    dtype: torch.dtype
    keeps_order: bool
    """Whether it has the order of the input. Otherwise it is contiguous."""


class Namesake:
    """The last base of such a module is its namesake. `convert` makes one of a layer that is the whole model."""

    def is_patched(self) -> bool:
        """Whether this is a converted layer, and the code of its original has been patched."""
        return REPLACED in self.__dict__ and not constant(_call_of_namesake, type(self)).originals.are_intact()

    def is_left_to_pytorch(self) -> bool:
        """Whether a converted layer must behave as its original, since that is patched or something is watching."""
        return REPLACED in self.__dict__ and (self.is_patched() or not context.may_fuse())

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets a converted layer as it was."""
        if REPLACED not in self.__dict__:
            return self
        original: Any = copy.copy(self)
        original.__class__ = namesake_of(type(self))
        return original


def module_for(layer_class: type) -> type | None:
    """The module of Eaves whose namesake is this very class."""
    subclasses: list[type] = layer_class.__subclasses__()
    ours = (each for each in subclasses if each.__module__.startswith("eaves.nn."))
    return next((each for each in ours if issubclass(each, Namesake)), None)


def namesake_of(module_class: type) -> type:
    return next(base for base in module_class.__mro__ if not issubclass(base, Namesake))


def _call_of_namesake(module_class: type) -> calls.Call:
    return next(
        calls.LAYERS[base] for base in module_class.__mro__ if base in calls.LAYERS and not issubclass(base, Namesake)
    )


def with_epilogue(z: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """`activation(z + residual)`, in PyTorch's own operations."""
    return activation.pytorch.forward(torch, z if residual is None else z + residual, activation.slope)


def traced_call(module: Any, x: Any, **options: Any) -> fx.Proxy | None:
    """A node that calls the module, if torch.fx is tracing a model that holds it. Its checks cannot be traced."""
    if not isinstance(x, fx.Proxy) or not (path := x.tracer.path_of_module(module)):  # type: ignore[attr-defined]
        return None
    given = {name: value for name, value in options.items() if value is not None}
    return x.tracer.create_proxy("call_module", path, (x,), given)
