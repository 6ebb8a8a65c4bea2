"""Makes PoCL build Eaves' kernels in two thirds of the time.

For every program, PoCL parses the declarations of all of OpenCL's built-in functions. Here it gets that same header,
less the functions that the program never names. The compiled code is the same.
"""

import re
from functools import cache
from pathlib import Path

import pyopencl as cl

_COMMENT_OR_INCLUDE = re.compile(r"/\*.*?\*/|//[^\n]*|#include [^\n]*", re.DOTALL)
_DECLARATION = re.compile(r"^[\w ]+ __ovld [^(;#]*?(\w+)\s*\([^;#]*\);\s*\n", re.MULTILINE)
_HEADER_GUARD = "_OPENCL_H_"


class ShortHeaderProgram(cl.Program):
    """A stand-in for PyOpenCL's class. It changes only Eaves' programs, and only on PoCL."""

    def __init__(self, context, source=None, *more):
        is_eaves = isinstance(source, str) and "KERNEL eaves_" in source
        is_pocl = is_eaves and context.devices[0].platform.name == "Portable Computing Language"
        self._has_own_header = is_pocl and bool(_header())
        if self._has_own_header:
            source = _header_with(_built_in_functions().intersection(re.findall(r"\w+", source))) + source
        super().__init__(context, source, *more)

    def build(self, options=None, *arguments, **keywords):
        if self._has_own_header:
            options = [*options, f"-D{_HEADER_GUARD}"]
        return super().build(options, *arguments, **keywords)


@cache
def _header_with(functions):
    text = _DECLARATION.sub(lambda match: match[0] if match[1] in functions else "", _header())
    return f"#undef {_HEADER_GUARD}\n{text}\n"


@cache
def _built_in_functions():
    return frozenset(_DECLARATION.findall(_header()))


@cache
def _header():
    """The text of `opencl-c.h` of the PoCL that this process has loaded, or nothing if it is not in the usual place."""
    libraries = re.findall(r"/\S*/libpocl\.so", Path("/proc/self/maps").read_text())
    paths = (folder / "share/pocl/include/opencl-c.h" for library in libraries for folder in Path(library).parents)
    return next((_COMMENT_OR_INCLUDE.sub("", path.read_text()) for path in paths if path.exists()), "")
