"""Finds the code that may call a function for which Eaves has kernels, by the names that it mentions."""

from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from eaves.nn.fusion import callees, calls
from eaves.nn.rewrite import wrappers
from eaves.nn.rewrite.methods import forward_of
from eaves.nn.rewrite.source import names_in

_DEEPEST = 4
"""A mixer of `transformers` reaches its convolution through this many functions."""


class Helpers:
    """A search that remembers what it has found."""

    def __init__(self) -> None:
        self._paths: dict[tuple[FunctionType, int], frozenset[FunctionType]] = {}

    def on_paths_from(self, function: FunctionType, depth: int = _DEEPEST) -> frozenset[FunctionType]:
        """The function and the global functions through which it may reach a kernel, or nothing if it cannot."""
        if (function, depth) not in self._paths:
            found: set[FunctionType] = set()
            reaches = not calls.KERNEL_NAMES.isdisjoint(names_in(function.__code__))
            for helper in _functions_mentioned(function) if depth else ():
                if callees.function_call(helper) is not None:
                    reaches = True
                elif _package(inner := wrappers.innermost(helper)) not in callees.LIBRARIES:
                    found |= self.on_paths_from(inner, depth - 1)
            self._paths[function, depth] = frozenset([function, *found] if reaches or found else [])
        return self._paths[function, depth]


def _functions_mentioned(function: FunctionType) -> Iterator[FunctionType]:
    """A global that is a module stands for its `forward`. The package `kernels` wraps functions in such."""
    names = names_in(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for namespace in [
        each for each in values if isinstance(each, ModuleType) and _package(each) not in callees.LIBRARIES
    ]:
        values += [vars(namespace)[name] for name in names if name in vars(namespace)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell's variable may be unbound.
            values.append(cell.cell_contents)
    for value in values:
        value = forward_of(type(value)) if isinstance(value, nn.Module) else value
        if type(value) is FunctionType and type(wrappers.innermost(value)) is FunctionType:
            yield value


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else value.__globals__.get("__name__")
    return str(name).partition(".")[0]
