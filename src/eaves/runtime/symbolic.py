"""Symbolic sizes. A planner that runs on them leaves a trace of its arithmetic, which then serves other sizes too.

A `Symbol` acts as the number that it has in the traced call. Each operation on it adds a line to the trace. Each
comparison adds a *guard*: a test that other sizes must pass the same way, since the planner branched on it. Code that
needs a real number, such as `range` or a dictionary, *pins* the symbol with a guard for that very value.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar, cast

Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])


class _Line(NamedTuple):
    target: str
    """The name that it assigns, or nothing if it is a guard."""
    expression: str
    reads: frozenset[str]


class SizeTrace:
    """The operations on some symbols, in order. It becomes a function of these parameters."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self._parameters = parameters
        self._lines: list[_Line] = []
        self._symbols: dict[str, Symbol] = {}
        self._guards: set[str] = set()
        self._constants: dict[str, Any] = {"inf": math.inf, "nan": math.nan}

    def symbol(self, value: Any, template: str, *operands: Any) -> Any:
        """The symbol for the expression that the operands make of the template. It has this value now."""
        reads: set[str] = set()
        expression = template.format(*[self._source(operand, reads) for operand in operands])
        if expression not in self._symbols:
            # An expression has the same name in every trace, so that their guards can be compared.
            self._symbols[expression] = Symbol(self, f"s{abs(hash(expression)):x}", value)
            self._lines.append(_Line(self._symbols[expression].name, expression, frozenset(reads)))
        return self._symbols[expression]

    def guard(self, outcome: bool, template: str, *operands: Any) -> bool:
        """Require that this test has the outcome that it has now."""
        reads: set[str] = set()
        test = template.format(*[self._source(operand, reads) for operand in operands])
        if test not in self._guards:
            self._guards.add(test)
            self._lines.append(_Line("", f"not ({test})" if outcome else test, frozenset(reads)))
        return outcome

    @property
    def guards(self) -> list[str]:
        return [line.expression for line in self._lines if not line.target]

    def compile(self, result: Any, passed: Collection[str] = ()) -> Callable[..., Any]:
        """A function that computes `result` anew, or else returns the index of the first of `guards` that fails.

        It leaves out the guards that its calls are known to have `passed`.
        """
        needed: set[str] = set()
        body, index = [f"return {self._source(result, needed)}"], len(self._guards)
        for target, expression, reads in reversed(self._lines):
            index -= not target
            if target in needed if target else expression not in passed:
                body.append(f"{target} = {expression}" if target else f"if {expression}: return {index}")
                needed |= reads
        source = "\n    ".join([f"def traced({', '.join(self._parameters)}):", *reversed(body)])
        namespace = dict(self._constants)
        exec(compile(source, "<eaves trace>", "exec"), namespace)
        return namespace.pop("traced")

    def _source(self, operand: Any, reads: set[str]) -> str:
        if type(operand) is Symbol:
            reads.add(operand.name)
            return operand.name
        if type(operand) in (int, float):
            return repr(operand) if operand >= 0 else f"({operand!r})"
        if isinstance(operand, tuple) and _trace_of(operand):
            items = "".join(f"{self._source(item, reads)}, " for item in operand)
            return f"{self._source(type(operand), reads)}({items})" if hasattr(operand, "_fields") else f"({items})"
        name = f"constant{id(operand)}"
        self._constants[name] = operand
        return name


def _arithmetic(function: Callable[[Any, Any], Any], sign: str, neutral: int | None = None) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        return self.trace.symbol(function(self.value, example(other)), f"{{}} {sign} {{}}", self, other)

    return method


def _reflected(function: Callable[[Any, Any], Any], sign: str) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.trace.symbol(function(other, self.value), f"{{}} {sign} {{}}", other, self)

    return method


def _comparison(function: Callable[[Any, Any], bool], sign: str) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        outcome = function(self.value, example(other))
        return outcome if other is self else self.trace.guard(outcome, f"{{}} {sign} {{}}", self, other)

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: self.trace.symbol(function(self.value), "{}({})", function, self)


class Symbol:
    """A value that depends on a call's sizes."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: SizeTrace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__ = __radd__ = _arithmetic(operator.add, "+", neutral=0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, "*", neutral=1)
    __and__ = __rand__ = _arithmetic(operator.and_, "&")
    __or__ = __ror__ = _arithmetic(operator.or_, "|")
    __sub__, __rsub__ = _arithmetic(operator.sub, "-", neutral=0), _reflected(operator.sub, "-")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//"), _reflected(operator.floordiv, "//")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/"), _reflected(operator.truediv, "/")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%"), _reflected(operator.mod, "%")
    __pow__, __rpow__ = _arithmetic(operator.pow, "**"), _reflected(operator.pow, "**")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "<<"), _reflected(operator.lshift, "<<")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, ">>"), _reflected(operator.rshift, ">>")
    __neg__, __abs__, __round__ = _unary(operator.neg), _unary(abs), _unary(round)
    __floor__, __ceil__, bit_length = _unary(math.floor), _unary(math.ceil), _unary(int.bit_length)

    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __int__(self) -> int:
        return int(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __repr__(self) -> str:
        return repr(self.value)


def example(value: Any) -> Any:
    """The value in the traced call, with no guard. Rely only on what all calls have in common, such as its type."""
    return value.value if type(value) is Symbol else _each(example, value)


def pinned(value: Any) -> Any:
    """The value in the traced call, which the trace from now on requires."""
    if type(value) is not Symbol:
        return _each(pinned, value)
    value.trace.guard(True, "{} == {}", value, value.value)
    return value.value


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    has_symbols = isinstance(value, tuple) and _trace_of(value)
    return getattr(value, "_make", tuple)(map(function, value)) if has_symbols else value


def _trace_of(values: tuple[Any, ...]) -> SizeTrace | None:
    for value in values:
        if type(value) is Symbol:
            return value.trace
        if isinstance(value, tuple) and (trace := _trace_of(value)):
            return trace
    return None


def traceable(function: Function) -> Function:
    """The function as one operation, which pins nothing. Symbols may be its arguments, or lie in tuples among those."""

    def call(*arguments: Any) -> Any:
        trace = _trace_of(arguments)
        if trace is None:
            return function(*arguments)
        template = f"{{}}({', '.join(['{}'] * len(arguments))})"
        return trace.symbol(function(*example(arguments)), template, function, *arguments)

    return cast(Function, call)


gcd, lcm, log2 = traceable(math.gcd), traceable(math.lcm), traceable(math.log2)
minimum, maximum = traceable(min), traceable(max)
"""Unlike the built-in ones, these add no guard."""
pack = traceable(struct.pack)
partial: Callable[..., Any] = traceable(functools.partial)
_join = traceable(b"".join)


def cheapest(candidates: Sequence[Item], cost: Callable[[Item], float]) -> Item:
    """As `min` with a key, but the one guard is for the winner, however the others rank."""
    return candidates[traceable(_index_of_least)(*map(cost, candidates))]


def _index_of_least(*costs: float) -> int:
    return costs.index(min(costs))


def joined(parts: Iterable[bytes]) -> bytes:
    """Bytes, of which any may be a symbol. The others are joined only once."""
    runs = groupby(parts, lambda part: type(part) is Symbol)
    return _join(tuple(part for is_symbol, run in runs for part in (run if is_symbol else [b"".join(run)])))
