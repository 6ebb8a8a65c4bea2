"""Who runs a kernel's tasks: the calling thread, with PyTorch's OpenMP threads or a pool of our own."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple

from eaves.runtime import checks
from eaves.runtime.view import ceil_div

# A launch is one block of 64-bit words: these, then the kernel's arguments.
NEXT_TASK, TASK_COUNT, CHUNK, IS_OPEN, BUSY_THREADS, HEADER_WORDS = range(6)

# The least work, in bytes, that pays for waking OpenMP's threads, and for waking each one of the pool's.
_WORTH_OPENMP = 192 << 10
_WORTH_POOL = 1 << 20
_CHUNKS_PER_THREAD = 16
_STAYS_IN_CACHE = 4 << 20


class Entry(NamedTuple):
    """A compiled kernel. Both functions take the address of a block."""

    work: Callable[[int], None]
    """Take tasks until none is left. It does nothing unless the block is open."""
    lead: Callable[[int], None]
    """Open the block, work, and wait for the others. No Python runs meanwhile, so Ctrl-C cannot free their arrays."""


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Entry, array[int]]] = SimpleQueue()
        self._size = 0

    def invite(self, helpers: int, entry: Entry, block: "array[int]") -> None:
        while self._size < helpers:
            self._size += 1
            threading.Thread(target=self._serve, name="eaves", daemon=True).start()
        for _ in range(helpers):
            self._jobs.put((entry, block))

    def _serve(self) -> None:
        while True:
            entry, block = self._jobs.get()
            entry.work(block.buffer_info()[0])


_pool = _Pool()
_forked = False
_thread_count: int | None = None


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _pool, _forked
    _pool, _forked = _Pool(), True


os.register_at_fork(after_in_child=_start_afresh)


def set_num_threads(n: int) -> None:
    """Set how many threads serve NumPy arrays. Tensors follow `torch.get_num_threads()`."""
    global _thread_count
    if checks.integer("n", n) < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    _thread_count = int(n)


def get_num_threads() -> int:
    """How many threads serve NumPy arrays: by default OMP_NUM_THREADS, or the cores that this process may use."""
    global _thread_count
    if _thread_count is None:
        asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        _thread_count = (int(asked) if asked.isdecimal() else 0) or cores
    return _thread_count


def run(entry: Entry, block: "array[int]", nbytes: int, threads: int, prefer_openmp: bool) -> None:
    address, tasks = block.buffer_info()[0], block[TASK_COUNT]
    if nbytes < _WORTH_OPENMP or threads == 1 or tasks == 1:
        return entry.lead(address)
    parallel = _openmp_parallel() if prefer_openmp and not _forked else None
    # Small work is cut once for each thread, so that a core meets the same data, in its own cache, at each launch.
    shares = threads if parallel and nbytes < threads * _STAYS_IN_CACHE else threads * _CHUNKS_PER_THREAD
    block[CHUNK] = ceil_div(tasks, shares)
    if parallel:
        block[IS_OPEN] = 1
        return parallel(entry.work, address, threads, 0)
    _pool.invite(min(threads - 1, tasks - 1, nbytes // _WORTH_POOL), entry, block)
    return entry.lead(address)


@cache
def _openmp_parallel() -> Any:
    """The OpenMP runtime that PyTorch has loaded, if any: its threads spin between operations, so we use them."""
    try:
        parallel = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).GOMP_parallel
    except OSError:
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel
