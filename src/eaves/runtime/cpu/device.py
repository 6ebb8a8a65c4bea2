"""The CPU as a device: its limits, and a launch's code and arguments."""

import ctypes
import struct
from array import array
from collections.abc import Hashable, Sequence
from functools import cache

from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cpu import threads
from eaves.runtime.cpu.compiler import compiler
from eaves.runtime.cpu.machine import machine
from eaves.runtime.cpu.simd.entry import form_of, trace
from eaves.runtime.plan import GpuKernel, Launch, Target, Tasks
from eaves.runtime.view import View

# Outputs past this size are written round the cache. Real sizes vary, and other cores share them.
_CACHE_BYTES = 16 << 20
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Processor:
    def __init__(self) -> None:
        host = machine()
        self.target = Target("cpu", host.name, _CACHE_BYTES, host.vector_bytes, vector_registers=host.vector_registers)
        self._entries: dict[Hashable, threads.Entry] = {}

    def __str__(self) -> str:
        return "the CPU"

    def bind(self, launches: Sequence[Launch]) -> Runner:
        calls = [(self._entry(launch), *_block(launch)) for launch in launches]

        def run(addresses: Sequence[int], team: tuple[int, bool]) -> None:
            count, prefer_openmp = team
            for entry, template, pointers, nbytes in calls:
                block = template[:]
                for word, slot, offset in pointers:
                    block[word] = addresses[slot] + offset
                threads.run(entry, block, nbytes, count, prefer_openmp)

        return run

    def _entry(self, launch: Launch) -> threads.Entry:
        kernel = launch.code
        assert not isinstance(kernel, GpuKernel)
        forms = tuple((name, form_of(value)) for name, value in launch.arguments.items())
        variant = tuple(launch.constants.items()), forms, launch.real
        if (kernel, variant) not in self._entries:
            addresses = compiler().load(kernel, variant, lambda: trace(launch), threads.Entry._fields)
            self._entries[kernel, variant] = threads.Entry(*map(_FUNCTION, addresses))
        return self._entries[kernel, variant]


def _block(launch: Launch) -> tuple["array[int]", list[tuple[int, int, int]], int]:
    """The words that `trace` reads, where the addresses go among them, and the launch's size."""
    tasks = launch.geometry
    assert isinstance(tasks, Tasks)
    block = array("q", [0] * threads.HEADER_WORDS)
    block[threads.TASK_COUNT] = block[threads.CHUNK] = tasks.count
    pointers = []
    for value in launch.arguments.values():
        if isinstance(value, View):
            pointers.append((len(block), value.slot, value.offset))
            block.extend((0, *value.shape, *value.strides))
        elif isinstance(value, float):
            block.frombytes(struct.pack("d", value))
        elif value is not None:
            block.extend(value if isinstance(value, tuple) else (value,))
    return block, pointers, tasks.nbytes


processor = cache(Processor)
