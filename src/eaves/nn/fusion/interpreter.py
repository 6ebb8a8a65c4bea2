"""Follows a rewritten method without running it. It reads attributes, and calls nothing but the deferral's methods.

A value that only a real call would show is `UNKNOWN`. Where a branch depends on one, both arms are followed.
"""

import ast
import builtins
import operator
from collections.abc import Callable
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from eaves.nn.fusion.deferral import Deferral
from eaves.nn.fusion.deferred import Deferred
from eaves.nn.fusion.rewriting import STATE


class _Unknown:
    pass


UNKNOWN: Any = _Unknown()

_LONGEST_LOOP = 1000
_PLAIN = (type(None), int, float, str, list, tuple, dict, range, slice, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt},
    **{ast.GtE: operator.ge, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
    **{ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    ast.USub: operator.neg,
}


class _Exit(NamedTuple):
    """How a block was left before its end."""

    statement: type
    value: Any = UNKNOWN


class _State(NamedTuple):
    variables: dict[str, Any]
    pending: Deferred | None
    fields: dict[Deferred, dict[str, Any]]


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a function without effects to plain values."""
    if not all(isinstance(operand, _PLAIN) for operand in operands):
        return UNKNOWN
    try:
        return function(*operands)
    except Exception:  # The real call would raise too, and what follows does not matter.
        return UNKNOWN


def truth(value: Any) -> bool | None:
    known = bool(value) if isinstance(value, nn.Module) else compute(bool, value)
    return None if known is UNKNOWN else known


class Interpreter:
    """One call of a rewritten method, whose parameters are in `variables`."""

    def __init__(self, function: FunctionType, variables: dict[str, Any]) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._outer = {name: attribute(cell, "cell_contents") for name, cell in cells}
        self._function, self._variables = function, variables
        self._deferral: Deferral = variables[STATE]

    def result(self, definition: ast.FunctionDef) -> Any:
        left = self._block(definition.body)
        return None if left is None else left.value

    def _block(self, statements: list[ast.stmt]) -> _Exit | None:
        return next((left for left in map(self._statement, statements) if isinstance(left, _Exit)), None)

    def _statement(self, node: ast.stmt) -> _Exit | None:
        match node:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._bind(target, result)
            case ast.Return(value):
                return _Exit(ast.Return, value and self._value(value))
            case ast.Raise() | ast.Break() | ast.Continue():
                return _Exit(type(node))
            case ast.If(test, body, orelse):
                return self._branch(truth(self._value(test)), lambda: self._block(body), lambda: self._block(orelse))
            case ast.For(target, items, body):
                return self._loop(target, self._value(items), body)
            case ast.While(test, body):
                self._value(test)
                return self._loop(ast.Constant(None), UNKNOWN, body)
            case ast.With(_, body):
                return self._block(body)
            case ast.Try(body, _, orelse, finalbody):
                left = self._block(body) or self._block(orelse)
                return self._block(finalbody) or left
            case ast.Match(subject, cases):
                self._value(subject)
                return self._any_of([case.body for case in cases])
            case _:
                self._children(node)
                self._bind(getattr(node, "target", ast.Constant(None)), UNKNOWN)
        return None

    def _loop(self, target: ast.expr, items: Any, body: list[ast.stmt]) -> _Exit | None:
        for item in islice(items, _LONGEST_LOOP) if isinstance(items, (list, tuple)) else [UNKNOWN]:
            self._bind(target, item)
            left = self._block(body)
            if left is not None and left.statement is not ast.Continue:
                return None if left.statement is ast.Break else left
        return None

    def _any_of(self, arms: list[list[ast.stmt]]) -> _Exit | None:
        return self._branch(None, lambda: self._block(arms[0]), lambda: self._any_of(arms[1:])) if arms else None

    def _branch(self, condition: bool | None, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Where the condition is unknown, go on from the arm that gets further, or that leaves a norm pending."""
        if condition is not None:
            return then() if condition else otherwise()
        before, arms = self._save(), []
        for arm in (then, otherwise):
            self._restore(before)
            arms.append((arm(), self._save()))

        def promise(arm: tuple[Any, _State]) -> tuple[bool, ...]:
            outcome, state = arm
            left_by = outcome.statement if isinstance(outcome, _Exit) else None
            return left_by is None, left_by is not ast.Raise, state.pending is not None

        (other_outcome, other), (outcome, chosen) = sorted(arms, key=promise)
        self._restore(chosen)
        for name, value in chosen.variables.items() if not isinstance(other_outcome, _Exit) else ():
            if not isinstance(value, (Deferred, nn.Module)) and other.variables.get(name, value) is not value:
                self._variables[name] = UNKNOWN
        return outcome if isinstance(outcome, (_Exit, Deferred, nn.Module)) or outcome is other_outcome else UNKNOWN

    def _save(self) -> _State:
        pending = self._deferral.pending
        deferred = [each for each in (*self._variables.values(), pending) if isinstance(each, Deferred)]
        return _State(dict(self._variables), pending, {each: dict(vars(each)) for each in deferred})

    def _restore(self, state: _State) -> None:
        self._variables, self._deferral.pending = dict(state.variables), state.pending
        for deferred, fields in state.fields.items():
            vars(deferred).clear()
            vars(deferred).update(fields)

    def _bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                values = value if type(value) is tuple and len(value) == len(targets) else [UNKNOWN] * len(targets)
                for each, item in zip(targets, values, strict=True):
                    self._bind(each, item)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                scopes = self._variables, self._outer, self._function.__globals__, vars(builtins)
                is_unbound = name in self._function.__code__.co_varnames and name not in self._variables
                return UNKNOWN if is_unbound else next((scope[name] for scope in scopes if name in scope), UNKNOWN)
            case ast.Attribute(owner, name):
                return attribute(self._value(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse):
                return self._branch(truth(self._value(test)), lambda: self._value(body), lambda: self._value(orelse))
            case ast.BoolOp(kind, values):
                return self._short_circuit(isinstance(kind, ast.Or), values)
            case ast.UnaryOp(ast.Not(), operand):
                known = truth(self._value(operand))
                return UNKNOWN if known is None else not known
            case ast.Compare(left, [ast.Is() | ast.IsNot() as kind], [right]):
                first, second = self._value(left), self._value(right)
                return UNKNOWN if first is UNKNOWN or second is UNKNOWN else (first is second) == (type(kind) is ast.Is)
            case ast.Compare(_, [kind]) | ast.BinOp(_, kind) | ast.UnaryOp(kind) if type(kind) in _OPERATORS:
                return compute(_OPERATORS[type(kind)], *self._children(node))
            case ast.Subscript():
                return compute(operator.getitem, *self._children(node))
            case ast.JoinedStr():
                return compute(lambda *parts: "".join(map(str, parts)), *self._children(node))
            case ast.FormattedValue(value, -1, None):
                return self._value(value)
            case ast.Slice(lower, upper, step):
                return compute(slice, *(each and self._value(each) for each in (lower, upper, step)))
            case ast.Tuple() | ast.List():
                items = tuple(self._children(node))
                # Code that is not followed may fill a list of tensors.
                return items if items and all(isinstance(item, (nn.Module, int, str)) for item in items) else UNKNOWN
            case ast.ListComp(item, [ast.comprehension(target, items)]):
                self._loop(target, self._deferral.iterate(self._value(items)), [ast.Expr(item)])
            case ast.Lambda() | ast.GeneratorExp():
                pass
            case _:
                self._children(node)
        return UNKNOWN

    def _children(self, node: ast.AST) -> list[Any]:
        return [self._value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]

    def _short_circuit(self, stops_at: bool, operands: list[ast.expr]) -> Any:
        is_sure = True
        for operand in operands:
            value = self._value(operand)
            if truth(value) is stops_at:
                return value
            is_sure &= truth(value) is not None or operand is operands[-1]
        return value if is_sure else UNKNOWN

    def _call(self, node: ast.Call) -> Any:
        callee = self._value(node.func)
        args = [self._value(argument) for argument in node.args if not isinstance(argument, ast.Starred)]
        kwargs = {keyword.arg: self._value(keyword.value) for keyword in node.keywords if keyword.arg}
        if getattr(callee, "__self__", None) is self._deferral:
            try:
                return callee(*args, **kwargs)
            except TypeError:  # The real call has arguments that are not known here, or raises too.
                return self._deferral.value(UNKNOWN)
        if callee is super:
            own = self._variables[self._function.__code__.co_varnames[0]]
            base = args[0] if args else self._outer["__class__"]
            return super(base, own) if isinstance(base, type) and isinstance(own, base) else UNKNOWN
        if callee is isinstance and args[0] is not UNKNOWN and isinstance(args[-1], type):
            return isinstance(*args)
        if callee is enumerate or callee is zip:
            return compute(lambda *items: list(callee(*items, **kwargs)), *args)
        return compute(callee, *args) if callee is len or callee is range else UNKNOWN


def attribute(owner: Any, name: str) -> Any:
    """An attribute that can be read without running a property."""
    if owner is UNKNOWN or isinstance(owner, Tensor) or isinstance(getattr(type(owner), name, None), property):
        return UNKNOWN
    try:
        return getattr(owner, name)
    except Exception:
        return UNKNOWN
