"""Notices when a method of a model is patched or edited. Dynamo assumes that methods never change."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

from torch import nn

_code_of = attrgetter("__code__")


class CodeGuard:
    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._instances = [vars(each) for each in self.modules]
        classes = dict.fromkeys(cls for each in self.modules for cls in type(each).__mro__[:-1])
        self._members = [vars(cls).values() for cls in classes]
        self._functions = [each for each in chain.from_iterable(self._members) if isinstance(each, FunctionType)]
        self._codes = list(map(_code_of, self._functions))
        self._methods = self._current_methods()
        self._contents, self._attribute_count = self._current_contents()

    def holds(self) -> bool:
        if list(map(_code_of, self._functions)) != self._codes:
            return False
        # This runs at every call, so it first asks the cheaper question whether anything at all has been assigned.
        contents, attribute_count = self._current_contents()
        if attribute_count == self._attribute_count and _are_same(contents, self._contents):
            return True
        if not _are_same(self._current_methods(), self._methods):
            return False
        self._contents, self._attribute_count = contents, attribute_count
        return True

    def _current_contents(self) -> tuple[list[Any], int]:
        return list(chain.from_iterable(self._members)), sum(map(len, self._instances))

    def _current_methods(self) -> list[Any]:
        """The methods and properties of the classes, and whatever an instance has put in the place of one."""
        of_classes = (each for each in chain.from_iterable(self._members) if callable(each) or hasattr(each, "__get__"))
        of_instances = (
            value
            for module in self.modules
            for name, value in vars(module).items()
            if callable(value) and callable(getattr(type(module), name, None))
        )
        return [*of_classes, *of_instances]


def _are_same(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(map(is_, found, expected))
