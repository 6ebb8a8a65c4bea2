"""PyOpenCL arrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from eaves.runtime.arrays.host import packed
from eaves.runtime.arrays.kind import Allocator, Kind, Operand
from eaves.runtime.dtypes import float32, float64, native
from eaves.runtime.gpu.opencl import Submission, opencl_device
from eaves.runtime.view import ALIGNMENT, View


class OpenCLKind(Kind):
    def identify(self, array: Any) -> tuple[int, Hashable]:
        address, writable = _locate(array)
        return address, (array.dtype, array.shape, array.strides, address % ALIGNMENT, writable, _device(array))

    def describe(self, name: str, array: Any) -> Operand:
        address, writable = _locate(array)
        dtype, swapped = native(array.dtype)
        return Operand(_device(array), address, dtype, array.shape, array.strides, writable, swapped)

    def allocator(self, lead: Any, view: View) -> Allocator:
        strides = tuple(stride * view.itemsize for stride in view.strides)
        return lambda lead: (Array(lead.queue, view.shape, view.dtype, strides=strides, allocator=lead.allocator), 0)

    def upload(self, name: str, array: np.ndarray, lead: Any) -> Any:
        if array.dtype == float64 and not _device(lead).target.fp64:
            array = array.astype(float32)
        array = packed(array)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        buffer = cl.Buffer(lead.context, flags, hostbuf=array) if array.size else None
        return Array(lead.queue, array.shape, array.dtype, data=buffer)

    def stream(self, arrays: list[Any], changed: list[int]) -> Submission:
        return Submission(arrays[0].queue, arrays, [arrays[slot] for slot in changed])


def _device(array: Any) -> Any:
    if array.queue is None:
        raise ValueError("a PyOpenCL array must have a queue, not None: use with_queue()")
    return opencl_device(array.context, array.queue.device)


def _locate(array: Any) -> tuple[int, bool]:
    """An address that serves to find overlap and alignment, and whether kernels may write there."""
    memory = array.base_data
    if memory is None:
        return 0, True
    if isinstance(memory, cl.SVMPointer):
        return memory.svm_ptr + array.offset, True
    # Buffers have no address, so each gets a range of its own. A sub-buffer lies in its parent's.
    parent = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    start = memory.int_ptr << 64 if parent is None else (parent.int_ptr << 64) + memory.get_info(cl.mem_info.OFFSET)
    return start + array.offset, not memory.get_info(cl.mem_info.FLAGS) & cl.mem_flags.READ_ONLY


KIND = OpenCLKind()
