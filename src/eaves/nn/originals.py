"""Tells whether PyTorch's own code for a layer is still in place. Where a user has patched it, Eaves must call it."""

from operator import attrgetter, is_
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from eaves.nn.rewrite.methods import is_of_pytorch

_PATCHED = object()
"""This stands for an original that had been replaced before Eaves was imported. No attribute is ever this."""
_NONES = (None,) * 32
_code_of = attrgetter("__code__")


class Originals:
    """The methods and functions that one kind of call passes through."""

    def __init__(self, *places: tuple[Any, str], of_pytorch: bool = True) -> None:
        """Each place is a class or a module and a name. Those `of_pytorch` are checked for patches made before now."""
        self._owners, self._names = tuple(owner for owner, _ in places), tuple(name for _, name in places)
        self._originals = tuple(_original(owner, name, of_pytorch) for owner, name in places)
        self._functions = tuple(each for each in self._originals if not of_pytorch and hasattr(each, "__code__"))
        self._codes = tuple(map(_code_of, self._functions))

    def __add__(self, other: "Originals") -> "Originals":
        both = Originals()
        vars(both).update({name: own + vars(other)[name] for name, own in vars(self).items()})
        return both

    def are_intact(self) -> bool:
        """Each block of a model asks this for each kind of layer, so built-in functions make the loops."""
        if not all(map(is_, map(getattr, self._owners, self._names, _NONES), self._originals)):
            return False
        # Reloading a library's module can swap the code of its functions.
        return not self._codes or is_dynamo_compiling() or all(map(is_, map(_code_of, self._functions), self._codes))


def of_function(name: str) -> Originals:
    """For a function of `torch.nn.functional`."""
    return Originals(*_function_places(name))


def of_layer(layer: type, function: str | None = None, *methods: str) -> Originals:
    """For a class of `torch.nn`, whose `forward` calls these `methods` and this function of `torch.nn.functional`."""
    return Originals(
        *[(layer, name) for name in ("forward", *methods)], *(_function_places(function) if function else ())
    )


def is_original(owner: Any, name: str) -> bool:
    """Whether an attribute of one of PyTorch's classes or modules is what PyTorch put there."""
    value = getattr(owner, name, None)
    if isinstance(value, FunctionType):
        classes = [each.__name__ for each in owner.__mro__] if isinstance(owner, type) else None
        is_from_here = classes is None or value.__qualname__.partition(".")[0] in classes
        return is_from_here and value.__name__ == name and is_of_pytorch(value) and not hasattr(value, "__wrapped__")
    return isinstance(value, (BuiltinFunctionType, type(torch.Tensor.relu))) and value.__name__ == name


def _function_places(name: str) -> list[tuple[Any, str]]:
    """Most functions that are written in Python call a built-in one of the same name."""
    builtin = getattr(torch, name, None)
    calls_builtin = builtin is not None and builtin is not getattr(functional, name)
    return [(functional, name), *([(torch, name)] if calls_builtin else [])]


def _original(owner: Any, name: str, of_pytorch: bool) -> Any:
    return getattr(owner, name, None) if not of_pytorch or is_original(owner, name) else _PATCHED
