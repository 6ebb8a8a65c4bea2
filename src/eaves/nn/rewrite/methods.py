"""Which methods of a class one of its methods may call, judged by the names in their code."""

import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from eaves.nn.rewrite import wrappers
from eaves.nn.rewrite.source import names_in

REWRITTEN_OF_PYTORCH = (nn.Sequential.forward, nn.LayerNorm.forward)
"""The first calls other layers. A subclass of the second calls it between two permutations, as ConvNeXt's does."""


class Method(NamedTuple):
    owner: type
    """The class on which it is looked up: the module's own, or a base where `super` leads to it."""
    name: str
    function: Any
    """The function under any decorators."""


def reachable_methods(module_class: type, starts: Iterable[str] = ("forward",)) -> Iterator[Method]:
    """The Python methods with these names, and each that they may call."""
    pending = [(module_class, name) for name in starts]
    seen = {nn.Module.forward}
    for owner, name in pending:
        outer = inspect.getattr_static(owner, name, None)
        function = wrappers.innermost(outer) if isinstance(outer, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen:
            continue
        if is_of_pytorch(function) and function not in REWRITTEN_OF_PYTORCH:
            continue
        seen.add(function)
        yield Method(owner, name, function)
        names = names_in(function.__code__)
        pending += [(module_class, word) for word in names if not hasattr(nn.Module, word) and word[:2] != "__"]
        if "super" in names:
            pending += [(base, name) for base in module_class.__mro__[1:] if name in vars(base)]


def forward_of(module_class: type) -> Any:
    """The `forward` of a class. That of a TorchScript module cannot be read from the class, and gives None."""
    return getattr(module_class, "forward", None)


def is_of_pytorch(function: FunctionType) -> bool:
    """A wrapper copies the name of the module of what it wraps, but keeps its own globals."""
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def own_methods(module_class: type) -> dict[str, FunctionType]:
    """The methods that were written for this model, as opposed to those of a library's base classes.

    They are those from the files of the class and of its bases that define `forward`, under any decorators.
    """
    homes = {base.__module__ for base in module_class.__mro__ if base is module_class or "forward" in vars(base)}
    found: dict[str, Any] = {}
    for base in reversed(module_class.__mro__):
        if base.__module__ in homes and not base.__module__.startswith(("torch.", "eaves.nn.")):
            found |= {name: wrappers.innermost(each) for name, each in vars(base).items() if type(each) is FunctionType}
    are_inherited = {name for name in found if name != "forward" and (hasattr(nn.Module, name) or name[:2] == "__")}
    return {name: each for name, each in found.items() if type(each) is FunctionType and name not in are_inherited}
