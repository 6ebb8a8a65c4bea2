"""From LLVM's text to machine code in this process, by way of the cache on disk."""

import hashlib
import inspect
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from eaves.runtime.cache import cached
from eaves.runtime.cpu.machine import machine


class Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._llvm = llvm.Target.from_default_triple().create_target_machine(
            machine().name, machine().feature_flags, reloc="pic", codemodel="small"
        )
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._libraries: list[Any] = []  # The code lives as long as these do.

    def load(
        self,
        origin: Callable[..., Any],
        variant: Hashable,
        emit: Callable[[], str],
        exports: Sequence[str],
        imports: Mapping[str, int] | None = None,
    ) -> list[int]:
        """The addresses of the exported functions. `emit` runs only if this variant of `origin` is not on disk."""
        sources = _digest(Path(__file__).parent), _digest(Path(inspect.getfile(origin)).parent)
        host = machine().name, machine().feature_flags, llvmlite.__version__
        key = repr((origin.__module__, origin.__name__, variant, sources, host))
        builder = llvm.JITLibraryBuilder().add_current_process()
        builder.add_object_img(cached("cpu", key, lambda: self._compile(emit())))
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        self._libraries.append(builder.link(self._linker, uuid.uuid4().hex))
        return [self._libraries[-1][name] for name in exports]

    def _compile(self, text: str) -> bytes:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self._llvm.triple, str(self._llvm.target_data)
        module.verify()
        # Kernels come vectorized and unrolled as they should be.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._llvm, options)
        builder.getModulePassManager().run(module, builder)
        return self._llvm.emit_object(module)


@cache
def _digest(folder: Path) -> str:
    """A kernel depends on the helpers beside it too, so any change in its folder makes it stale."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


compiler = cache(Compiler)
