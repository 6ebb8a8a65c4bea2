"""What a trace cannot see, found by looking at code and classes before anything runs."""

import dis
import functools
import types
from abc import ABCMeta
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


class Unfusable(Exception):
    """A forward cannot be replayed faithfully. The message says why, to the reader of the report."""


_HIDDEN_EFFECTS = {
    "STORE_ATTR": "sets an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a `with` or `try` statement",
}
_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)


def is_constant(value: Any) -> bool:
    """Whether nothing but an assignment can change the value."""
    return type(value) in _CONSTANT_TYPES or (type(value) is tuple and all(map(is_constant, value)))


def vet_function(function: Any) -> None:
    """Refuse a function that reaches state other than through its arguments and its globals."""
    if not isinstance(function, types.FunctionType):
        raise Unfusable(f"a {type(function).__name__} stands in for a method")
    code = function.__code__
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if set(code.co_freevars) - {"__class__"}:
        raise Unfusable(f"{function.__name__} is a closure, or has a decorator")
    if not is_constant(defaults):
        raise Unfusable(f"{function.__name__} has a default that can change")
    if effect := _hidden_effect(code):
        raise Unfusable(f"{function.__name__} {effect}")


def vet_block_class(block_class: type[nn.Module]) -> None:
    """Refuse a class that would notice, or be upset by, having a subclass put in its place."""
    if type(block_class) not in (type, ABCMeta):
        raise Unfusable("its class has a metaclass")
    vet_methods(block_class, "__new__", "__init_subclass__", "__reduce__", "__reduce_ex__")


def vet_methods(module_class: type[nn.Module], *names: str) -> None:
    """Refuse a class that overrides one of the named methods, or how attributes are found."""
    for base in module_class.__mro__:
        if base not in nn.Module.__mro__:
            for name in (*names, "__getattr__", "__getattribute__"):
                if name in vars(base):
                    raise Unfusable(f"{base.__name__} defines {name}")


@functools.cache
def tests_a_variable_for_none(code: types.CodeType) -> bool:
    """`value is None` asks nothing of the value, so a traced one always answers no."""
    return any(against_none for against_none in _identity_tests(code))


@functools.cache
def _hidden_effect(code: types.CodeType) -> str | None:
    for instruction in _instructions(code):
        if instruction.opname in _HIDDEN_EFFECTS:
            return _HIDDEN_EFFECTS[instruction.opname]
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval.startswith("__"):
            return f"reads {instruction.argval}"
    return None if all(_identity_tests(code)) else "compares objects with `is`"


def _identity_tests(code: types.CodeType) -> Iterator[bool]:
    """For each `is`, other than between an attribute and a literal, whether it compares with None."""
    instructions = list(_instructions(code))
    for position, test in enumerate(instructions):
        previous = instructions[position - 1]
        if test.opname.endswith(("_IF_NONE", "_IF_NOT_NONE")):
            if previous.opname != "LOAD_ATTR" or test.is_jump_target:
                yield True
        elif test.opname == "IS_OP":
            if previous.opname != "LOAD_CONST" or test.is_jump_target:
                yield False
            elif instructions[position - 2].opname != "LOAD_ATTR" or previous.is_jump_target:
                yield previous.argval is None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # A lambda, a comprehension or an inner function.
            yield from _instructions(constant)
