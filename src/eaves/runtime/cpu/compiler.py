"""Compiles LLVM's text to machine code and links it into this process. The object files are cached on disk."""

import hashlib
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from eaves.runtime import system
from eaves.runtime.cache import cached
from eaves.runtime.cpu.machine import machine

_PACKAGE = Path(__file__).parents[2]

# Every choice that changes the object file of a given text belongs in these two, because they are in the cache's key.
_CODE_OPTIONS = system.CODE_OPTIONS
# Kernels are written with the vectors and the unrolling that they need.
_PASS_OPTIONS = {"speed_level": 2, "loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False}


class Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._llvm = llvm.Target.from_triple(machine().triple).create_target_machine(
            machine().name, machine().feature_flags, **_CODE_OPTIONS
        )
        host = self._llvm.triple, machine().name, machine().feature_flags
        self._settings = host, llvmlite.__version__, _CODE_OPTIONS, _PASS_OPTIONS
        self._linker = llvm.create_lljit_compiler(use_jit_link=system.HAS_JIT_LINK)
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
        builder = llvm.JITLibraryBuilder().add_current_process()
        builder.add_object_img(self._object_of_variant(origin, variant, emit))
        for name in exports:
            builder.export_symbol(name)
        for name, address in {**system.IMPORTS, **(imports or {})}.items():
            builder.import_symbol(name, address)
        self._libraries.append(builder.link(self._linker, uuid.uuid4().hex))
        return [self._libraries[-1][name] for name in exports]

    def _object_of_variant(self, origin: Callable[..., Any], variant: Hashable, emit: Callable[[], str]) -> bytes:
        """Emitting takes longer than reading the sources, so the sources are the first key.

        After any edit of them the variant is emitted again, but it is compiled only if its text has changed.
        """
        sources = _source_digests(origin)
        if sources is None:
            return self._object_of_text(emit())
        key = repr((origin.__module__, origin.__name__, variant, sources, self._settings))
        return cached("cpu", key, lambda: self._object_of_text(emit()))

    def _object_of_text(self, text: str) -> bytes:
        return cached("cpu", repr((text, self._settings)), lambda: self._compile(text))

    def _compile(self, text: str) -> bytes:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = self._llvm.triple, str(self._llvm.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options()
        for name, value in _PASS_OPTIONS.items():
            setattr(options, name, value)
        builder = llvm.create_pass_builder(self._llvm, options)
        builder.getModulePassManager().run(module, builder)
        return self._llvm.emit_object(module)


def _source_digests(kernel: Callable[..., Any]) -> list[str] | None:
    """A kernel depends on the runtime, on what the layers share, and on all of its own layer.

    The result is None unless those are source files on disk: a zip file or a frozen program has none.
    """
    path = Path(kernel.__code__.co_filename)
    if not (path.is_relative_to(_PACKAGE) and path.is_file()):
        return None
    layer = _PACKAGE.joinpath(*path.relative_to(_PACKAGE).parts[:2]) if path.is_relative_to(_PACKAGE / "ops") else path
    shared = ("runtime/cpu", "runtime/dtypes.py", "runtime/system.py", "runtime/view.py", "ops/common")
    return [_digest(_PACKAGE / source) for source in (*shared, layer)]


@cache
def _digest(source: Path) -> str:
    files = sorted(source.rglob("*.py")) if source.is_dir() else [source]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


compiler = cache(Compiler)
