"""Gives a block entries into rewritten code, through a subclass of its own class that has the same name.

The block itself holds nothing new, so hooks and references to it stay good, and shallow copies and DataParallel's
replicas run on their own children.
"""

import sys
from abc import ABCMeta
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch import nn

from eaves.nn.rewrite import wrappers
from eaves.nn.rewrite.entries import Start, method_entry
from eaves.nn.rewrite.source import NotRewritable

_METHODS = "_eaves_methods"
"""The attribute in which a derived class holds the original of each method that it has an entry for."""
_MEMBERS = "_eaves_members"
_APPEARANCE = ("__module__", "__doc__", "__annotations__", "__firstlineno__")


def derive(original: type, names: Collection[str], start: Start, members: dict[str, Any]) -> type:
    """The subclass of `original` with an entry for each of these methods, and with `members`.

    Raises:
        NotRewritable: The class would behave differently if a subclass took its place.
    """
    methods = {name: getattr(original, name) for name in names}
    # Equal blocks share a class, so that torch.compile need not compile each anew. Python's own list of subclasses
    # serves as the cache, because it is weak: nothing of a deleted model is kept.
    subclasses: list[type] = type.__subclasses__(original)
    for subclass in subclasses:
        own = vars(subclass)
        if own.get(_METHODS) == methods and own.get(_MEMBERS) == members:
            return subclass
    check_derivable(original)
    namespace = {name: vars(original)[name] for name in _APPEARANCE if name in vars(original)}
    # Dynamo cannot look methods up in a class that is marked `allow_in_graph`, as the blocks of `diffusers` are. An
    # empty subclass has the same methods, later patches included, and lacks the mark.
    owner = _new_class(original, (original,), {})
    for name, method in methods.items():
        namespace[name] = method_entry(owner, name, start)
        if wrappers.is_made_for_each_subclass(method):
            namespace[name] = wrappers.as_new_outermost(wrappers.copy_calling(method, namespace[name]), method)
    return _new_class(original, (original,), {**namespace, **members, _METHODS: methods, _MEMBERS: members})


def check_derivable(original: type) -> None:
    """Raise `NotRewritable` for a class whose subclasses Eaves could not make or pickle faithfully."""
    if type(original) not in (type, ABCMeta):
        raise NotRewritable(f"{original.__name__} has a metaclass")
    for base in original.__mro__[:-1]:
        for name in ("__reduce__", "__reduce_ex__"):
            if name in vars(base):
                raise NotRewritable(f"{base.__name__} defines {name}")
        if vars(base).get("__slots__"):
            raise NotRewritable(f"{base.__name__} defines __slots__")


def entry_names(module_class: type) -> tuple[str, ...]:
    """The methods of a class that are entries. There are none unless it is derived, or a tool has subclassed such."""
    return tuple(getattr(module_class, _METHODS, ()))


def is_derived(module_class: type) -> bool:
    return _METHODS in vars(module_class)


def written_class(module_class: type) -> type:
    """The class that a module had before Eaves or one of PyTorch's tools gave it a subclass."""
    while is_derived(module_class) or _is_made_by_a_tool(module_class):
        module_class = module_class.__bases__[-1]
    return module_class


def replace_base(module: nn.Module, old: type, new: type) -> None:
    """Put `new` in the place of `old`, which is the module's class or one of its bases.

    `fully_shard` and parametrizations give a module a subclass, and need theirs to stay the outermost. Accelerate keeps
    bound methods in the module's attributes, which must lead to the methods of `new` from now on.
    """
    changes = [(getattr(old, name), getattr(new, name)) for name in {"forward", *entry_names(old), *entry_names(new)}]
    module.__class__ = _with_base(type(module), old, new, changes)
    vars(module).update(_redirected(vars(module), changes))


def _with_base(module_class: type, old: type, new: type, changes: list[tuple[Any, Any]]) -> Any:
    if module_class is old or not issubclass(module_class, old):
        return new if module_class is old else module_class
    namespace = {name: each for name, each in vars(module_class).items() if name not in ("__dict__", "__weakref__")}
    bases = tuple(_with_base(base, old, new, changes) for base in module_class.__bases__)
    return _new_class(module_class, bases, namespace | _redirected(namespace, changes))


def _redirected(attributes: dict[str, Any], changes: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Copies of those attributes that wrap the first function of a change, which wrap its second."""
    found = {}
    for name, value in attributes.items():
        wrapped = list(wrappers.chain(value)) if callable(value) and not isinstance(value, (nn.Module, type)) else []
        for old, new in changes:
            if any(each is old for each in wrapped):
                with suppress(NotRewritable):  # Such a wrapper goes on calling what it did, which is still right.
                    copy = wrappers.replace_wrapped(value, old, new)
                    is_outermost = value is not old and wrappers.is_made_for_each_subclass(value)
                    found[name] = wrappers.as_new_outermost(copy, value) if is_outermost else copy
    return found


def _new_class(like: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """A class with the name of `like`. It gets its bases afterwards, so that no `__init_subclass__` registers it."""
    made = type(like)(like.__name__, (nn.Module,), {**namespace, "__qualname__": like.__qualname__})
    made.__bases__ = bases
    return made


def _is_made_by_a_tool(module_class: type) -> bool:
    """Whether PyTorch made a class at run time, and named it after its base. An abstract base makes its home `abc`."""
    home, name = module_class.__module__, module_class.__name__
    is_importable = getattr(sys.modules.get(home), name, None) is module_class
    is_of_pytorch = home.startswith("torch.") or home == "abc"
    return is_of_pytorch and not is_importable and name.endswith(module_class.__bases__[-1].__name__)
