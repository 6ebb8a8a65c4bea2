"""Finds the methods that test the exact class of an object, and so could tell that a block's was changed."""

import ast
import builtins
import dis
import inspect
from types import FunctionType
from typing import Any, NamedTuple

from eaves.nn.rewrite.methods import reachable_methods
from eaves.nn.rewrite.source import NotRewritable, nested_codes, parse


class ClassTest(NamedTuple):
    method: str
    among: tuple[type, ...] | None
    """The classes that the method compares with, or None if they are not known."""


def class_tests(module_class: type) -> list[ClassTest]:
    tests = []
    for method in reachable_methods(module_class):
        function, title = method.function, f"{module_class.__name__}.{method.name}"
        if _mentions_classes(function):
            try:
                nodes = filter(_uses_class, ast.walk(parse(function)))
                tests += [ClassTest(title, _compared_classes(node, function)) for node in nodes]
            except NotRewritable:
                tests.append(ClassTest(title, None))
    return tests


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
