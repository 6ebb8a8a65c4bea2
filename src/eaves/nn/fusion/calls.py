"""The layers, functions and operators that stand for operations. The files in `operations/` fill these tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.nn import originals
from eaves.nn.fusion.graph import Operation
from eaves.nn.originals import Originals

Describe = Callable[..., Any]
"""From the arguments of a call to its operation, or to None for settings that no operation has. It has no effects.

For a call that does nothing, such as dropout in inference, it gives the operand itself.
"""


@dataclass(frozen=True, slots=True)
class Call:
    """One kind of call. For a layer, `describe` takes the module and then the arguments of its `forward`."""

    describe: Describe
    originals: Originals
    """The code that `describe` stands for. A call is made as it is unless that is intact."""
    operands: int = 1
    """How many of the first arguments become operands, and so may be values."""
    children: tuple[str, ...] = ()
    """The children that a layer applies to the result in turn, where it has them."""
    function: Any = None
    """The function that this describes, if it is one."""
    keyword: str = "input"
    """The name under which the first operand may be passed."""
    is_of_pytorch: bool = False
    """Whether the original call runs nothing but PyTorch's own code."""


LAYERS: dict[type, Call] = {}
"""These are exact classes, since a subclass may compute something else."""
FUNCTIONS: dict[str, list[Call]] = {}
TENSOR_METHODS: dict[str, Call] = {}
OPERATORS: dict[str, Callable[[Any, Any], Operation]] = {}
"""These have their names in the module `operator`."""
LAYERS_AS_FUNCTIONS: list[tuple[type, Any]] = []
"""The layers that the compiler does not build as modules, each with the function that takes the same keywords."""

KINDS: list[Callable[[Any], bool]] = []
"""Each tells whether a module is of a kind that Eaves has, and so has a row in `summary` and keeps its class."""
KERNEL_NAMES: set[str] = set()
"""Code that mentions one of these names may call a function that Eaves has kernels for."""


def layer(module_class: type, describe: Describe, function: str | None = None, *methods: str) -> None:
    """Register a class of `torch.nn`, whose `forward` calls these `methods` and this function of `functional`."""
    LAYERS[module_class] = Call(describe, originals.of_layer(module_class, function, *methods), is_of_pytorch=True)


def namesake(module_class: type, describe: Describe) -> None:
    """Register a module of `eaves.nn`. Its last base, the class of PyTorch, must be registered."""
    theirs = LAYERS[module_class.__bases__[-1]].originals
    LAYERS[module_class] = Call(describe, Originals((module_class, "forward"), of_pytorch=False) + theirs)


def function(owner: Any, name: str, describe: Describe, operands: int = 1) -> None:
    """Register a function of `torch` or `torch.nn.functional`, or a method of `Tensor`."""
    code = originals.of_function(name) if owner is functional else Originals((owner, name))
    if owner is Tensor:
        TENSOR_METHODS[name] = Call(describe, code, operands)
    elif originals.is_original(owner, name):
        assert owner is functional or owner is torch
        FUNCTIONS.setdefault(name, []).append(Call(describe, code, operands, function=getattr(owner, name)))


def own_function(function: Callable[..., Any], describe: Describe) -> None:
    """Register a function of Eaves that replay puts into a traced graph."""
    FUNCTIONS.setdefault(function.__name__, []).append(Call(describe, Originals(), function=function))


def kind(name: str, *classes: type) -> None:
    """Say that Eaves has kernels for the function of this name, and for these modules and their subclasses."""
    KINDS.append(lambda module: isinstance(module, classes))
    KERNEL_NAMES.update([name], [each.__name__ for each in classes if not hasattr(each, "reset_parameters")])
