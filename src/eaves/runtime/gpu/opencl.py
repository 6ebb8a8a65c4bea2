"""Compiles and launches through PyOpenCL. It and the OpenCL drivers keep compiled programs on disk themselves."""

import os
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from eaves.runtime.arrays.kind import Runner
from eaves.runtime.gpu.source import Variant, parameters
from eaves.runtime.plan import Grid, Launch, LaunchRefused, Scalar, Target
from eaves.runtime.stacks import on_large_stack
from eaves.runtime.view import View

_BYTES = np.dtype("V8")


class Submission(NamedTuple):
    """One call's queue, its arrays by slot, and those of them that it writes."""

    queue: Any
    arrays: list[Any]
    written: list[Any]


class _ScratchArray(Array):
    """Memory that only one call's kernels use."""


class _Scratch:
    """Holds scratch arrays until their kernels have ended, since a memory pool would give them to another queue."""

    def __init__(self) -> None:
        self._in_use: list[Any] = []
        self._lock = threading.Lock()

    def take(self, queue: Any, nbytes: int, allocator: Any) -> Any:
        """Calls on one queue run in order, so they share an array and a long queue of them holds only one."""
        with self._lock:
            for index, array in enumerate(self._in_use):
                if array.queue == queue and array.nbytes >= nbytes:
                    return self._in_use.pop(index)
        return _ScratchArray(queue, (nbytes,), np.uint8, allocator=allocator)

    def hold(self, arrays: list[Any]) -> None:
        """Hold the pooled scratch among the arrays of a call that was just queued, and let go of what has ended."""
        pooled = [array for array in arrays if isinstance(array, _ScratchArray) and array.allocator is not None]
        with self._lock:
            self._in_use = [*filter(_is_pending, self._in_use), *pooled]


def _is_pending(held: Any) -> bool:
    return any(event.command_execution_status > cl.command_execution_status.COMPLETE for event in held.events)


class _HostMemory(NamedTuple):
    """Buffers over the host's memory, which is freed with their Python objects even if a kernel has yet to use it."""

    buffers: list[Any]
    events: list[Any]

    @staticmethod
    def of(arrays: list[Any], events: list[Any]) -> "_HostMemory":
        buffers = (array.base_data for array in arrays if array is not None)
        return _HostMemory([buffer for buffer in buffers if getattr(buffer, "hostbuf", None) is not None], events)


class OpenCLDevice:
    """One device of one context. It builds each variant of a kernel once."""

    def __init__(self, context: Any, device: Any) -> None:
        self.target = target_of(device)
        self.scratch = _Scratch()
        # A compiler takes OpenCL C 1.2 unless it is told otherwise, and only Intel's sub-groups exist there.
        version = "3.0" if _version(device) >= "3.0" else "2.0"
        self._options = [f"-cl-std=CL{version}"] if _has_standard_subgroups(device) else []
        if "PoCL 7." in device.platform.version:
            # Its default way of running a work-group as loops gives wrong results for some kernels with barriers.
            os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")
        self._context, self._device = context, device
        self._kernels: dict[Variant, Any] = {}
        self._host_memory: list[_HostMemory] = []
        self._lock = threading.Lock()  # A kernel object holds its arguments, so only one thread may set them.

    def __str__(self) -> str:
        return f"{self.target.name} (OpenCL context {self._context.int_ptr:#x})"

    def bind(self, launches: Sequence[Launch], slot_codes: str) -> Runner:
        calls = [_Call(self._kernel(launch), launch) for launch in launches]

        def run(addresses: Sequence[int], submission: Submission) -> None:
            queue = submission.queue
            events = [event for array in submission.arrays if array is not None for event in array.events]
            # Events order only the writes to an array. A pool also reuses memory that kernels still read, as soon as
            # its array is dropped, and that is safe only in order.
            needs_barriers = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
            with self._lock:
                if needs_barriers:
                    cl.enqueue_barrier(queue)
                for call in calls:
                    events = [call(addresses, submission, events)]
                if needs_barriers:
                    cl.enqueue_barrier(queue)
                used = _HostMemory.of(submission.arrays, events)
                self._host_memory = [*filter(_is_pending, self._host_memory), *([used] if used.buffers else [])]
            for array in submission.written:
                # The last event follows the array's earlier ones. `add_event` would wait once a dozen pile up.
                array.events[:] = events
            self.scratch.hold(submission.written)

        return run

    def _kernel(self, launch: Launch) -> Any:
        assert isinstance(launch.geometry, Grid)
        variant = Variant.of(launch)
        if variant not in self._kernels:
            self._kernels[variant] = on_large_stack(lambda: self._build(variant))
        most = self._most_threads(self._kernels[variant])
        if launch.geometry.threads > most:
            reason = f"{self.target.name} runs {variant.kernel.symbol} in work-groups of at most {most}"
            raise LaunchRefused(reason, {"max_threads": _power_of_two_up_to(most)})
        return self._kernels[variant]

    def _build(self, variant: Variant) -> Any:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self._context, variant.text(self.target)).build(self._options, [self._device])
        kernel = cl.Kernel(program, variant.kernel.symbol)
        # Told that scalars come as bytes, PyOpenCL does not try each other kind first, at 15 µs apiece.
        declared = parameters(variant.kernel)
        scalars = [None if parameter.is_pointer else _BYTES for parameter in declared]
        kernel.set_scalar_arg_dtypes(scalars + [_BYTES] * sum(parameter.is_pointer for parameter in declared))
        return kernel

    def _most_threads(self, kernel: Any) -> int:
        """A kernel that needs many registers may not reach the device's own limit."""
        if self.target.arch:
            # NVIDIA's compiler fits the registers to the required size, and its driver reports 256 regardless.
            return self.target.max_threads
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)


def target_of(device: Any) -> Target:
    """What planners may know of a PyOpenCL device."""
    extensions = device.extensions.split()
    is_nvidia = "cl_nv_device_attribute_query" in extensions
    return Target(
        backend="opencl",
        name=device.name.strip(),
        cache_bytes=device.global_mem_cache_size,
        fp64="cl_khr_fp64" in extensions,
        units=device.max_compute_units,
        # Only NVIDIA's kernels are tuned for larger work-groups, and CPU devices are slow to compile them.
        max_threads=_power_of_two_up_to(min(device.max_work_group_size, 1024 if is_nvidia else 256)),
        shared_bytes=min(device.local_mem_size, 48 << 10),
        arch=10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if is_nvidia else 0,
        subgroups=_has_standard_subgroups(device) or "cl_intel_subgroups" in extensions,
        # NVIDIA reports the local memory of one work-group, and other makers that of a whole compute unit.
        sm_shared_bytes=Target.sm_shared_bytes if is_nvidia else device.local_mem_size,
        sm_registers=device.registers_per_block_nv if is_nvidia else Target.sm_registers,
    )


def _version(device: Any) -> str:
    return device.version.split()[1]


def _has_standard_subgroups(device: Any) -> bool:
    return "cl_khr_subgroups" in device.extensions.split() and _version(device) >= "2.0"


class _Pointer(NamedTuple):
    """Where a view goes among a kernel's arguments: OpenCL takes its buffer and its offset apart."""

    view: View
    buffer_index: int
    offset_index: int


class _Call:
    """A built kernel with its arguments packed, but for the buffers and the scalars."""

    def __init__(self, kernel: Any, launch: Launch) -> None:
        assert isinstance(launch.geometry, Grid)
        self._kernel, self._real = kernel, launch.real
        self._sizes = (launch.geometry.blocks * launch.geometry.threads,), (launch.geometry.threads,)
        self._values: list[bytes | None] = []
        self._pointers: list[_Pointer] = []
        self._scalars: dict[int, Scalar] = {}
        declared = parameters(launch.code)
        offsets: list[bytes] = []
        for index, parameter in enumerate(declared):
            value = launch.arguments[parameter.name]
            if isinstance(value, Scalar):
                self._scalars[index] = value
            is_known = not (parameter.is_pointer or isinstance(value, Scalar))
            self._values.append(parameter.pack(value, launch) if is_known else None)
            if isinstance(value, View):
                self._pointers.append(_Pointer(value, index, len(declared) + len(offsets)))
            if parameter.is_pointer:
                offsets.append(bytes(8))
        self._values += offsets

    def __call__(self, addresses: Sequence[Any], submission: Submission, events: list[Any]) -> Any:
        values: list[Any] = list(self._values)
        for view, buffer_index, offset_index in self._pointers:
            array = submission.arrays[view.slot]
            values[buffer_index], values[offset_index] = array.base_data, np.int64(array.offset + view.offset)
        for index, scalar in self._scalars.items():
            values[index] = self._real.type(addresses[scalar.slot]).tobytes()
        return self._kernel(submission.queue, *self._sizes, *values, wait_for=events)


def _power_of_two_up_to(n: int) -> int:
    return 1 << (n.bit_length() - 1)


opencl_device = cache(OpenCLDevice)
