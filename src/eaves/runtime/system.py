"""All that differs between Linux, macOS and Windows. Both branches below define the same names."""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

OWN_PROCESS = Path("/proc/self")
"""Where Linux describes this process. Other systems have no such folder."""

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_FLAGS_AFTER_NAME = 6  # The place of the flags in `stat`, among the fields after the program's name.


class Clock(NamedTuple):
    """How generated code calls `read_clock`: with these arguments, and then a pointer to the words that it writes."""

    arguments: tuple[int, ...]
    seconds_per_unit: tuple[float, ...]
    """For each of those 64-bit words."""


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


if sys.platform == "win32":
    CUDA_DRIVER, CUDNN = "nvcuda.dll", "cudnn64_{major}.dll"

    # llvmlite has no JITLink on Windows. The older linker takes ELF files, and may put their sections far apart.
    # This code model selects that format, and absolute addresses.
    HAS_JIT_LINK, CODE_OPTIONS = False, {"reloc": "default", "codemodel": "jitdefault"}

    libc, _kernel32 = ctypes.CDLL("ucrtbase.dll"), ctypes.WinDLL("kernel32.dll")
    _SYSTEM_FUNCTIONS = {
        "yield_core": _kernel32.SwitchToThread,
        "read_clock": _kernel32.QueryPerformanceCounter,
        "__chkstk": ctypes.WinDLL("ntdll.dll")["__chkstk"],  # LLVM calls it to touch each page of a large frame.
    }
    CLOCK = Clock((), (time.get_clock_info("perf_counter").resolution,))

    def at_fork(**hooks: Callable[[], Any]) -> None:
        """Windows has no fork."""

    def _openmp_function() -> Any:
        """PyTorch ships Intel's OpenMP, which has Microsoft's entry point in place of GNU's."""
        find_loaded = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(("GetModuleHandleW", _kernel32))
        handle = find_loaded("libiomp5md.dll")
        return ctypes.CDLL("libiomp5md.dll", handle=handle)["_vcomp_fork"] if handle else None

    def openmp_arguments(work: Any, argument: Any, threads: Any) -> tuple[Any, ...]:
        """`_vcomp_fork` takes no count. It uses the calling thread's, which `torch.get_num_threads()` reports."""
        is_parallel, argument_count = 1, 1
        return is_parallel, argument_count, work, argument

    def _process() -> Any:
        import psutil

        return psutil.Process()

    def allowed_cores() -> int:
        # An affinity mask covers one group of 64 processors, so a mask with all their bits restricts nothing.
        allowed, present = len(_process().cpu_affinity()), os.cpu_count() or 1
        return allowed if allowed < 64 else present

    def memory_bytes() -> int:
        import psutil

        return psutil.virtual_memory().total

    def peak_memory_bytes() -> int:
        return _process().memory_info().peak_wset

    def page_faults() -> int:
        return _process().memory_info().num_page_faults

else:
    import resource

    CUDA_DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.{major}"
    HAS_JIT_LINK, CODE_OPTIONS = True, {"reloc": "pic", "codemodel": "small"}

    libc = ctypes.CDLL(None)
    _SYSTEM_FUNCTIONS = {"yield_core": libc.sched_yield, "read_clock": libc.clock_gettime}
    CLOCK = Clock((time.CLOCK_MONOTONIC,), (1.0, 1e-9))

    at_fork = os.register_at_fork

    def _openmp_function() -> Any:
        """GNU's, LLVM's and Intel's OpenMP all have this function.

        The look-up goes through the libraries that PyTorch's extension module links to, whatever their names.
        """
        return ctypes.CDLL(getattr(sys.modules.get("torch._C"), "__file__", None), os.RTLD_NOLOAD).GOMP_parallel

    def openmp_arguments(work: Any, argument: Any, threads: Any) -> tuple[Any, ...]:
        """The arguments with which OpenMP's function runs `work(argument)` on so many threads."""
        flags = 0
        return work, argument, threads, flags

    def allowed_cores() -> int:
        """How many cores the scheduler may run this process on."""
        return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def memory_bytes() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def peak_memory_bytes() -> int:
        """The most memory that this process has held. macOS reports it in bytes, and Linux in kilobytes."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def page_faults() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


# Windows may have several C libraries loaded, each with its own heap, so the linker must not search for these.
_C_FUNCTIONS = {name: libc[name] for name in ("malloc", "calloc", "free", "memcpy", "memmove", "memset")}
IMPORTS = {name: address_of(function) for name, function in (_C_FUNCTIONS | _SYSTEM_FUNCTIONS).items()}
"""The functions that generated code may call, by name."""

HAS_HUGE_PAGES = sys.platform == "linux"


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    if sys.platform == "linux":
        skip = -address % mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(nbytes - skip), mmap.MADV_HUGEPAGE)


def openmp_function() -> int:
    """The address of the function that runs work on PyTorch's OpenMP threads, or 0. See `openmp_arguments`."""
    with suppress(OSError, AttributeError):
        return address_of(_openmp_function())
    return 0


def is_forked() -> bool:
    """Whether Linux says that this process is a copy of its parent. That holds even if Eaves was imported after."""
    if sys.platform != "linux":
        return False
    with suppress(OSError):
        fields = (OWN_PROCESS / "stat").read_bytes().rpartition(b")")[-1].split()
        return bool(int(fields[_FLAGS_AFTER_NAME]) & _FORKED_WITHOUT_EXEC)
    return False
