"""Entries: the functions through which ordinary code reaches rewritten code. Each looks like the one it stands for."""

import functools
import inspect
import threading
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


class _Bypass(threading.local):
    is_on = False


_BYPASS = _Bypass()


def call_without_entries(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call in which each entry on this thread goes straight to the function that it stands for."""
    was_on, _BYPASS.is_on = _BYPASS.is_on, True
    try:
        return function(*args, **kwargs)
    finally:
        _BYPASS.is_on = was_on


def method_entry(owner: Any, name: str, start: Start) -> FunctionType:
    """The entry for a method of `owner`. TorchScript and `inspect` follow its `__wrapped__` to the original."""
    original, callee = getattr(owner, name), f"_eaves_held.{name}"
    inner = wrappers.innermost(original)
    # A patch may bring parameters and defaults of its own, so the entry passes on exactly what it was given.
    entry = _entry(inner, _any_arguments(inner.__code__, callee), callee, owner, start)
    entry.__kwdefaults__ = {"_eaves_second": _ABSENT}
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
    entry = _entry(inner, _parameters(inner.__code__), "_eaves_held", inner, start)
    entry.__defaults__, entry.__kwdefaults__ = inner.__defaults__, inner.__kwdefaults__
    return wrappers.replace_wrapped(function, inner, functools.update_wrapper(entry, inner))


def _entry(original: FunctionType, parameters: "_Parameters", callee: str, held: Any, start: Start) -> FunctionType:
    """A function that hands its arguments and `callee`, an expression of `held`, to `start`."""
    code = original.__code__
    # torch.compile limits the recompilations of each code object, so each entry gets its own. TorchScript reads the
    # source that `__wrapped__` leads to, but looks its names up in the entry's globals.
    own = _template(parameters, callee).replace(co_name=code.co_name, co_qualname=code.co_qualname)
    variables = _Closure(held, start, _BYPASS, _ABSENT, _call_as_rebuilt)
    closure = tuple(CellType(getattr(variables, name.removeprefix("_eaves_"))) for name in own.co_freevars)
    return FunctionType(own, original.__globals__, None, None, closure)


class _Closure(NamedTuple):
    """What the code of an entry can read. There, each name has the prefix `_eaves_`."""

    held: Any
    start: Start
    bypass: _Bypass
    absent: object
    call_as_rebuilt: Callable[..., Any]


class _Parameters(NamedTuple):
    """A function's parameters, and the tuple and dictionary that pass them on, as source code."""

    declared: str
    args: str
    kwargs: str
    prologue: tuple[str, ...] = ()
    """The entry's first statements."""


def _any_arguments(code: CodeType, callee: str) -> _Parameters:
    """The parameters of an entry that takes anything, and that torch.fx can trace in the place of `code`.

    Where the original has parameters that are not positional, torch.fx rebuilds the entry so that its first variables
    are all positional, one for each parameter of the original. Only such a call fills `_eaves_second`.
    """
    parameters = _Parameters("self, /, *args, **kwargs", "(self, *args)", "kwargs")
    others = code.co_kwonlyargcount + (code.co_flags & (_VARARGS | _VARKEYWORDS)).bit_count()
    if not others:
        return parameters
    count = code.co_argcount + others
    spare = [f"_eaves_{position}" for position in range(4, count)]
    variables = ", ".join(["self", "_eaves_second", "args", "kwargs", *spare][:count])
    prologue = (
        *(f"{name}: object" for name in spare),  # An annotation makes a local variable, and costs no time.
        f"if _eaves_second is not _eaves_absent: return _eaves_call_as_rebuilt({callee}, {variables})",
    )
    return parameters._replace(declared="self, /, *args, _eaves_second, **kwargs", prologue=prologue)


def _call_as_rebuilt(function: FunctionType, *args: Any) -> Any:
    """Call a function as torch.fx does, with one positional argument for each of its parameters."""
    flags = function.__code__.co_flags & ~(_VARARGS | _VARKEYWORDS)
    code = function.__code__.replace(co_argcount=len(args), co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=flags)
    return FunctionType(code, function.__globals__, closure=function.__closure__)(*args)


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
    """The bypass lies in the entry itself, because a further Python call in each block shows in a model's time."""
    statements = (
        *parameters.prologue,
        f"if _eaves_bypass.is_on: return {callee}(*{parameters.args}, **{parameters.kwargs})",
        f"return _eaves_start({callee}, {parameters.args}, {parameters.kwargs})",
    )
    lines = [
        f"def make({', '.join(f'_eaves_{name}=None' for name in _Closure._fields)}):",
        f"def entry({parameters.declared}):",
        *(f"    {statement}" for statement in statements),
        "return entry",
    ]
    return define("make", "\n    ".join(lines), {})().__code__
