"""Compile and launch through PyOpenCL. It and the OpenCL drivers keep compiled programs on disk themselves."""

import os
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from eaves.runtime.arrays.kind import Runner
from eaves.runtime.gpu.source import Variant, parameters
from eaves.runtime.plan import Grid, Launch, Target
from eaves.runtime.view import View

_BYTES = np.dtype("V8")


class Submission(NamedTuple):
    queue: Any
    arrays: list[Any]
    """By slot."""
    written: list[Any]


class OpenCLDevice:
    def __init__(self, context: Any, device: Any) -> None:
        extensions = device.extensions.split()
        is_nvidia = "cl_nv_device_attribute_query" in extensions
        # Sub-groups are no part of OpenCL C 1.2, which is what a compiler takes unless it is told otherwise.
        version = device.version.split()[1]
        subgroups = "cl_khr_subgroups" in extensions and version >= "2.0"
        self.target = Target(
            backend="opencl",
            name=device.name.strip(),
            cache_bytes=device.global_mem_cache_size,
            fp64="cl_khr_fp64" in extensions,
            units=device.max_compute_units,
            # Elsewhere a kernel with many registers may not reach the device's own limit.
            max_threads=_power_of_two_up_to(min(device.max_work_group_size, 1024 if is_nvidia else 256)),
            shared_bytes=min(device.local_mem_size, 48 << 10),
            arch=10 * device.compute_capability_major_nv + device.compute_capability_minor_nv if is_nvidia else 0,
            subgroups=subgroups,
        )
        self._options = [f"-cl-std=CL{'3.0' if version >= '3.0' else '2.0'}"] if subgroups else []
        if "PoCL 7." in device.platform.version:
            # Its default way of running a group as loops gives wrong results for some kernels with barriers.
            os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")
        self._context, self._device = context, device
        self._kernels: dict[Variant, Any] = {}
        self._lock = threading.Lock()  # A kernel object holds its arguments.

    def __str__(self) -> str:
        return f"{self.target.name} (OpenCL context {self._context.int_ptr:#x})"

    def bind(self, launches: Sequence[Launch]) -> Runner:
        calls = [_Call(self._kernel(launch), launch) for launch in launches]

        def run(addresses: Sequence[int], submission: Submission) -> None:
            events = [event for array in submission.arrays if array is not None for event in array.events]
            with self._lock:
                for call in calls:
                    events = [call(submission, events)]
            for array in submission.written:
                # The last event follows the array's earlier ones. `add_event` would wait once a dozen pile up.
                array.events[:] = events

        return run

    def _kernel(self, launch: Launch) -> Any:
        variant = Variant.of(launch)
        if variant not in self._kernels:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self._context, variant.text(self.target)).build(self._options, [self._device])
            kernel = cl.Kernel(program, launch.kernel)
            # Told that scalars come as bytes, PyOpenCL does not try each other kind first, at 15 µs apiece.
            declared = parameters(launch.code)
            scalars = [None if parameter.is_pointer else _BYTES for parameter in declared]
            kernel.set_scalar_arg_dtypes(scalars + [_BYTES] * sum(parameter.is_pointer for parameter in declared))
            self._kernels[variant] = kernel
        return self._kernels[variant]


class _Call:
    def __init__(self, kernel: Any, launch: Launch) -> None:
        assert isinstance(launch.geometry, Grid)
        self._kernel = kernel
        self._sizes = (launch.geometry.groups * launch.geometry.threads,), (launch.geometry.threads,)
        self._values: list[bytes | None] = []
        self._views: list[tuple[int, int, View]] = []
        declared = parameters(launch.code)
        offsets: list[bytes] = []
        for index, parameter in enumerate(declared):
            value = launch.arguments[parameter.name]
            self._values.append(None if parameter.is_pointer else parameter.pack(value, launch))
            if isinstance(value, View):
                self._views.append((index, len(declared) + len(offsets), value))
            if parameter.is_pointer:
                offsets.append(bytes(8))
        self._values += offsets

    def __call__(self, submission: Submission, events: list[Any]) -> Any:
        values: list[Any] = list(self._values)
        for buffer_index, offset_index, view in self._views:
            array = submission.arrays[view.slot]
            values[buffer_index], values[offset_index] = array.base_data, np.int64(array.offset + view.offset)
        return self._kernel(submission.queue, *self._sizes, *values, wait_for=events)


def _power_of_two_up_to(n: int) -> int:
    return 1 << (n.bit_length() - 1)


opencl_device = cache(OpenCLDevice)
