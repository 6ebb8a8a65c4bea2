"""Changing a module's methods by giving it a subclass of its own class, with the same name.

The module itself holds nothing new, so hooks and references to it stay good, and shallow copies and DataParallel's
replicas run on their own children. A pickle holds the original class and the name of the recipe, and no code.
"""

import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import nn

from eaves.nn.fusion.deferral import Deferral
from eaves.nn.fusion.methods import METHODS, Method
from eaves.nn.fusion.source import Unfusable
from eaves.runtime.pytorch.codegen import define

_RECIPE = "_eaves_recipe"
_APPEARANCE = ("__module__", "__doc__", "__annotations__", "__firstlineno__")
_RECIPES: dict[str, "Recipe"] = {}


@dataclass(frozen=True, eq=False)
class Recipe:
    """One way to derive a class."""

    name: str
    """Stored pickles hold it, so it can never change."""
    methods: Callable[[Any], list[Method]]
    """From a class to its methods that take part in fusion. It raises `Unfusable` if the class will not do."""
    members: dict[str, Any] = field(default_factory=dict)
    """Whatever else the subclass has."""

    def __post_init__(self) -> None:
        _RECIPES[self.name] = self

    def derive(self, original: type[nn.Module]) -> type[nn.Module]:
        """The subclass of `original`. Raises `Unfusable` if there can be none."""
        # Equal modules share a class, so that torch.compile need not compile each anew. Python's own list of
        # subclasses serves as the cache, because it is weak: nothing of a deleted model is kept.
        for subclass in type.__subclasses__(original):
            if recipe_of(subclass) is self and all(each.is_current() for each in vars(subclass)[METHODS].values()):
                return subclass
        _check_subclassing(original)
        namespace = {name: vars(original)[name] for name in _APPEARANCE if name in vars(original)}
        namespace |= {"__qualname__": original.__qualname__, "__reduce_ex__": _reduce, _RECIPE: self, **self.members}
        return type(original.__name__, (original,), namespace | members_for(self.methods(original), original))


def recipe_of(module_class: type) -> Recipe | None:
    return vars(module_class).get(_RECIPE)


def original_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before it was given a derived one."""
    return type(module) if recipe_of(type(module)) is None else type(module).__bases__[0]


def members_for(methods: list[Method], owner: Any) -> dict[str, Any]:
    """The table of methods, and an entry for each of the owner's own. The others are reached only through `super`."""
    own = {method.name: method for method in methods if method.owner is owner}
    inherited = {f"{method.owner.__name__}.{method.name}": method for method in methods if method.owner is not owner}
    for method in own.values():
        method.entry = _entry(method)
    return {METHODS: own | inherited, **{name: method.entry for name, method in own.items()}}


def _entry(method: Method) -> FunctionType:
    """What ordinary code calls. It has the original's signature, and TorchScript compiles the original in its place."""
    original = method.original
    parameters = inspect.signature(original, follow_wrapped=False).parameters.values()
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
    if bare[0].kind is inspect.Parameter.VAR_POSITIONAL:  # A decorator's wrapper need not name `self`.
        bare.insert(0, inspect.Parameter("_eaves_self", inspect.Parameter.POSITIONAL_ONLY))
    own, *others = (f"{each.name}={each.name}" if each.kind is each.KEYWORD_ONLY else str(each) for each in bare)
    source = f"""
def make(_eaves_method, _eaves_start):
    def {method.name}{inspect.Signature(bare)}:
        if not _eaves_method.is_current():
            return _eaves_method.owner.{method.name}({", ".join([own, *others])})
        _eaves = _eaves_start()
        return _eaves.value(_eaves_method.deferring({", ".join([own, "_eaves", *others])}))
    return {method.name}"""
    made = define("make", source, {})(method, Deferral)
    # torch.compile limits the recompilations of each code object, so each entry gets its own. TorchScript reads the
    # source that `__wrapped__` leads to, but looks its names up in the entry's globals.
    code = made.__code__.replace(co_qualname=original.__qualname__)
    entry = FunctionType(code, original.__globals__, method.name, original.__defaults__, made.__closure__)
    entry.__kwdefaults__ = original.__kwdefaults__
    functools.update_wrapper(entry, original)
    return entry


def _check_subclassing(original: type[nn.Module]) -> None:
    """Refuse a class that would notice, or be upset by, having a subclass put in its place."""
    if type(original) not in (type, ABCMeta):
        raise Unfusable(f"{original.__name__} has a metaclass")
    for base in original.__mro__:
        if base not in nn.Module.__mro__ and base.__module__ != "typing":
            for name in ("__new__", "__init_subclass__", "__reduce__", "__reduce_ex__", METHODS):
                if name in vars(base):
                    raise Unfusable(f"{base.__name__} defines {name}")


def _reduce(module: nn.Module, protocol: int) -> Any:
    recipe = recipe_of(type(module))
    if recipe is None:  # Another tool has subclassed ours, and has its own way.
        return object.__reduce_ex__(module, protocol)
    return _new_derived, (original_class(module), recipe.name), module.__getstate__()


def _new_derived(original: type[nn.Module], recipe: str) -> nn.Module:
    """An empty module, for pickle to fill. Stored pickles call this as `eaves.nn._new_derived`."""
    try:
        return object.__new__(_RECIPES[recipe].derive(original))
    except Unfusable:  # The original class may have changed since the module was stored.
        return object.__new__(original)


_new_derived.__module__ = "eaves.nn"
