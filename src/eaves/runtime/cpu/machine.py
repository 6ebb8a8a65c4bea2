"""The processor that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

# What EAVES_CPU may ask for in place of the host's own instructions, as LLVM's processor and the features we test.
_LEVELS = {"avx2": ("x86-64-v3", ("avx2", "fma", "f16c")), "generic": ("generic", ())}


@dataclass(frozen=True)
class Machine:
    triple: str
    """LLVM's name for the architecture and the system, such as arm64-apple-darwin."""
    name: str
    features: frozenset[str]
    feature_flags: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))


@cache
def machine() -> Machine:
    triple, level = llvm.get_process_triple(), os.environ.get("EAVES_CPU")
    if not level:
        host = llvm.get_host_cpu_features()
        return Machine(triple, llvm.get_host_cpu_name(), frozenset(filter(host.get, host)), host.flatten())
    if level not in _LEVELS:
        raise ValueError(f"EAVES_CPU must be one of {', '.join(_LEVELS)}, not {level!r}")
    name, features = _LEVELS[level]
    return Machine(triple, name, frozenset(features), "")
