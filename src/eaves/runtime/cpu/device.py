"""The CPU as a device: compile a launch, load it, and pack its arguments."""

import ctypes
import hashlib
import inspect
import struct
import uuid
from array import array
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cache import cached
from eaves.runtime.cpu import threads
from eaves.runtime.cpu.machine import machine
from eaves.runtime.cpu.simd.entry import form_of, trace
from eaves.runtime.plan import Launch, Target, Tasks
from eaves.runtime.view import View

# Outputs past this size are written round the cache. Real sizes vary, and other cores share them.
_CACHE_BYTES = 16 << 20
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Processor:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        host = machine()
        self.target = Target("cpu", host.name, _CACHE_BYTES, host.vector_bytes, vector_registers=host.vector_registers)
        self._llvm = llvm.Target.from_default_triple().create_target_machine(
            host.name, host.feature_flags, reloc="pic", codemodel="small"
        )
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._libraries: list[Any] = []  # The code lives as long as these do.
        self._entries: dict[Hashable, threads.Entry] = {}

    def __str__(self) -> str:
        return "the CPU"

    def bind(self, launches: Sequence[Launch]) -> Runner:
        calls = [(self._entry(launch), *_block(launch)) for launch in launches]

        def run(addresses: list[int], team: tuple[int, bool]) -> None:
            count, prefer_openmp = team
            for entry, template, pointers, nbytes in calls:
                block = template[:]
                for word, slot, offset in pointers:
                    block[word] = addresses[slot] + offset
                threads.run(entry, block, nbytes, count, prefer_openmp)

        return run

    def optimized(self, launch: Launch) -> Any:
        module = llvm.parse_assembly(trace(launch))
        module.triple, module.data_layout = self._llvm.triple, str(self._llvm.target_data)
        module.verify()
        # Kernels come vectorized and unrolled as they should be.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._llvm, options)
        builder.getModulePassManager().run(module, builder)
        return module

    def _entry(self, launch: Launch) -> threads.Entry:
        forms = tuple((name, form_of(value)) for name, value in launch.arguments.items())
        variant = (launch.code, tuple(launch.constants.items()), forms, launch.real)
        if variant not in self._entries:
            sources = _digest(Path(__file__).parent), _digest(Path(inspect.getfile(launch.code)).parent)  # type: ignore[arg-type]
            host = machine().name, machine().feature_flags, llvmlite.__version__
            key = repr((launch.code.__module__, launch.kernel, variant[1:], sources, host))
            code = cached("cpu", key, lambda: self._llvm.emit_object(self.optimized(launch)))
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            library = builder.export_symbol("work").export_symbol("lead").link(self._linker, uuid.uuid4().hex)
            self._libraries.append(library)
            self._entries[variant] = threads.Entry(_FUNCTION(library["work"]), _FUNCTION(library["lead"]))
        return self._entries[variant]


@cache
def _digest(folder: Path) -> str:
    """A kernel depends on the helpers beside it too, so any change in its folder makes it stale."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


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
