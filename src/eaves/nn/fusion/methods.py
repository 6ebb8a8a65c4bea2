"""The record of a rewritten method, and the table of them that a derived class holds."""

from collections.abc import Callable
from types import MethodType
from typing import Any

METHODS = "_eaves_methods"
"""The attribute in which a derived class lists its `Method`s by name."""


class Method:
    """A method of `owner`, and the form of it that takes a `Deferral` after `self` and may return a `Deferred`."""

    entry: Any = None
    """What the derived class has in the method's place."""

    def __init__(self, owner: Any, name: str, deferring: Callable[..., Any], first: str | None, tree: Any = None):
        self.owner, self.name, self.original, self.deferring = owner, name, getattr(owner, name), deferring
        self.first = first
        """The name of the first parameter, if that may be passed a `Deferred`."""
        self.tree = tree
        """The definition of `deferring`, unless it was written by hand."""

    def is_current(self) -> bool:
        return getattr(self.owner, self.name) is self.original


def find_method(methods: dict[str, Method], bound: MethodType) -> Method | None:
    for method in methods.values():
        if bound.__func__ is method.original or (bound.__func__ is method.entry and method.is_current()):
            return method
    return None
