"""What an adapter says of an outside library. It imports nothing of that library."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from eaves.nn.adapters.recipes import Recipe
from eaves.nn.fusion.calls import Call


class LibraryLayer(NamedTuple):
    home: str
    """A pattern for the full name of the class. The recipe then looks at its code."""
    recipe: Recipe
    is_listed: bool = True
    """Whether it is of a kind that has a row in `summary`."""

    def is_base_of(self, module_class: type) -> bool:
        return any(re.fullmatch(self.home, f"{base.__module__}.{base.__qualname__}") for base in module_class.__mro__)


FindCall = Callable[[Any], Call | None]
"""From a function that has a known name to the call that it makes, or to None if it is not the one that Eaves knows."""
