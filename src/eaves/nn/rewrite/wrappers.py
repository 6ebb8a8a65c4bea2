"""Seeing through decorators, and copying them so that they call another function.

A wrapper is anything that names what it calls as `__wrapped__`, as `functools.wraps` does, or a bound method.
"""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from eaves.nn.rewrite.source import NotRewritable


def chain(outer: Any) -> Iterator[Any]:
    """A callable, and then each that it wraps."""
    while outer is not None:
        yield outer
        outer = outer.__func__ if isinstance(outer, MethodType) else getattr(outer, "__dict__", {}).get("__wrapped__")


def innermost(outer: Any) -> Any:
    *_, last = None, *chain(outer)
    return last


def is_made_for_each_subclass(function: Any) -> bool:
    """Whether a wrapper comes from `__init_subclass__`. Such a one may test that it is the one of `type(self)`."""
    return isinstance(function, FunctionType) and ".__init_subclass__.<locals>." in function.__code__.co_qualname


def replace_wrapped(outer: Any, old: Any, new: Any) -> Any:
    """Copies of the wrappers from `outer` down to `old`, which call `new` in its place.

    Raises:
        NotRewritable: A wrapper holds what it calls somewhere else than in its closure or its attributes.
    """
    if outer is old:
        return new
    if isinstance(outer, MethodType):
        return MethodType(replace_wrapped(outer.__func__, old, new), outer.__self__)
    wrapped = outer.__wrapped__
    return copy_calling(outer, replace_wrapped(wrapped, old, new))


def copy_calling(wrapper: Any, callee: Any) -> Any:
    """A copy of one wrapper that calls `callee`. The two share all their other variables."""
    wrapped = wrapper.__wrapped__
    attributes = {name: callee if value is wrapped else value for name, value in vars(wrapper).items()}
    if isinstance(wrapper, FunctionType):
        cells = wrapper.__closure__ or ()
        closure = tuple(CellType(callee) if _holds(cell, wrapped) else cell for cell in cells)
        is_replaced = any(new is not old for new, old in zip(closure, cells, strict=True))
        copy: Any = _with_closure(wrapper, closure)
    else:
        is_written_in_python = isinstance(getattr(type(wrapper), "__call__", None), FunctionType)  # noqa: B004
        is_replaced = is_written_in_python and sum(value is wrapped for value in vars(wrapper).values()) > 1
        copy = object.__new__(type(wrapper)) if is_replaced else None
    if not is_replaced:
        raise NotRewritable(
            f"{getattr(wrapper, '__qualname__', wrapper)} has a decorator that Eaves cannot see through"
        )
    vars(copy).update(attributes)
    return copy


def as_new_outermost(copy: FunctionType, original: FunctionType) -> FunctionType:
    """From a copy of a wrapper that was made for a subclass to one that, like the original, refers to itself."""
    own = CellType()
    made = _with_closure(copy, tuple(own if _holds(cell, original) else cell for cell in copy.__closure__ or ()))
    vars(made).update(vars(copy))
    own.cell_contents = made
    return made


def _with_closure(function: FunctionType, closure: tuple[CellType, ...]) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    copy.__module__, copy.__doc__ = function.__module__, function.__doc__
    return copy


def _holds(cell: CellType, value: Any) -> bool:
    with suppress(ValueError):  # The cell's variable may be unbound.
        return cell.cell_contents is value
    return False
