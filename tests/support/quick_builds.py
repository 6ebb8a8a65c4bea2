"""The tests compile thousands of kernel variants and run each for milliseconds, so they compile as quickly as they can.

With EAVES_TEST_OPTIMIZED=1, kernels are compiled as they are for users. Scripts that tests start always do that.
"""

import contextlib
import os

from eaves.runtime.cpu import compiler


def use():
    """Call this before the process compiles its first kernel."""
    if os.environ.get("EAVES_TEST_OPTIMIZED"):
        return
    # LLVM takes a tenth of the time without its optimizations. Both options are in the key of the disk cache.
    compiler._PASS_OPTIONS = compiler._PASS_OPTIONS | {"speed_level": 0}
    compiler._CODE_OPTIONS = compiler._CODE_OPTIONS | {"opt": 0}
    with contextlib.suppress(ImportError):
        import pocl

        pocl.cl.Program = pocl.ShortHeaderProgram
