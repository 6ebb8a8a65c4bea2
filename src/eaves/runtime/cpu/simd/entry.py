"""Wrap a kernel in the two functions that threads call. See `threads.Entry`."""

from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any

from llvmlite import ir

from eaves.runtime.cpu.machine import machine
from eaves.runtime.cpu.simd.array import Array
from eaves.runtime.cpu.simd.control import loop, repeat_while, when
from eaves.runtime.cpu.simd.value import F64, I32, I64, POINTER, VOID, Trace, Value, Var, intrinsic, minimum, real
from eaves.runtime.cpu.threads import BUSY_THREADS, CHUNK, HEADER_WORDS, IS_OPEN, NEXT_TASK, TASK_COUNT
from eaves.runtime.plan import Argument, GpuKernel, Launch
from eaves.runtime.view import View


def form_of(argument: Argument) -> Hashable:
    """What the compiled code knows of an argument."""
    if isinstance(argument, View):
        return argument.dtype.name, argument.ndim, _has_unit_stride(argument)
    return len(argument) if isinstance(argument, tuple) else type(argument).__name__


def trace(launch: Launch) -> str:
    """The LLVM module for a launch, and for all others whose arguments have the same forms."""
    assert not isinstance(launch.code, GpuKernel)
    module = ir.Module()
    Trace.real = launch.real

    work = _Block(begin(module, "work"))
    work.function.attributes.add("noinline")
    work.add(BUSY_THREADS, 1)
    # A thread that comes late must not touch the arrays: the caller may be gone.
    with when((work.read_shared(IS_OPEN) != 0) & (work.read_shared(NEXT_TASK) < work.read(TASK_COUNT))):
        words = count(HEADER_WORDS)
        arguments = {name: _unpack(value, lambda: work.read(next(words))) for name, value in launch.arguments.items()}
        launch.code(_tasks(work), **arguments, **launch.constants)
        if machine().is_x86:
            intrinsic("llvm.x86.sse.sfence", VOID)  # Streaming stores are not ordered otherwise.
    work.add(BUSY_THREADS, -1)
    Trace.builder.ret_void()

    lead = _Block(begin(module, "lead"))
    lead.add(IS_OPEN, 1)
    Trace.builder.call(work.function, lead.function.args)
    with repeat_while(lambda: lead.read_shared(BUSY_THREADS) != 0):
        intrinsic("sched_yield", I32)
    Trace.builder.ret_void()
    return str(module)


class _Block:
    """A function's one argument: the launch's block of words."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def read(self, word: int) -> Value:
        return Value(Trace.builder.load(self._address(word), typ=I64))

    def read_shared(self, word: int) -> Value:
        return Value(Trace.builder.load_atomic(self._address(word), "seq_cst", 8, typ=I64))

    def add(self, word: int, amount: Value | int) -> Value:
        """Add atomically, and give the old value."""
        step = amount.ir if isinstance(amount, Value) else I64(amount)
        return Value(Trace.builder.atomic_rmw("add", self._address(word), step, "seq_cst"))

    def _address(self, word: int) -> Any:
        return Trace.builder.gep(self.function.args[0], [I64(word)], source_etype=I64)


def begin(module: Any, name: str, result: Any = VOID) -> Any:
    """Start to emit a function of one pointer."""
    function = ir.Function(module, ir.FunctionType(result, [POINTER]), name)
    function.attributes.add("nounwind")
    first, body = function.append_basic_block("allocations"), function.append_basic_block("start")
    Trace.allocations, Trace.builder = ir.IRBuilder(first), ir.IRBuilder(body)
    Trace.allocations.position_before(Trace.allocations.branch(body))
    return function


def _tasks(block: _Block) -> Iterator[Value]:
    total, chunk = block.read(TASK_COUNT), block.read(CHUNK)
    start = Var(block.add(NEXT_TASK, chunk))
    with repeat_while(lambda: start < total):
        yield from loop(start, minimum(start + chunk, total))
        start.set(block.add(NEXT_TASK, chunk))


def _unpack(argument: Argument, next_word: Callable[[], Value]) -> Any:
    if isinstance(argument, View):
        pointer = Trace.builder.inttoptr(next_word().ir, POINTER)
        shape = [next_word() for _ in argument.shape]
        strides: list[Any] = [next_word() for _ in argument.strides]
        if _has_unit_stride(argument):
            strides[-1] = 1
        return Array(pointer, argument.dtype, tuple(shape), tuple(strides))
    if isinstance(argument, tuple):
        return tuple(next_word() for _ in argument)
    if isinstance(argument, float):
        return real(next_word().bitcast(F64))
    if isinstance(argument, bool):
        return next_word() != 0
    return None if argument is None else next_word()


def _has_unit_stride(view: View) -> bool:
    return view.ndim > 0 and (view.strides[-1] == 1 or view.shape[-1] == 1)
