"""Which methods of a class are rewritten: `forward` and those that it reaches, unless they could notice."""

import ast
import builtins
import dis
import inspect
import re
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from eaves.nn.fusion.classes import Recipe
from eaves.nn.fusion.methods import Method
from eaves.nn.fusion.rewriting import rewrite
from eaves.nn.fusion.source import Unfusable, compile_like, nested_codes, parse

_SEE_THEIR_FRAME = frozenset({"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MANGLED = re.compile(r"__.*(?<!__)")


def rewritten_methods(module_class: Any) -> list[Method]:
    """Raises `Unfusable` if no method can be rewritten."""
    methods, obstacles = [], []
    for owner, name in reachable_methods(module_class):
        try:
            methods.append(rewritten_method(owner, name, module_class))
        except Unfusable as obstacle:
            obstacles.append(obstacle)
    if not methods:
        raise obstacles[0] if obstacles else Unfusable(f"the forward of {module_class.__name__} is no Python function")
    return methods


REWRITE = Recipe("rewrite", rewritten_methods)


def rewritten_method(owner: type | SimpleNamespace, name: str, module_class: type) -> Method:
    function = getattr(owner, name)
    code, title = function.__code__, f"{module_class.__name__}.{name}"
    if (
        hasattr(function, "__wrapped__")
        or code.co_flags & _SUSPENDS
        or code.co_argcount <= len(function.__defaults__ or ())
    ):
        raise Unfusable(f"{title} has a decorator, or is no ordinary method")
    definition = parse(function)
    for node in ast.walk(definition):
        word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None) or ""
        is_builtin_or_private = isinstance(node, ast.Name) or word in ("_getframe", "currentframe")
        if (word in _SEE_THEIR_FRAME and is_builtin_or_private) or _MANGLED.fullmatch(word):
            raise Unfusable(f"{title} uses {word}")
    first = rewrite(definition, function, module_class)
    return Method(owner, name, compile_like(function, definition), first, definition)


class ClassTest(NamedTuple):
    """A method asks for the exact class of some object, and so could see that one was changed."""

    method: str
    among: tuple[type, ...] | None
    """The classes that it compares with, or None if they are not known."""


def class_tests(module_class: type) -> list[ClassTest]:
    tests = []
    for owner, name in reachable_methods(module_class):
        function, title = inspect.unwrap(getattr(owner, name)), f"{module_class.__name__}.{name}"
        if isinstance(function, FunctionType) and _mentions_classes(function):
            try:
                nodes = filter(_uses_class, ast.walk(parse(function)))
                tests += [ClassTest(title, _compared_classes(node, function)) for node in nodes]
            except Unfusable:
                tests.append(ClassTest(title, None))
    return tests


def reachable_methods(module_class: type) -> Iterator[tuple[Any, str]]:
    """Each Python method that `forward` may call, with the class on which it is looked up."""
    pending: list[tuple[Any, str]] = [(module_class, "forward")]
    seen = {nn.Module.forward}
    for owner, name in pending:
        function = inspect.getattr_static(owner, name, None)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        if name != "forward" and str(function.__module__).startswith("torch."):
            continue  # The methods of PyTorch's containers call no children.
        seen.add(function)
        yield owner, name
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        names = dict.fromkeys(word for each in nested_codes(code) for word in each.co_names)
        pending += [(module_class, word) for word in names if not hasattr(nn.Module, word) and word[:2] != "__"]
        if "super" in names:
            pending += [(base, name) for base in module_class.__mro__[1:] if name in vars(base)]


def _mentions_classes(function: FunctionType) -> bool:
    codes = [code for code in nested_codes(function.__code__) if {"type", "__class__"} & {*code.co_names}]
    steps = {
        (each.opname, each.argval)
        for code in codes
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname
    }
    return bool(steps & {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")})


def _uses_class(node: ast.AST) -> bool:
    """Whether a node uses the class of an object for more than its name."""
    only_names_it = isinstance(node, ast.FormattedValue) or getattr(node, "attr", None) in ("__name__", "__qualname__")
    return not only_names_it and any(map(_is_class_of_object, ast.iter_child_nodes(node)))


def _compared_classes(node: ast.AST, function: FunctionType) -> tuple[type, ...] | None:
    def resolve(name: ast.expr) -> Any:
        if isinstance(name, ast.Attribute):
            return inspect.getattr_static(resolve(name.value), name.attr, None)
        is_global = isinstance(name, ast.Name) and name.id in function.__code__.co_names
        return (vars(builtins) | function.__globals__).get(ast.unparse(name)) if is_global else None

    if not isinstance(node, ast.Compare):
        return None
    sides = [side for side in (node.left, *node.comparators) if not _is_class_of_object(side)]
    classes = tuple(resolve(each) for side in sides for each in getattr(side, "elts", [side]))
    return classes if classes and all(isinstance(each, type) for each in classes) else None


def _is_class_of_object(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("type"), [_]) | ast.Attribute(_, "__class__"):
            return True
    return False
