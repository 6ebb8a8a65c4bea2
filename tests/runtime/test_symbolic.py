"""A trace gives what its function would have given, or says that it cannot."""

import math
import struct
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eaves.runtime import symbolic
from eaves.runtime.symbolic import SizeTrace
from eaves.runtime.view import ceil_div, next_power_of_two


class Pair(NamedTuple):
    first: int
    second: tuple


FUNCTIONS = {
    "arithmetic": lambda a, b: (a + b, a - b, 3 - a, a * b, a // b, 99 // a, a % b, 99 % b, a / b, 1 / a, a**2, 2**b),
    "neutral operands": lambda a, b: (a + 0, 0 + a, a - 0, 0 - a, a * 1, 1 * a, a * 0, a * 1.0, a + 0.0, -1 * a),
    "bits": lambda a, b: (a & -a, a | b, 6 & a, a << b, 1 << a, a >> 1, 99 >> b, next_power_of_two(a)),
    "rounding": lambda a, b: (math.floor(a / 3), math.ceil(a * 0.3), round(a / b), abs(a - b), divmod(a, b)),
    "branches": lambda a, b: (min(a, b), max(a, 5), a if a % 4 else b, a == b, a != 3, a <= b, a >= 9, a < math.inf),
    "pins": lambda a, b: (sum(range(a % 3)), {1: 7}.get(b % 2), int(a / 8), "abc"[b % 3], math.sqrt(a % 2)),
    "calls": lambda a, b: (symbolic.gcd(a, 8), symbolic.minimum(a, b), symbolic.log2(a), symbolic.lcm(a, b)),
    "records": lambda a, b: Pair(ceil_div(a, b), (None, "text", (b, -2.5))),
    "bytes": lambda a, b: symbolic.joined([b"ab", b"c", symbolic.pack("qi", a, b), struct.pack("d", 1.5)]),
}
SIZES = st.tuples(st.integers(1, 12), st.integers(1, 12))


def trace_of(function, a, b):
    trace = SizeTrace(["a", "b"])
    return trace, (function(trace.symbol(a, "a"), trace.symbol(b, "b")),)


@pytest.mark.parametrize("name", FUNCTIONS)
@given(traced=SIZES, other=SIZES)
def test_a_trace_agrees_with_its_function_unless_a_guard_fails(name, traced, other):
    function = FUNCTIONS[name]
    trace, result = trace_of(function, *traced)
    compiled = trace.compile(result)
    assert repr(compiled(*traced)) == repr((function(*traced),))
    outcome = compiled(*other)
    assert outcome in range(len(trace.guards)) or repr(outcome) == repr((function(*other),))


@pytest.mark.parametrize("name", ["arithmetic", "neutral operands", "rounding", "calls", "records", "bytes"])
def test_arithmetic_adds_no_guard(name):
    trace, _ = trace_of(FUNCTIONS[name], 5, 7)
    assert not trace.guards


def test_guards_that_are_known_to_pass_are_left_out():
    def function(a, b):
        return a > 2 and b > 2

    first, _ = trace_of(function, 5, 7)
    second, result = trace_of(function, 5, 1)
    assert second.compile(result)(0, 1) == 0
    assert second.compile(result, first.guards[:1])(0, 1) == (False,)
    assert second.compile(result, first.guards[:1])(5, 7) == 1
