"""What `convert`, `revert` and `summary` need to know of one kind of module."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn

from eaves.nn.fusion.classes import Recipe, original_class, recipe_of
from eaves.nn.fusion.source import Unfusable
from eaves.nn.inputs import REPLACED


class Adapter(ABC):
    """Changes one kind of module in place, so that it runs on Eaves. It imports nothing of an outside library."""

    is_norm = False
    is_listed = True
    """Whether this kind has a row in `summary`."""
    changes_forward = True
    """Whether it works through the `forward` of the module's class, which one on the instance would hide."""

    @abstractmethod
    def recognizes(self, module: nn.Module) -> bool:
        """Whether the module is of this kind, converted or not."""

    @abstractmethod
    def obstacle(self, module: nn.Module) -> str | None:
        """Why a module that is not converted must be left alone, in words for the user."""

    @abstractmethod
    def is_applied(self, module: nn.Module) -> bool:
        """Whether the module's class runs on Eaves."""

    @abstractmethod
    def apply(self, module: nn.Module) -> None:
        """Convert a module that has no obstacle. It must still copy and pickle."""

    @abstractmethod
    def revert(self, module: nn.Module) -> None:
        """Undo `apply`, if it was done. The module must then pickle without Eaves."""

    def synchronize(self, module: nn.Module, group: Any) -> None:
        """Make a converted module take its batch statistics over a process group, if it has any."""
        return None


class Replacement(Adapter):
    """Turns a module of `torch.nn` into its Eaves namesake, which keeps no state of its own."""

    def __init__(self, theirs: type[nn.Module], ours: type[nn.Module]) -> None:
        self.theirs, self.ours = theirs, ours

    def recognizes(self, module: nn.Module) -> bool:
        return isinstance(module, self.theirs)

    def obstacle(self, module: nn.Module) -> str | None:
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            return "it is lazy, and has not run yet"
        is_subclass = type(module) is not self.theirs
        return f"{type(module).__name__} is a subclass, which may behave differently" if is_subclass else None

    def is_applied(self, module: nn.Module) -> bool:
        return isinstance(module, self.ours)

    def apply(self, module: nn.Module) -> None:
        vars(module)[REPLACED] = True
        module.__class__ = self.ours

    def revert(self, module: nn.Module) -> None:
        if not vars(module).pop(REPLACED, False):
            return
        if type(module) is self.ours:
            module.__class__ = self.theirs
        elif type(module).__bases__ == (self.ours,):  # A parametrization has since given it a class of its own.
            module.__class__ = type(type(module).__name__, (self.theirs,), dict(vars(type(module))))


class Override(Adapter):
    """Overrides the `forward` of an outside library's class, in a subclass with the same name."""

    def __init__(self, home: str, recipe: Recipe, *, is_norm: bool = True, synchronized: Any = None) -> None:
        """`home` is a pattern for the full name of the class. The recipe then looks at its code.

        `synchronized` gives, for a class, its kin whose statistics are over a process group.
        """
        self._home, self._recipe = re.compile(home), recipe
        self._synchronized: Callable[[type], type[nn.Module] | None] | None = synchronized
        self.is_norm = self.is_listed = is_norm

    def recognizes(self, module: nn.Module) -> bool:
        # A patched or overridden forward is still of this kind, and the recipe refuses it.
        bases = original_class(module).__mro__
        return any(self._home.fullmatch(f"{base.__module__}.{base.__qualname__}") for base in bases)

    def obstacle(self, module: nn.Module) -> str | None:
        try:
            self._recipe.derive(original_class(module))
        except Unfusable as obstacle:
            return str(obstacle)
        return None

    def is_applied(self, module: nn.Module) -> bool:
        return recipe_of(type(module)) is self._recipe and self.obstacle(module) is None

    def apply(self, module: nn.Module) -> None:
        module.__class__ = self._recipe.derive(original_class(module))

    def revert(self, module: nn.Module) -> None:
        module.__class__ = original_class(module)

    def synchronize(self, module: nn.Module, group: Any) -> None:
        if self._synchronized is not None and (kin := self._synchronized(original_class(module))) is not None:
            vars(module)["process_group"] = group
            module.__class__ = self._recipe.derive(kin)
