"""The rewritten form of a function, which is looked up by the function's code object.

Only code is kept. The function is made anew for each call from the original's globals, defaults and closure, so that it
follows every change to them, and keeps none of them alive.
"""

import ast
import inspect
import re
import weakref
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from eaves.nn.rewrite.source import NotRewritable, compile_like, parse
from eaves.nn.rewrite.syntax import rewrite

_SEE_THEIR_FRAME = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint"})
_FIND_A_FRAME = frozenset({"_getframe", "currentframe"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MANGLED = re.compile(r"__.*(?<!__)")


@dataclass(slots=True)
class Rewritten:
    """What is known of one code object. It has either `code` and `tree`, or an `obstacle`."""

    code: CodeType | None = None
    tree: ast.FunctionDef | None = None
    obstacle: str | None = None
    """Why the function cannot be rewritten, in words for the user."""


# Code objects compare by value, and hashing one takes microseconds, so these hold their ids.
_REWRITTEN: dict[int, Rewritten] = {}
WANTED: set[int] = set()
"""The code in which a fusion may lie: see `want`."""
_BY_VALUE: weakref.WeakKeyDictionary[CodeType, Rewritten] = weakref.WeakKeyDictionary()
"""This serves a copy of a code object that has lost the name of its file, as cloudpickle makes."""


def rewritten(function: FunctionType) -> Rewritten:
    known = _REWRITTEN.get(id(function.__code__))
    if known is None:
        code, known = function.__code__, _rewrite(function)
        known = _REWRITTEN[id(code)] = _BY_VALUE.get(code, known) if known.code is None else known
        if known.code is not None:
            _BY_VALUE[code] = known
        weakref.finalize(code, _REWRITTEN.pop, id(code), None)
    return known


def rewritten_function(function: Any) -> FunctionType | None:
    """A function that also takes an evaluator, by keyword, and may return a lazy value.

    It is None for a function that has a decorator or cannot be rewritten.
    """
    if type(function) is not FunctionType or "__wrapped__" in function.__dict__:
        return None
    code = (_REWRITTEN.get(id(function.__code__)) or rewritten(function)).code
    if code is None:
        return None
    made = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    if function.__kwdefaults__:
        made.__kwdefaults__ = function.__kwdefaults__
    return made


def want(function: FunctionType) -> None:
    """Have evaluators run the rewritten form whenever they meet this function's code, since a fusion lies in it."""
    if id(function.__code__) not in WANTED:
        WANTED.add(id(function.__code__))
        weakref.finalize(function.__code__, WANTED.discard, id(function.__code__))


def _rewrite(function: FunctionType) -> Rewritten:
    try:
        if function.__code__.co_flags & _SUSPENDS:
            raise NotRewritable(f"{function.__qualname__} is a generator or a coroutine")
        definition = parse(function)
        for node in ast.walk(definition):
            word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None) or ""
            sees_its_frame = word in _FIND_A_FRAME or (word in _SEE_THEIR_FRAME and isinstance(node, ast.Name))
            if sees_its_frame or _MANGLED.fullmatch(word):
                raise NotRewritable(f"{function.__qualname__} uses {word}")
    except NotRewritable as obstacle:
        return Rewritten(obstacle=str(obstacle))
    rewrite(definition, function)
    return Rewritten(compile_like(function.__code__, definition), definition)
