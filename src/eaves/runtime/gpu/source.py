"""Turns a launch into the text that a compiler gets, and its arguments into bytes.

A kernel is written `KERNEL name(parameters)`, with its braces alone on their lines. A pointer to `name_t` takes a view
of any type, and `name_t` becomes that type. Other parameters are plain pointers, `real`, `int`, `i64` or `Dims`.
A `typedef struct` whose fields are all `i64`, or all `real`, takes a named tuple with the same fields.
"""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from eaves.runtime import symbolic
from eaves.runtime.dtypes import NAMES, DType, float64
from eaves.runtime.plan import GpuKernel, Grid, Launch, Target
from eaves.runtime.view import View

MOST_DIMS = 6

_PRELUDE = Path(__file__).parent / "prelude"
_KERNEL = re.compile(r"^KERNEL (\w+)\((.*?)\)\n\{(.*?)^\}", re.MULTILINE | re.DOTALL)
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_STRUCT = re.compile(r"^typedef struct \{([^}]*)\} (\w+);", re.MULTILINE)
_COMMENT = re.compile(r"//.*")
_ELEMENTS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int8": "s8",
    "uint8": "s8",
    "int16": "f16",  # Kernels only move these, bit for bit.
    "uint16": "f16",
    "int32": "s32",
    "uint32": "s32",
    "int64": "s64",
    "uint64": "s64",
}


@dataclass(frozen=True)
class Parameter:
    """One parameter in a kernel's declaration."""

    name: str
    type: str
    is_pointer: bool
    fields: tuple["Parameter", ...] = ()
    """The members, if the type is a struct."""

    def pack(self, value: Any, launch: Launch) -> bytes:
        """The bytes that the kernel takes for a value that is no pointer."""
        if self.type == "Dims":
            return symbolic.pack(f"{MOST_DIMS}q", *value, *[0] * (MOST_DIMS - len(value)))
        if self.fields:
            return symbolic.joined(field.pack(getattr(value, field.name), launch) for field in self.fields)
        if self.type == "real":
            return symbolic.traceable(_real_bytes)(launch.real, value)
        return symbolic.pack({"int": "i", "i64": "q"}[self.type], value)


def _real_bytes(real: DType, value: float) -> bytes:
    return real.type(value).tobytes()


@dataclass(frozen=True)
class Variant:
    """All that decides a kernel's compiled code, but for the device."""

    kernel: GpuKernel
    constants: tuple[tuple[str, int | str], ...]
    """Each becomes a macro. A string is a C identifier."""
    types: tuple[tuple[str, str], ...]

    @staticmethod
    def of(launch: Launch) -> "Variant":
        kernel, grid = launch.code, launch.geometry
        assert isinstance(kernel, GpuKernel)
        assert isinstance(grid, Grid)
        declared = parameters(kernel)
        assert {parameter.name for parameter in declared} == set(launch.arguments), f"arguments of {kernel.name}"
        tensors = [(p.type, launch.arguments[p.name]) for p in declared if p.is_pointer and p.type.endswith("_t")]
        given = {(name, _ELEMENTS[NAMES[view.dtype]]) for name, view in tensors if isinstance(view, View)}
        assert len(given) == len(dict(given)), f"views that share a type in {kernel.name} differ in dtype"
        constants = {
            "VEC": 1,
            **launch.constants,
            "BLOCK_SIZE": grid.threads,
            "CLUSTER": grid.cluster,
            "MIN_BLOCKS": grid.min_blocks,
            "SHARED_BYTES": grid.shared_bytes if launch.backend == "opencl" else 0,
            "REAL_IS_DOUBLE": launch.real == float64,
        }
        types = {name: _ELEMENTS[NAMES[launch.real]] for name, _ in tensors} | dict(given)
        macros = {name: value if isinstance(value, str) else int(value) for name, value in constants.items()}
        return Variant(kernel, tuple(macros.items()), tuple(types.items()))

    def text(self, target: Target) -> str:
        """The whole translation unit: macros, the prelude, and the kernel's file without its other kernels."""
        device = {
            "ARCH": target.arch,
            "HAS_FP64": int(target.fp64),
            "HAS_SUBGROUPS": int(target.subgroups),
            "MOST_DIMS": MOST_DIMS,
        }
        defines = [f"#define {name} {value}" for name, value in (*device.items(), *self.constants)]
        prelude = [_read(_PRELUDE / f"{part}.cl") for part in (target.backend, "math", "memory", "reduce")]
        types = [f"typedef {element} {name};" for name, element in self.types]
        code = _KERNEL.sub(lambda match: self._entry(match, target), _read(self.kernel.path))
        return "\n".join([*defines, *prelude, *types, code])

    def _entry(self, match: re.Match[str], target: Target) -> str:
        name, declarations, body = match.groups()
        if name != self.kernel.name:
            return "\n" * match[0].count("\n")
        if target.backend != "opencl":
            return f"KERNEL {self.kernel.symbol}({declarations})\n{{{body}}}"
        # OpenCL passes whole buffers, so each pointer gets a byte offset too.
        pointers = [parameter for parameter in parameters(self.kernel) if parameter.is_pointer]
        offsets = "".join(f", i64 {p.name}_byte_offset" for p in pointers)
        shifts = "".join(
            f"{p.name} = (GLOBAL {p.type} *)((GLOBAL char *){p.name} + {p.name}_byte_offset);" for p in pointers
        )
        return f"KERNEL {self.kernel.symbol}({declarations}{offsets})\n{{{shifts}{body}}}"


@cache
def parameters(kernel: GpuKernel) -> tuple[Parameter, ...]:
    """What a kernel declares, in order."""
    declarations = {match[1]: match[2] for match in _KERNEL.finditer(_read(kernel.path))}[kernel.name]
    structs = {name: body for body, name in _STRUCT.findall(_COMMENT.sub("", _read(kernel.path)))}
    found = []
    for declaration in _COMMENT.sub("", declarations).split(","):
        *_, type_name, name = (word for word in re.findall(r"\w+", declaration) if word != "RESTRICT")
        is_pointer = "*" in declaration
        fields = _members(structs[type_name]) if type_name in structs and not is_pointer else ()
        found.append(Parameter(name, type_name, is_pointer, fields))
    return tuple(found)


def _members(body: str) -> tuple[Parameter, ...]:
    """The members of a struct. They have one type, so that no padding lies between them."""
    (type_name,) = {declaration.split()[0] for declaration in body.split(";") if declaration.strip()}
    return tuple(Parameter(name, type_name, False) for name in re.findall(r"(\w+)[,;]", body))


@cache
def _read(path: Path) -> str:
    # The loader that found this module can also read from a zip file. Git on Windows checks lines out with CRLF.
    loader: Any = __spec__.loader
    text = loader.get_data(os.path.normpath(path)).decode().replace("\r\n", "\n")

    def included(match: re.Match[str]) -> str:
        line = text.count("\n", 0, match.end()) + 2
        return f'{_read(path.parent / match[1])}\n#line {line} "{path.name}"'

    return f'#line 1 "{path.name}"\n{_INCLUDE.sub(included, text)}'
