"""From a function to the syntax tree that it was compiled from, and from a changed tree back to code."""

import __future__

import ast
import copy
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType


class NotRewritable(Exception):
    """A function or class cannot be rewritten faithfully. The message says why, to the reader of `summary`."""


def parse(function: FunctionType) -> ast.FunctionDef:
    """The function's definition. The file may have changed since, so it counts only if it compiles to the same code."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text and "-c" in sys.orig_argv[:-1]:
        text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    flags = _future_flags(code)
    try:
        tree, whole_file = _compiled(text, flags)
    except (SyntaxError, ValueError):
        tree, whole_file = _compiled("", flags)
    for statement in tree.body:
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            for node in ast.walk(statement):
                is_candidate = isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno
                # A notebook compiles each statement alone, which gives other bytecode.
                if is_candidate and (code in whole_file or code in _codes_of([statement], flags)):
                    assert isinstance(node, ast.FunctionDef)
                    return copy.deepcopy(node)
    raise NotRewritable(f"the source of {function.__qualname__} is not available")


def compile_like(original: CodeType, definition: ast.FunctionDef) -> CodeType:
    """Compile `definition` with the names and free variables of `original`. Tracebacks show the original lines."""
    scope = ast.parse(f"def scope({', '.join(original.co_freevars)}): pass")
    (outer,) = scope.body
    assert isinstance(outer, ast.FunctionDef)
    # Under its own name, the function would hide a global of that name.
    definition.name, outer.body = "_eaves_function", [definition]
    if original.co_freevars:  # Declaring them all lets the new code take the original's closure as it is.
        definition.body.insert(0, ast.copy_location(ast.Nonlocal(list(original.co_freevars)), definition))
    tree, flags = ast.fix_missing_locations(scope), _future_flags(original)
    codes = nested_codes(compile(tree, original.co_filename, "exec", flags, dont_inherit=True))
    code = next(each for each in codes if each.co_name == definition.name)
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of all the functions, classes and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def names_in(code: CodeType) -> dict[str, None]:
    """The globals and attributes that a function's code mentions, in order."""
    return dict.fromkeys(name for each in nested_codes(code) for name in each.co_names)


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


@lru_cache(maxsize=16)
def _compiled(text: str, flags: int) -> tuple[ast.Module, list[CodeType]]:
    tree = ast.parse(text)
    return tree, _codes_of(tree.body, flags)


def _codes_of(statements: list[ast.stmt], flags: int) -> list[CodeType]:
    return list(nested_codes(compile(ast.Module(statements, []), "<source>", "exec", flags, dont_inherit=True)))


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
