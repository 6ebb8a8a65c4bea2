"""The few calls of the CUDA driver that Eaves makes, through ctypes. They are the same in CUDA 12 and 13."""

import ctypes
from ctypes import Structure, byref, c_char_p, c_int, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from eaves.runtime import symbolic, system


class Status(IntEnum):
    OUT_OF_MEMORY = 2
    LAUNCH_OUT_OF_RESOURCES = 701
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    INVALID_CLUSTER_SIZE = 912


class DeviceAttribute(IntEnum):
    MAX_THREADS_PER_BLOCK = 1
    MULTIPROCESSOR_COUNT = 16
    L2_CACHE_SIZE = 38
    MAX_THREADS_PER_MULTIPROCESSOR = 39
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
    MAX_REGISTERS_PER_MULTIPROCESSOR = 82
    COOPERATIVE_LAUNCH = 95
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    MAX_BLOCKS_PER_MULTIPROCESSOR = 106
    CLUSTER_LAUNCH = 120
    MPS_ENABLED = 133


class FunctionAttribute(IntEnum):
    SHARED_SIZE_BYTES = 1
    MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14


class LaunchFlag(IntEnum):
    COOPERATIVE = 2
    PROGRAMMATIC_STREAM_SERIALIZATION = 6


class LaunchAttribute(Structure):
    """A `CUlaunchAttribute` whose value is one integer."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


def launch_config(blocks: int, threads: int, shared_bytes: int, flags: tuple[LaunchFlag, ...]) -> bytes:
    """A `CUlaunchConfig` without a stream."""
    attributes = ctypes.addressof(_attributes(flags))
    return symbolic.pack("7IPPI4x", blocks, 1, 1, threads, 1, 1, shared_bytes, 0, attributes, len(flags))


@cache
def _attributes(flags: tuple[LaunchFlag, ...]) -> "ctypes.Array[LaunchAttribute]":
    """The cache also keeps them alive."""
    return (LaunchAttribute * len(flags))(*(LaunchAttribute(flag, 0, (1,)) for flag in flags))


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(system.CUDA_DRIVER)


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise error_for(status)


def integer(function: str, *arguments: Any) -> int:
    """Call a function whose first parameter receives an integer."""
    result = c_int()
    call(function, byref(result), *arguments)
    return result.value


def handle(function: str, *arguments: Any) -> c_void_p:
    """Call a function whose first parameter receives a handle."""
    result = c_void_p()
    call(function, byref(result), *arguments)
    return result


def error_for(status: int) -> Exception:
    name = c_char_p()
    library().cuGetErrorName(status, byref(name))
    kind = MemoryError if status == Status.OUT_OF_MEMORY else RuntimeError
    return kind(f"the CUDA driver reported {name.value.decode() if name.value else status}")
