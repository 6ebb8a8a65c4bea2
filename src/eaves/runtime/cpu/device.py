"""The CPU as a device: its limits, and a launch's code and arguments."""

import struct
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cpu import launcher
from eaves.runtime.cpu.compiler import compiler
from eaves.runtime.cpu.launcher import KernelCall, Word
from eaves.runtime.cpu.machine import machine
from eaves.runtime.cpu.simd.entry import form_of, trace
from eaves.runtime.plan import GpuKernel, Launch, Scalar, Target, Tasks
from eaves.runtime.symbolic import example, traceable
from eaves.runtime.view import View

# Planners choose non-temporal stores by this size. It is fixed, because other cores and processes share the real cache.
_CACHE_BYTES = 16 << 20


class Processor:
    """Compiles each variant of a CPU kernel once, and runs launches on the calling thread and its workers."""

    def __init__(self) -> None:
        host = machine()
        self.target = Target("cpu", host.name, _CACHE_BYTES, host.vector_bytes, vector_registers=host.vector_registers)
        self._entries: dict[Hashable, int] = {}

    def __str__(self) -> str:
        return "the CPU"

    def bind(self, launches: Sequence[Launch], slot_codes: str) -> Runner:
        return launcher.bind([self._call(launch) for launch in launches], slot_codes)

    def _call(self, launch: Launch) -> KernelCall:
        assert isinstance(launch.geometry, Tasks)
        words = [word for argument in launch.arguments.values() for word in _words(argument)]
        return KernelCall(self._entry(launch), launch.geometry, words)

    def _entry(self, launch: Launch) -> int:
        """The address of the launch's compiled function."""
        kernel = launch.code
        assert not isinstance(kernel, GpuKernel)
        forms = tuple((name, form_of(value)) for name, value in launch.arguments.items())
        variant = tuple(launch.constants.items()), forms, launch.real
        if (kernel, variant) not in self._entries:
            (self._entries[kernel, variant],) = compiler().load(kernel, variant, lambda: trace(launch), ["work"])
        return self._entries[kernel, variant]


def _words(argument: Any) -> list[Word]:
    """An argument as `simd/entry.py` reads it."""
    if isinstance(argument, View):
        return [Word(argument.offset, argument.slot), *map(Word, (*argument.shape, *argument.strides))]
    if isinstance(argument, Scalar):
        return [Word(0, argument.slot)]
    if isinstance(argument, tuple):
        return [word for item in argument for word in _words(item)]
    if isinstance(example(argument), float):
        return [Word(_bits(argument))]
    return [] if argument is None else [Word(argument)]


@traceable
def _bits(number: Any) -> int:
    (bits,) = struct.unpack("q", struct.pack("d", number))
    return bits


processor = cache(Processor)
