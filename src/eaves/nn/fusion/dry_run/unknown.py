"""The values that only a real call would show, and what can be worked out from the others without running user code."""

import inspect
from collections.abc import Callable
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from torch import Tensor, nn


class Unknown:
    def __bool__(self) -> bool:
        return False


UNKNOWN: Any = Unknown()


class OptionalArgument(Unknown):
    """An argument whose default is None, of the call at which the dry run starts."""

    def __init__(self, condition: str) -> None:
        self.condition = condition
        """The words for a call that passes it, such as "when the model is given labels"."""


class IsGiven(Unknown):
    """The outcome of comparing an optional argument with None."""

    def __init__(self, condition: str, when_true: bool) -> None:
        self.condition, self.when_true = condition, when_true


_PLAIN = (type(None), int, float, str, list, tuple, dict, range, slice, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_HARMLESS_DESCRIPTORS = (FunctionType, staticmethod, classmethod, GetSetDescriptorType, MemberDescriptorType)


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function without effects to plain values."""
    if not all(map(is_plain, operands)):
        return UNKNOWN
    try:
        return function(*operands)
    except Exception:  # The real call would raise too, and what follows does not matter.
        return UNKNOWN


def truth(value: Any) -> bool | None:
    known = bool(value) if isinstance(value, nn.Module) else compute(bool, value)
    return None if known is UNKNOWN else known


def attribute(owner: Any, name: str) -> Any:
    """An attribute that can be read without running a property or another descriptor."""
    if isinstance(owner, (Unknown, Tensor)):
        return UNKNOWN
    found = inspect.getattr_static(type(owner), name, None)
    if hasattr(type(found), "__get__") and not isinstance(found, _HARMLESS_DESCRIPTORS) and not is_plain(owner):
        return UNKNOWN
    try:
        return getattr(owner, name)
    except Exception:
        return UNKNOWN
