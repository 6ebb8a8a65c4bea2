"""Scalars and vectors, with Python's operators. Mixed operands are broadcast and promoted as in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from eaves.runtime.cpu.machine import machine
from eaves.runtime.dtypes import DType, float32, float64

BOOL, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()


class Emitter:
    """The state of the kernel that is being emitted. There is one at a time, under the build lock."""

    builder: Any
    allocations: Any
    """A second builder, in the function's first block: only stack slots made there become registers."""
    heap_arrays: list[Any]
    """The pointers that the function must free before it returns."""
    real: DType = float32
    registers_per_vector = 1


def real_type() -> DType:
    return Emitter.real


def lanes() -> int:
    """How many reals a vector holds."""
    return Emitter.registers_per_vector * machine().vector_bytes // Emitter.real.itemsize


@contextmanager
def interleaved(registers: int) -> Iterator[None]:
    """Inside, a vector is this many registers wide. Their instructions alternate, which hides latency."""
    Emitter.registers_per_vector = registers
    try:
        yield
    finally:
        Emitter.registers_per_vector = 1


def scalar_type(dtype: DType) -> Any:
    """LLVM's type for a NumPy one. Halves are kept as their bits."""
    return F32 if dtype == float32 else F64 if dtype == float64 else ir.IntType(8 * dtype.itemsize)


def shaped(element: Any, count: int | None) -> Any:
    return element if count is None else ir.VectorType(element, count)


def _arithmetic(on_integers: str, on_floats: str = "", *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = unify(other, self) if swapped else unify(self, other)
        return Value(getattr(Emitter.builder, on_floats if a.is_float else on_integers)(a.ir, b.ir))

    return method


def _comparison(symbol: str) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Operand) -> Value:
        a, b = unify(self, other)
        builder = Emitter.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value((on_floats if a.is_float else builder.icmp_signed)(symbol, a.ir, b.ir))

    return method


class Value:
    """A run-time number, truth value or vector of them. `//` and `%` are C's: keep their operands non-negative."""

    def __init__(self, instruction: Any) -> None:
        self._instruction = instruction
        self.type = instruction.type

    @property
    def ir(self) -> Any:
        return self._instruction

    @property
    def count(self) -> int | None:
        """The lanes of a vector, or None for a scalar."""
        return self.type.count if isinstance(self.type, ir.VectorType) else None

    @property
    def element(self) -> Any:
        return self.type if self.count is None else self.type.element

    @property
    def is_float(self) -> bool:
        return self.element in (F32, F64)

    def astype(self, dtype: DType) -> Value:
        """Convert to float32, float64 or a signed integer type."""
        return self.cast(scalar_type(dtype))

    def cast(self, element: Any, *, signed: bool = True) -> Value:
        if element == self.element:
            return Value(self.ir)
        signed = signed and self.element != BOOL
        if element in (F32, F64):
            name = ("fpext" if element == F64 else "fptrunc") if self.is_float else "sitofp" if signed else "uitofp"
        elif self.is_float:
            name = "fptosi"
        else:
            name = "trunc" if element.width < self.element.width else "sext" if signed else "zext"
        return Value(getattr(Emitter.builder, name)(self.ir, shaped(element, self.count)))

    def bitcast(self, element: Any) -> Value:
        return Value(Emitter.builder.bitcast(self.ir, shaped(element, self.count)))

    def __getitem__(self, lane: int) -> Value:
        return Value(Emitter.builder.extract_element(self.ir, I32(lane)))

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time: use when(), branches() or where()")

    def __neg__(self) -> Value:
        return Value(Emitter.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("llvm.fabs", self.type, self) if self.is_float else maximum(self, -self)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv"), _arithmetic("sdiv", swapped=True)
    __mod__, __rmod__ = _arithmetic("srem"), _arithmetic("srem", swapped=True)
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", swapped=True)
    __rshift__ = _arithmetic("ashr")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")


Operand = Value | int | float


class Var(Value):
    """A value that run-time loops and branches can change, with `set` or `+=`. `get` takes a snapshot."""

    def __init__(self, initial: Operand) -> None:
        (first,) = unify(initial)
        self.type = first.type
        self._slot = Emitter.allocations.alloca(self.type)
        self.set(first)

    @property
    def ir(self) -> Any:
        return Emitter.builder.load(self._slot, typ=self.type)

    def get(self) -> Value:
        return Value(self.ir)

    def set(self, value: Operand) -> None:
        Emitter.builder.store(convert(value, self.element, self.count).ir, self._slot)

    def __iadd__(self, other: Operand) -> Var:
        self.set(self + other)
        return self


def convert(operand: Operand, element: Any, count: int | None) -> Value:
    if not isinstance(operand, Value):
        if element in (F32, F64):
            with np.errstate(over="ignore"):
                number: float = float(np.float32(operand) if element == F32 else operand)
        else:
            number = int(operand) % (1 << element.width)
        return Value(ir.Constant(shaped(element, count), number if count is None else [number] * count))
    value = operand.cast(element)
    if value.count == count:
        return value
    assert value.count is None, f"a vector of {value.count} lanes meets one of {count}"
    empty = ir.Constant(shaped(element, count), ir.Undefined)
    first = Emitter.builder.insert_element(empty, value.ir, I32(0))
    return Value(Emitter.builder.shuffle_vector(first, empty, ir.Constant(shaped(I32, count), None)))


def unify(*operands: Operand) -> list[Value]:
    """The operands in one type. Python numbers take that of the values beside them."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    elements = [value.element for value in values]
    if F64 in elements or F32 in elements:
        element = F64 if F64 in elements else F32
    elif any(isinstance(operand, float) for operand in operands):
        element = scalar_type(Emitter.real)
    else:
        element = max(elements, key=lambda integer: integer.width, default=I64)
    count = next((value.count for value in values if value.count), None)
    return [convert(operand, element, count) for operand in operands]


def real(operand: Operand) -> Value:
    return convert(operand, scalar_type(Emitter.real), operand.count if isinstance(operand, Value) else None)


def splat(operand: Operand, count: int | None = None) -> Value:
    """A vector with the operand in every lane."""
    (value,) = unify(operand)
    return convert(value, value.element, count or lanes())


def iota(count: int | None = None) -> Value:
    """The vector 0, 1, 2 and so on, of 32-bit integers."""
    return constant_vector(range(count or lanes()))


def constant_vector(numbers: Sequence[int]) -> Value:
    return Value(ir.Constant(shaped(I32, len(numbers)), list(numbers)))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    a, b = (convert(value, a.element, a.count or condition.count) for value in (a, b))
    return Value(Emitter.builder.select(condition.ir, a.ir, b.ir))


def maximum(a: Operand, b: Operand) -> Value:
    """Gives `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Gives `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a < b, a, b)


def declared(name: str, signature: Any) -> Any:
    """An outside function, declared once in the module."""
    module = Emitter.builder.module
    return module.globals.get(name) or ir.Function(module, signature, name)


def intrinsic(name: str, result: Any, *arguments: Value) -> Value:
    """Call one of LLVM's intrinsics. It works out the full name of an overloaded one from the types."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    if name.startswith("llvm.") and not name.startswith("llvm.x86."):
        name += "." + "".join(filter(str.isalnum, str(signature)))
    return Value(Emitter.builder.call(declared(name, signature), [argument.ir for argument in arguments]))
