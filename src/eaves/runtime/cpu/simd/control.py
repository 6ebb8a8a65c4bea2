"""Run-time loops and branches. Python's `break` and `continue` must not leave them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eaves.runtime.cpu.simd.value import Emitter, Operand, Value, Var


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with Emitter.builder.if_then(condition.ir):
        yield


def branches(condition: Value) -> Iterator[bool]:
    """Emit the loop's body twice: for when the condition holds (yielding True), and for when it does not."""
    with Emitter.builder.if_else(condition.ir) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = Emitter.builder
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(done)


def loop(start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
    """Like `range`, at run time. Only a step that is a Python number may be negative."""
    index = Var(0)
    index.set(0 if stop is None else start)
    bound = start if stop is None else stop
    bound = bound.get() if isinstance(bound, Var) else bound
    falls = isinstance(step, int) and step < 0
    with repeat_while(lambda: index > bound if falls else index < bound):
        yield index.get()
        index += step
