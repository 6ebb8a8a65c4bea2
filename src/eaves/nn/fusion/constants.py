"""Look-ups that torch.compile makes once, while it traces, since it could not follow them or guard their tables."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from eaves.runtime.pytorch.private import modes

Result = TypeVar("Result")

_RESULTS = SimpleNamespace()
"""The compiler takes only simple constants from a function, but follows any attribute of a global."""


def constant(function: Callable[[Any], Result], key: Any) -> Result:
    """`function(key)`, for a key that is a class, a function or None."""
    return getattr(_RESULTS, _store(function, key)) if is_dynamo_compiling() else function(key)


@modes.constant_under_compile
def _store(function: Callable[[Any], Any], key: Any) -> str:
    result = function(key)
    name = f"result_{id(result)}"
    setattr(_RESULTS, name, result)
    return name
