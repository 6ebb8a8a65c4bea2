"""What rewritten code calls for Python's own constructs: attributes, operators, iteration and writes.

Those that may run a user's code, or read a tensor, flush the window first.
"""

import operator
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from eaves.nn import internals
from eaves.nn.fusion import calls, saved_inputs
from eaves.nn.fusion.graph import Value
from eaves.nn.fusion.window import Window

_CONTAINERS = (list, tuple, dict, range)
_MODULE_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ITERATE_SEQUENTIAL = nn.Sequential.__iter__
_INERT = (type(None), int, float, str, nn.Module, *_CONTAINERS)
"""Testing, comparing or indexing these computes nothing from a tensor."""
_HAVE_BUILT_IN_METHODS = (Value, Tensor, str, set, *_CONTAINERS)
_METADATA = ("shape", "ndim", "dtype", "device")


class BoundMethod:
    """A method of a tensor, a value or a container. The compiler cannot tell the type of the built-in object."""

    def __init__(self, receiver: Any, name: str) -> None:
        self.receiver, self.name = receiver, name


class Helper:
    """A global function. Unlike one that traced code has made, it is a constant to the compiler, and can be entered."""

    def __init__(self, function: Any) -> None:
        self.function = function


class Constructs(Window):
    _plain_child = staticmethod(internals.plain_child)
    _minds_writes = staticmethod(saved_inputs.are_kept)

    def read(self, value: Any) -> Any:
        if (self.pending or self.notes) and not isinstance(value, _INERT):
            self._before_reading(value)
        return value

    def _before_reading(self, value: Any) -> None:
        if not (type(value) is Tensor and self.may_read()):
            self.flush()

    def metadata(self, owner: Any, name: str) -> Any:
        """An attribute such as `shape` of a variable. In a transformer, a value need not be computed for that."""
        if type(owner) is Value and self.in_transformer:
            if owner.pending is None:
                return self.attribute(owner.tensor, name)
            if owner.pending.is_pure and name != "dtype":
                return self.attribute(owner.pending.x, name)
        return self.attribute(self.unwrap(owner), name)

    def attribute(self, owner: Any, name: str) -> Any:
        if (self.pending or self.notes) and not is_plain_attribute(owner, name):
            self.flush()
        return getattr(owner, name)

    def reflect(self, function: Any, owner: Any, name: str, *default: Any) -> Any:
        """`getattr` or `hasattr`."""
        if (self.pending or self.notes) and not is_plain_attribute(owner, name):
            self.flush()
        return function(owner, name, *default)

    def method(self, owner: Any, name: str) -> Any:
        """An attribute that is about to be called."""
        if isinstance(owner, nn.Module):
            child = self._plain_child(owner, name)
            if child is not None:
                return child
        elif isinstance(owner, _HAVE_BUILT_IN_METHODS):
            return BoundMethod(owner, name)
        elif isinstance(owner, type):  # A method that names its base class calls a function of that class.
            return self.helper(self.attribute(owner, name))
        return self.attribute(owner, name)

    def helper(self, callee: Any) -> Any:
        """A global that is about to be called."""
        return Helper(callee) if isinstance(callee, FunctionType) else callee

    def iterate(self, container: Any, view: str | None = None) -> Any:
        """The items of a container, or of one of its views such as `values`."""
        if view is None and isinstance(container, nn.Sequential) and type(container).__iter__ is _ITERATE_SEQUENTIAL:
            return container  # This case is in nearly every model, and the general test is slow.
        if is_standard_container(container, view):
            return container if view is None else getattr(container, view)()
        self.flush()
        return self._flushing(container if view is None else getattr(container, view)())

    def _flushing(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.flush()

    def unwrap_all(self, arguments: Any) -> Any:
        """`unwrap` for the tuple of `*args` or the dictionary of `**kwargs`."""
        if isinstance(arguments, tuple):
            return tuple(map(self.unwrap, arguments)) if arguments else arguments
        return {name: self.unwrap(each) for name, each in arguments.items()} if arguments else arguments

    def written(self, target: Any) -> Any:
        """An object that is about to be changed in place. Nothing is pending."""
        if self._minds_writes():
            saved_inputs.copy_before_write(target)
        return target

    def operate(self, name: str, left: Any, right: Any) -> Any:
        """A binary operator, by its name in the module `operator`."""
        if isinstance(left, (Value, Tensor)) or isinstance(right, (Value, Tensor)):
            describe = calls.OPERATORS.get(name)
            if describe is not None and (self._is_active or self.is_active()):
                result = self.offer(describe(left, right))
                if result is not None:
                    return result
        left, right = self.read(self.unwrap(left)), self.read(self.unwrap(right))
        if name[0] == "i" and self.in_transformer and isinstance(left, Tensor):
            self.flush()  # The two reads have left pure operations pending.
        return getattr(operator, name)(self.written(left) if name[0] == "i" else left, right)


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading an attribute runs no code of the user's, such as a property, and reads no tensor's values."""
    if not isinstance(owner, nn.Module):
        return isinstance(owner, ModuleType) or (type(owner) is Tensor and name in _METADATA)
    module_class: Any = type(owner)
    found = getattr(module_class, name, None)
    if module_class.__getattribute__ is not object.__getattribute__:
        return False
    if found is not None:
        return isinstance(found, FunctionType) or not hasattr(type(found), "__get__")
    if internals.has_usual_getattr(module_class):
        return True
    # A class's own `__getattr__`, as in `diffusers`, is taken to hand a child on as PyTorch's does.
    return hasattr(module_class, name) or name in owner.__dict__ or name in internals.children_of(owner)


def is_standard_container(container: Any, view: str | None) -> bool:
    """Whether iterating over a container, or over one of its views, runs no code of the user's."""
    name = view or "__iter__"
    for base in (*_MODULE_CONTAINERS, nn.Module, *_CONTAINERS):
        if isinstance(container, base):
            return getattr(type(container), name, None) is getattr(base, name, base)
    return False
