"""Follows a rewritten function without running it. It reads attributes, and calls nothing but the evaluator's methods.

Where a branch depends on an unknown value, both arms are followed.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Sequence
from itertools import islice
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from eaves.nn.fusion.dry_run.unknown import UNKNOWN, IsGiven, OptionalArgument, Unknown, attribute, compute, truth
from eaves.nn.fusion.graph import Value
from eaves.nn.rewrite.syntax import EVALUATOR

if TYPE_CHECKING:
    from eaves.nn.fusion.dry_run.evaluator import DryEvaluator

_LONGEST_LOOP = 1000
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt},
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.USub: operator.neg,
}


class _Exit(NamedTuple):
    """How a block was left before its end."""

    statement: type
    value: Any = UNKNOWN


class _State(NamedTuple):
    variables: dict[str, Any]
    pending: list[Value]
    conditions: tuple[str, ...]
    fields: list[tuple[Any, dict[str, Any]]]
    """The attributes of each value and of each pending operation."""


class Interpreter:
    """One call of the rewritten form of `function`, whose parameters are in `variables`."""

    def __init__(self, function: FunctionType, variables: dict[str, Any], evaluator: "DryEvaluator") -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._outer = {name: attribute(cell, "cell_contents") for name, cell in cells}
        self._function, self._variables, self._evaluator = function, variables | {EVALUATOR: evaluator}, evaluator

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
            case ast.Expr(value):
                self._value(value)
            case ast.Return(value):
                return _Exit(ast.Return, value and self._value(value))
            case ast.Raise() | ast.Break() | ast.Continue():
                return _Exit(type(node))
            case ast.If(test, body, orelse):
                return self._branch(self._value(test), lambda: self._block(body), lambda: self._block(orelse))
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
            case ast.FunctionDef(name) | ast.ClassDef(name):
                self._variables[name] = UNKNOWN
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
        return self._branch(UNKNOWN, lambda: self._block(arms[0]), lambda: self._any_of(arms[1:])) if arms else None

    def _branch(self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Where the test is unknown, go on from the arm that gets further, or that leaves an operation pending."""
        if (known := truth(test)) is not None:
            return then() if known else otherwise()
        before, arms = self._save(), []
        for holds, arm in ((True, then), (False, otherwise)):
            self._restore(before)
            if isinstance(test, IsGiven) and test.when_true is holds:
                self._evaluator.conditions += (test.condition,)
            arms.append((arm(), self._save(before.pending)))

        def promise(arm: tuple[Any, _State]) -> tuple[bool, ...]:
            outcome, state = arm
            left_by = outcome.statement if isinstance(outcome, _Exit) else None
            return left_by is None, left_by is not ast.Raise, bool(state.pending)

        (other_outcome, other), (outcome, chosen) = sorted(arms, key=promise)
        self._restore(chosen)
        # What follows has the condition of its arm only if the other arm has returned.
        if not (isinstance(other_outcome, _Exit) and other_outcome.statement is ast.Return):
            self._evaluator.conditions = before.conditions
        for name, value in chosen.variables.items() if not isinstance(other_outcome, _Exit) else ():
            if not isinstance(value, (Value, nn.Module)) and other.variables.get(name, value) is not value:
                self._variables[name] = UNKNOWN
        return outcome if isinstance(outcome, (_Exit, Value, nn.Module)) or outcome is other_outcome else UNKNOWN

    def _save(self, earlier: Sequence[Value] = ()) -> _State:
        """`earlier` has the values that were pending before a branch. A caller may hold one that has run since."""
        pending = list(self._evaluator.pending)
        values = [each for each in (*self._variables.values(), *earlier) if isinstance(each, Value)]
        operations = [value.pending for value in (*values, *pending) if value.pending is not None]
        fields = [(each, dict(vars(each))) for each in (*values, *pending, *operations)]
        return _State(dict(self._variables), pending, self._evaluator.conditions, fields)

    def _restore(self, state: _State) -> None:
        self._variables = dict(state.variables)
        self._evaluator.pending, self._evaluator.conditions = list(state.pending), state.conditions
        for owner, fields in state.fields:
            vars(owner).clear()
            vars(owner).update(fields)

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
            case ast.Attribute(ast.Name(name), method) if name == EVALUATOR:
                return getattr(self._evaluator, method)
            case ast.Attribute(owner, name):
                return attribute(self._value(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse):
                return self._branch(self._value(test), lambda: self._value(body), lambda: self._value(orelse))
            case ast.BoolOp(kind, values):
                return self._short_circuit(isinstance(kind, ast.Or), values)
            case ast.UnaryOp(ast.Not(), operand):
                return _negated(self._value(operand))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as kind], [right]):
                is_same = _identical(self._value(left), self._value(right))
                return is_same if type(kind) is ast.Is else _negated(is_same)
            case ast.Compare(_, [kind]) | ast.UnaryOp(kind) if type(kind) in _OPERATORS:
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
                self._loop(target, self._evaluator.iterate(self._value(items)), [ast.Expr(item)])
            case ast.NamedExpr(target, value):
                self._bind(target, result := self._value(value))
                return result
            case ast.Lambda() | ast.GeneratorExp():
                pass
            case _:
                self._children(node)
        return UNKNOWN

    def _children(self, node: ast.AST) -> list[Any]:
        return [self._value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]

    def _short_circuit(self, stops_at: bool, operands: list[ast.expr]) -> Any:
        unknown = []
        for operand in operands:
            value = self._value(operand)
            if truth(value) is stops_at:
                return value
            unknown += [value] if truth(value) is None else []
        if not unknown or (len(unknown) == 1 and unknown[0] is value):
            return value
        # Where `a is not None and ...` holds, the argument was given. So it was where `a is None or ...` does not.
        return next((each for each in unknown if isinstance(each, IsGiven) and each.when_true is not stops_at), UNKNOWN)

    def _call(self, node: ast.Call) -> Any:
        callee, args, kwargs = self._value(node.func), [], dict[str, Any]()
        for argument in node.args:
            value = self._value(argument.value if isinstance(argument, ast.Starred) else argument)
            args += [value] if not isinstance(argument, ast.Starred) else value if isinstance(value, list) else []
        for keyword in node.keywords:
            value = self._value(keyword.value)
            kwargs |= {keyword.arg: value} if keyword.arg else value if type(value) is dict else {}
        if getattr(callee, "__self__", None) is self._evaluator:
            return callee(*args, **kwargs)
        if callee is super:
            own = self._variables[self._function.__code__.co_varnames[0]]
            base = args[0] if args else self._outer["__class__"]
            return super(base, own) if isinstance(base, type) and isinstance(own, base) else UNKNOWN
        if callee is isinstance and not isinstance(args[0], Unknown) and isinstance(args[-1], type):
            return isinstance(*args)
        if callee is enumerate or callee is zip:
            return compute(lambda *items: list(callee(*items, **kwargs)), *args)
        if any(callee is each for each in (len, range, float, int, bool)):
            return compute(callee, *args)
        return self._evaluator.result_of_unseen(callee, tuple(args), kwargs)


def _identical(first: Any, second: Any) -> Any:
    if isinstance(first, OptionalArgument) and second is None:
        return IsGiven(first.condition, when_true=False)
    return UNKNOWN if isinstance(first, Unknown) or isinstance(second, Unknown) else first is second


def _negated(value: Any) -> Any:
    if isinstance(value, IsGiven):
        return IsGiven(value.condition, not value.when_true)
    known = truth(value)
    return UNKNOWN if known is None else not known
