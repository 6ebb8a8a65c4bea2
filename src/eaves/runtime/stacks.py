"""Threads whose stacks have a size of our choosing.

Python's threads all take `threading.stack_size()`, which is the program's to set, and is 128 KB on musl.
"""

import mmap
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from eaves.runtime import system

Result = TypeVar("Result")

_COMPILER_STACK_BYTES = 16 << 20
_SPARE_BYTES = 16 << 20
"""A thread starts only if it leaves this much address space. With the last of it, the next allocation would crash."""

_size_lock = threading.RLock()
system.at_fork(before=_size_lock.acquire, after_in_parent=_size_lock.release, after_in_child=_size_lock.release)


def start_thread(routine: Callable[[], None], stack_bytes: int) -> bool:
    """Run the routine on a new daemon thread. The result is False if the process may start no more threads."""
    with _size_lock:
        programs_size = threading.stack_size(stack_bytes)
        try:
            mmap.mmap(-1, stack_bytes + _SPARE_BYTES).close()
            threading.Thread(target=routine, name="eaves", daemon=True).start()
        except (OSError, RuntimeError):
            return False
        finally:
            threading.stack_size(programs_size)
    return True


def on_large_stack(build: Callable[[], Result]) -> Result:
    """Call a compiler, whose recursion would overflow the stack of a small thread."""
    if threading.current_thread() is threading.main_thread():
        return build()  # Its stack is large, and only there can Ctrl-C interrupt the wait below.
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(build())
        except BaseException as error:
            outcome.set_exception(error)

    return outcome.result() if start_thread(run, _COMPILER_STACK_BYTES) else build()
