"""A call's CPU launches in one native function, since in Python each would cost more than a small kernel does.

The function reads a table of words, builds each launch's block on its stack, and has the calling thread, with
PyTorch's OpenMP threads or a pool of our own, run the tasks.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from llvmlite import ir

from eaves.runtime import symbolic, system
from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cpu.compiler import compiler
from eaves.runtime.cpu.pool import Pool, lead
from eaves.runtime.cpu.simd import branches, ceil_div, loop, maximum, minimum, where
from eaves.runtime.cpu.simd.entry import (
    CHUNK,
    HEADER_WORDS,
    HELPERS,
    MAILBOXES,
    NEXT_TASK,
    TASK_COUNT,
    WORK,
    Words,
    begin,
    call,
)
from eaves.runtime.cpu.simd.value import I64, Emitter, unify
from eaves.runtime.plan import Tasks

_LEAST_BYTES_PER_THREAD = 96 << 10
_CHUNKS_PER_THREAD = 16
_CACHE_BYTES_PER_THREAD, _LEAST_CACHE_BYTES = 4 << 20, 32 << 20
"""A few threads have the last level of cache to themselves."""

# The function's argument: at which of its words the launches start, how many it runs, on how many threads, OpenMP's
# function or else 0, the pool's mailboxes, a zero, the word in each slot, and then the table.
_TABLE, _LAUNCHES, _THREADS, _OPENMP, _MAILBOXES, _ZERO, _SLOTS = range(7)

_openmp_function = cache(system.openmp_function)
_pool = Pool()
_forked = system.is_forked()


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _pool, _forked
    _pool, _forked = Pool(), True


system.at_fork(after_in_child=_start_afresh)


class Word(NamedTuple):
    """One word of a kernel's arguments: a number, plus what a slot holds in this call."""

    number: int
    slot: int = _ZERO - _SLOTS


class KernelCall(NamedTuple):
    work: int
    """The address of the compiled kernel."""
    tasks: Tasks
    arguments: Sequence[Word]

    @property
    def most_threads(self) -> int:
        return symbolic.minimum(self.tasks.count, self.tasks.nbytes // _LEAST_BYTES_PER_THREAD)

    def table(self) -> list[int]:
        words = [part for word in self.arguments for part in word]
        return [len(self.arguments), self.work, self.tasks.count, self.tasks.nbytes, self.most_threads, *words]


def bind(calls: Sequence[KernelCall], slot_codes: str) -> Runner:
    """A runner that takes a thread count, and whether to prefer OpenMP's threads."""
    tables, launch, pack = [each.table() for each in calls], _launch(), struct.Struct(f"{_SLOTS}Q{slot_codes}").pack
    starts = list(accumulate(map(len, tables), initial=_SLOTS + len(slot_codes)))
    first, count = starts[0], len(calls)

    def run(table: bytes, most_threads: tuple[int, ...], addresses: Sequence[int], team: tuple[int, bool]) -> None:
        threads, prefers_openmp = team
        openmp = _openmp_function() if prefers_openmp and not _forked else 0
        if openmp or max((0, *most_threads)) <= 1:
            launch(pack(first, count, threads, openmp, 0, 0, *addresses) + table)
            return
        # The pool's helpers may fall asleep between two launches, and only Python can wake them.
        for start, most in zip(starts, most_threads, strict=False):
            helpers = _pool.wake(min(threads, most) - 1)
            launch(pack(start, 1, helpers + 1, 0, _pool.mailboxes, 0, *addresses) + table)

    words = [word for each in tables for word in each]
    return symbolic.partial(run, symbolic.pack(f"{len(words)}q", *words), tuple(each.most_threads for each in calls))


@cache
def _launch() -> Callable[[bytes], None]:
    (address,) = compiler().load(_emit, None, _emit, ["launch"])
    # Undeclared, the argument's bytes pass as a pointer without a conversion.
    return ctypes.CFUNCTYPE(None)(address)


def _emit() -> str:
    module = ir.Module()
    given = Words(begin(module, "launch").args[0])
    next_word, threads, openmp = given.reader(given.read(_TABLE)), given.read(_THREADS), given.read(_OPENMP)
    for _ in loop(given.read(_LAUNCHES)):
        size = HEADER_WORDS + next_word()
        block = Words(Emitter.builder.alloca(I64, size.ir))
        work, tasks, nbytes, useful = next_word(), next_word(), next_word(), minimum(next_word(), threads)
        for word in loop(HEADER_WORDS, size):
            block.write(word, next_word() + given.read(_SLOTS + next_word()))
        # A smaller team than PyTorch's would make OpenMP end the other threads, and start them again later.
        team = where((openmp != 0) & (useful > 1), threads, maximum(useful, 1))
        # Small work is cut once for each thread, so that a core meets the same data, in its own cache, at each launch.
        stays_in_cache = nbytes < maximum(team * _CACHE_BYTES_PER_THREAD, _LEAST_CACHE_BYTES)
        chunks = where(stays_in_cache, team, team * _CHUNKS_PER_THREAD)
        header = {NEXT_TASK: 0, TASK_COUNT: tasks, CHUNK: ceil_div(tasks, chunks), WORK: work}
        for index, value in (header | {MAILBOXES: given.read(_MAILBOXES), HELPERS: team - 1}).items():
            block.write(index, value)
        for has_openmp in branches((openmp != 0) & (team > 1)):
            if has_openmp:
                call(openmp, *unify(*system.openmp_arguments(work, block.address, team)))
            else:
                lead(block)
    Emitter.builder.ret_void()
    return str(module)
