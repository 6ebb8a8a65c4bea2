"""Shuffles and reductions across the lanes of a vector."""

from collections.abc import Callable, Iterable

from llvmlite import ir

from eaves.runtime.cpu.simd.value import I64, Emitter, Operand, Value, constant_vector, unify


def shuffle(first: Value, order: Iterable[int], second: Operand = 0) -> Value:
    """The lanes that `order` names. Those of `second` are numbered after those of `first`."""
    a, b = unify(first, second)
    return Value(Emitter.builder.shuffle_vector(a.ir, b.ir, constant_vector(list(order)).ir))


def across(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Fold a vector's lanes into a scalar, half against half."""
    count = vector.count or 0
    while count > 1:
        count //= 2
        vector = combine(shuffle(vector, range(count)), shuffle(vector, range(count, 2 * count)))
    return vector[0]


def bitmask(truths: Value) -> Value:
    """A vector of truth values as one integer, the first lane in its lowest bit."""
    return Value(Emitter.builder.bitcast(truths.ir, ir.IntType(truths.count))).cast(I64, signed=False)
