"""Wrap a kernel in `work`, the function that each thread calls. It takes tasks until none is left."""

from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any

from llvmlite import ir

from eaves.runtime.cpu.machine import machine
from eaves.runtime.cpu.simd.array import Array
from eaves.runtime.cpu.simd.control import loop, repeat_while
from eaves.runtime.cpu.simd.value import (
    F64,
    I64,
    POINTER,
    VOID,
    Emitter,
    Operand,
    Value,
    Var,
    convert,
    intrinsic,
    minimum,
    real,
)
from eaves.runtime.dtypes import NAMES
from eaves.runtime.plan import Argument, GpuKernel, Launch, Scalar
from eaves.runtime.symbolic import example
from eaves.runtime.view import View

# A launch is one block of 64-bit words: these, then the kernel's arguments. Only pool.py reads the last three.
NEXT_TASK, TASK_COUNT, CHUNK, WORK, MAILBOXES, HELPERS, HEADER_WORDS = range(7)


def form_of(argument: Argument) -> Hashable:
    """What the compiled code knows of an argument."""
    if isinstance(argument, View):
        return NAMES[argument.dtype], argument.ndim, _has_unit_stride(argument)
    if isinstance(argument, tuple):
        return getattr(argument, "_fields", None), *map(form_of, argument)
    return "float" if isinstance(argument, Scalar) else type(example(argument)).__name__


def trace(launch: Launch) -> str:
    """The LLVM module for a launch, and for all others whose arguments have the same forms."""
    assert not isinstance(launch.code, GpuKernel)
    module = ir.Module()
    Emitter.real = launch.real

    block, words = Words(begin(module, "work").args[0]), count(HEADER_WORDS)
    arguments = {name: _unpack(value, lambda: block.read(next(words))) for name, value in launch.arguments.items()}
    launch.code(_tasks(block), **arguments, **launch.constants)
    if machine().is_x86:
        intrinsic("llvm.x86.sse.sfence", VOID)  # Non-temporal stores are not ordered otherwise.
    for pointer in Emitter.heap_arrays:
        intrinsic("free", VOID, Value(pointer))
    Emitter.builder.ret_void()
    return str(module)


class Words:
    """64-bit words that several threads see. All but `read` and `write` are atomic."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer

    @staticmethod
    def at(address: Value) -> "Words":
        return Words(Emitter.builder.inttoptr(address.ir, POINTER))

    @property
    def address(self) -> Value:
        return Value(Emitter.builder.ptrtoint(self.pointer, I64))

    def read(self, word: Operand) -> Value:
        return Value(Emitter.builder.load(self._pointer_to(word), typ=I64))

    def write(self, word: Operand, value: Operand) -> None:
        Emitter.builder.store(_word(value), self._pointer_to(word))

    def reader(self, first: Value) -> Callable[[], Value]:
        """Gives the next word each time that the emitted code comes by."""
        cursor = Var(first)

        def read_next() -> Value:
            word = self.read(cursor)
            cursor.set(cursor + 1)
            return word

        return read_next

    def read_shared(self, word: Operand) -> Value:
        return Value(Emitter.builder.load_atomic(self._pointer_to(word), "seq_cst", 8, typ=I64))

    def add(self, word: Operand, amount: Value) -> Value:
        """Gives the old value."""
        return Value(Emitter.builder.atomic_rmw("add", self._pointer_to(word), amount.ir, "seq_cst"))

    def compare_and_swap(self, word: Operand, expected: Operand, new: Operand) -> Value:
        """Gives whether the word held what was expected, and so was changed."""
        outcome = Emitter.builder.cmpxchg(self._pointer_to(word), _word(expected), _word(new), "seq_cst")
        return Value(Emitter.builder.extract_value(outcome, 1))

    def _pointer_to(self, word: Operand) -> Any:
        return Emitter.builder.gep(self.pointer, [_word(word)], source_etype=I64)


def _word(number: Operand) -> Any:
    return convert(number, I64, None).ir


def begin(module: Any, name: str, result: Any = VOID) -> Any:
    """Start to emit a function of one pointer."""
    function = ir.Function(module, ir.FunctionType(result, [POINTER]), name)
    function.attributes.add("nounwind")
    first, body = function.append_basic_block("allocations"), function.append_basic_block("start")
    Emitter.allocations, Emitter.builder = ir.IRBuilder(first), ir.IRBuilder(body)
    Emitter.heap_arrays = []
    Emitter.allocations.position_before(Emitter.allocations.branch(body))
    return function


def call(address: Value, *arguments: Value) -> None:
    """Call the function at this address, which returns nothing."""
    signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
    Emitter.builder.call(Emitter.builder.inttoptr(address.ir, signature.as_pointer()), [each.ir for each in arguments])


def _tasks(block: Words) -> Iterator[Value]:
    total, chunk = block.read(TASK_COUNT), block.read(CHUNK)
    start = Var(block.add(NEXT_TASK, chunk))
    with repeat_while(lambda: start < total):
        yield from loop(start, minimum(start + chunk, total))
        start.set(block.add(NEXT_TASK, chunk))


def _unpack(argument: Argument, next_word: Callable[[], Value]) -> Any:
    if isinstance(argument, View):
        pointer = Emitter.builder.inttoptr(next_word().ir, POINTER)
        shape = [next_word() for _ in argument.shape]
        strides: list[Any] = [next_word() for _ in argument.strides]
        if _has_unit_stride(argument):
            strides[-1] = 1
        return Array(pointer, argument.dtype, tuple(shape), tuple(strides))
    if isinstance(argument, tuple):
        make = getattr(argument, "_make", tuple)  # A named tuple stays one.
        return make(_unpack(item, next_word) for item in argument)
    if isinstance(example(argument), float | Scalar):
        return real(next_word().bitcast(F64))
    if isinstance(argument, bool):
        return next_word() != 0
    return None if argument is None else next_word()


def _has_unit_stride(view: View) -> bool:
    return view.ndim > 0 and (view.strides[-1] == 1 or view.shape[-1] == 1)
