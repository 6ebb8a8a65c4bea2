"""The threads that help with NumPy arrays, and with tensors in a forked child.

Waking a thread takes as long as a small kernel, so a helper spins for a while after its last launch. It watches a
*mailbox*: one word that is empty, or holds the address of a block that is on offer, or that address plus `_TAKEN`.
The caller withdraws each offer that is still there when the tasks run out, so it never waits for a sleeping helper.
"""

import ctypes
import time
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue

from llvmlite import ir

from eaves.runtime import system
from eaves.runtime.cache import build_lock
from eaves.runtime.cpu.compiler import compiler
from eaves.runtime.cpu.simd import Value, Var, intrinsic, local_array, loop, repeat_while, when
from eaves.runtime.cpu.simd.entry import HELPERS, MAILBOXES, WORK, Words, begin, call
from eaves.runtime.cpu.simd.value import F64, I32, Emitter
from eaves.runtime.dtypes import int64
from eaves.runtime.stacks import start_thread

_SPIN_SECONDS = 150e-6
_RETRY_SECONDS = 10.0
_STACK_BYTES = 1 << 20  # Kernels need less than 64 KB, and the usual 8 MB would use up a limited address space.
_MOST_HELPERS = 1023
_MAILBOX_WORDS = 16  # Each mailbox has a cache line to itself.
_EMPTY, _TAKEN = 0, 1

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", system.libc))


class Pool:
    def __init__(self) -> None:
        # This is never freed, since a helper may still spin while the interpreter exits.
        self.mailboxes: int = _calloc(_MOST_HELPERS * _MAILBOX_WORDS, int64.itemsize)
        self._wakeups: list[SimpleQueue[None]] = []
        self._next_attempt = 0.0

    def wake(self, helpers: int) -> int:
        """Have up to so many helpers watch their mailboxes, and return how many do."""
        helpers = max(min(helpers, _MOST_HELPERS), 0)
        if len(self._wakeups) < helpers:
            if time.monotonic() >= self._next_attempt:
                self._grow(helpers)
            helpers = min(helpers, len(self._wakeups))
        for wakeup in self._wakeups[:helpers]:
            # A helper that spins gets one too, since it may be about to stop.
            if wakeup.empty():
                wakeup.put(None)
        return helpers

    def _grow(self, helpers: int) -> None:
        """If the system refuses a thread, launches run on those that did start, and a later one asks again."""
        with build_lock:
            serve = _serve()
            for index in range(len(self._wakeups), helpers):
                wakeup: SimpleQueue[None] = SimpleQueue()
                mailbox = self.mailboxes + index * _MAILBOX_WORDS * int64.itemsize
                self._wakeups.append(wakeup)  # This comes first, so that Ctrl-C cannot give a mailbox two helpers.
                if not start_thread(partial(_help, wakeup, serve, mailbox), _STACK_BYTES):
                    self._wakeups.pop()
                    self._next_attempt = time.monotonic() + _RETRY_SECONDS
                    return


def lead(block: Words) -> None:
    """Emit the caller's part: offer a block, work on it, and wait for the helpers that took it.

    Those that serve another caller stay with it. No Python runs, so Ctrl-C cannot free the helpers' arrays.
    """
    mailboxes, end = Words.at(block.read(MAILBOXES)), block.read(HELPERS) * _MAILBOX_WORDS
    for word in loop(0, end, _MAILBOX_WORDS):
        mailboxes.compare_and_swap(word, _EMPTY, block.address)
    _work(block)
    for word in loop(0, end, _MAILBOX_WORDS):
        mailboxes.compare_and_swap(word, block.address, _EMPTY)
        with repeat_while(lambda: mailboxes.read_shared(word) == block.address + _TAKEN):  # noqa: B023
            _yield_core()


def _help(wakeup: "SimpleQueue[None]", serve: Callable[[int], None], mailbox: int) -> None:
    while True:
        wakeup.get()
        serve(mailbox)


@cache
def _serve() -> Callable[[int], None]:
    """Takes the offers in a mailbox, until none has come for `_SPIN_SECONDS`."""
    (address,) = compiler().load(_emit_serve, system.CLOCK, _emit_serve, ["serve"])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def _emit_serve() -> str:
    module = ir.Module()
    mailbox = Words(begin(module, "serve").args[0])
    deadline = Var(_now() + _SPIN_SECONDS)
    with repeat_while(lambda: (mailbox.read_shared(0) != _EMPTY) | (_now() < deadline)):
        offer = mailbox.read_shared(0)
        with when(offer == _EMPTY):
            _yield_core()
        with when(offer != _EMPTY), when(mailbox.compare_and_swap(0, offer, offer + _TAKEN)):
            _work(Words.at(offer))
            mailbox.compare_and_swap(0, offer + _TAKEN, _EMPTY)
            deadline.set(_now() + _SPIN_SECONDS)
    Emitter.builder.ret_void()
    return str(module)


def _work(block: Words) -> None:
    call(block.read(WORK), block.address)


def _yield_core() -> None:
    """Unlike a pause, this lets other threads run where there are more of them than cores."""
    intrinsic("yield_core", I32)


def _now() -> Value:
    """In seconds, as a float64."""
    arguments, seconds_per_unit = system.CLOCK
    words = local_array(len(seconds_per_unit), int64)
    intrinsic("read_clock", I32, *(Value(I32(argument)) for argument in arguments), Value(words.pointer))
    first, *others = (words[index].cast(F64) * unit for index, unit in enumerate(seconds_per_unit))
    return sum(others, first)
