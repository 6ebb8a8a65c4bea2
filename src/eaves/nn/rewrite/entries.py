"""Entries: the functions through which ordinary code reaches rewritten code. Each looks like the one it stands for."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from eaves.nn.rewrite import functions, wrappers
from eaves.runtime.pytorch.codegen import define

Start = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""From a function and its arguments to its result. It runs the rewritten form under a new evaluator, if it can."""

_TARGET = "_eaves_target"
_ABSENT = object()
_VARARGS, _VARKEYWORDS = inspect.CO_VARARGS, inspect.CO_VARKEYWORDS


class Target(NamedTuple):
    """The method that an entry stands for. It is looked up at each call, since users patch classes."""

    owner: Any
    name: str
    entry_code: CodeType
    """`functools.wraps` copies this record to an entry's wrappers, and the code tells them from the entry."""


def method_entry(owner: Any, name: str, start: Start) -> FunctionType:
    """The entry for a method of `owner`. TorchScript and `inspect` follow its `__wrapped__` to the original."""
    original = getattr(owner, name)
    inner = wrappers.innermost(original)
    code = inner.__code__
    # A patch may bring parameters and defaults of its own, so the entry passes on exactly what it was given.
    if original is inner and (code.co_kwonlyargcount or code.co_flags & (_VARARGS | _VARKEYWORDS)):
        # torch.fx rebuilds a function that has such parameters, and needs them as the original has them.
        entry = _entry(inner, _parameters(code), f"_eaves_function.{name}", owner, _without_defaults(inner, start))
        entry.__defaults__ = tuple(_ABSENT for _ in inner.__defaults__ or ())
        entry.__kwdefaults__ = dict.fromkeys(inner.__kwdefaults__ or (), _ABSENT)
    else:
        entry = _entry(inner, _ANY_ARGUMENTS, f"_eaves_function.{name}", owner, start)
    functools.update_wrapper(entry, original)
    vars(entry)[_TARGET] = Target(owner, name, entry.__code__)
    functions.want(entry)
    return entry


def target_of(function: Any) -> Target | None:
    """What a function stands for, if it is a method's entry."""
    target = function.__dict__.get(_TARGET) if type(function) is FunctionType else None
    return target if target is not None and target.entry_code is function.__code__ else None


def redecorated(function: Any, start: Start) -> Any:
    """Copies of a decorated function's wrappers, round an entry. Raises `NotRewritable` if one cannot be copied."""
    inner = wrappers.innermost(function)
    # Decorators read the names of the parameters from the code.
    entry = _entry(inner, _parameters(inner.__code__), "_eaves_function", inner, start)
    entry.__defaults__, entry.__kwdefaults__ = inner.__defaults__, inner.__kwdefaults__
    return wrappers.replace_wrapped(function, inner, functools.update_wrapper(entry, inner))


def _entry(original: FunctionType, parameters: "_Parameters", callee: str, held: Any, start: Start) -> FunctionType:
    """A function that hands its arguments and `callee`, an expression of `held`, to `start`."""
    code = original.__code__
    # torch.compile limits the recompilations of each code object, so each entry gets its own. TorchScript reads the
    # source that `__wrapped__` leads to, but looks its names up in the entry's globals.
    own = _template(parameters, callee).replace(co_name=code.co_name, co_qualname=code.co_qualname)
    return FunctionType(own, original.__globals__, None, None, (CellType(held), CellType(start)))


def _without_defaults(original: FunctionType, start: Start) -> Start:
    """`start` for an entry whose defaults are `_ABSENT`. The arguments after an absent one came by keyword."""
    names = original.__code__.co_varnames[: original.__code__.co_argcount]

    def start_with_given(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for count, each in enumerate(args):
            if each is _ABSENT:
                args, kwargs = args[:count], dict(zip(names[count:], args[count:], strict=False)) | kwargs
                break
        return start(function, args, {name: each for name, each in kwargs.items() if each is not _ABSENT})

    return start_with_given


class _Parameters(NamedTuple):
    """A function's parameters, and the tuple and dictionary that pass them on, as source code."""

    declared: str
    args: str
    kwargs: str


_ANY_ARGUMENTS = _Parameters("self, /, *args, **kwargs", "(self, *args)", "kwargs")


def _parameters(code: CodeType) -> _Parameters:
    """They are read from the code, since `inspect.signature` would evaluate their annotations, which can fail."""
    names = iter(code.co_varnames)
    positional, named = ([next(names) for _ in range(count)] for count in (code.co_argcount, code.co_kwonlyargcount))
    more = [f"*{next(names)}"] if code.co_flags & _VARARGS else []
    more_named = [f"**{next(names)}"] if code.co_flags & _VARKEYWORDS else []
    declared = [*positional, *(more or (["*"] if named else [])), *named, *more_named]
    if code.co_posonlyargcount:
        declared.insert(code.co_posonlyargcount, "/")
    args, kwargs = [*positional, *more], [*(f"{name!r}: {name}" for name in named), *more_named]
    return _Parameters(", ".join(declared), f"({''.join(f'{each}, ' for each in args)})", f"{{{', '.join(kwargs)}}}")


@functools.cache
def _template(parameters: _Parameters, callee: str) -> CodeType:
    source = f"""
def make(_eaves_function, _eaves_start):
    def entry({parameters.declared}):
        return _eaves_start({callee}, {parameters.args}, {parameters.kwargs})
    return entry"""
    return define("make", source, {})(None, None).__code__
