"""An OpenCL device, with PyOpenCL arrays."""

from functools import cached_property, partial
from math import ceil, prod
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from numpy.typing import NDArray
from pyopencl.tools import ImmediateAllocator, MemoryPool

from eaves.bench.devices.base import Array, Call, Device, memory_refusal

SOURCE = """
kernel void copy(global uint4 *target, global const uint4 *source) {
    target[get_global_id(0)] = source[get_global_id(0)];
}

kernel void gather(global uchar *target, global const uchar *source, global const long *offsets, int itemsize) {
    size_t item = get_global_id(0);
    for (int byte = 0; byte < itemsize; byte++) target[item * itemsize + byte] = source[offsets[item] + byte];
}
"""
VECTOR_SIZE = 16
LARGER_THAN_CACHE = 128 << 20  # It is fixed, because NVIDIA reports its first-level caches as the global one.


class OpenCl(Device):
    backend = "opencl"

    def __init__(self, device: cl.Device) -> None:
        self.device = device
        self.hardware = f"{device.name.strip()} ({device.platform.name})"
        self.is_gpu = not device.type & cl.device_type.CPU

    @cached_property
    def _context(self) -> cl.Context:
        """The device keeps this: on Intel's runtime, a queue does not keep its context alive."""
        return cl.Context([self.device])

    @cached_property
    def _queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    @cached_property
    def _pool(self) -> Any:
        """Results reuse freed buffers, as they do under PyTorch's allocator."""
        return MemoryPool(ImmediateAllocator(self._queue))

    @cached_property
    def _kernels(self) -> dict[str, cl.Kernel]:
        return {kernel.function_name: kernel for kernel in cl.Program(self._context, SOURCE).build().all_kernels()}

    @cached_property
    def _flush_cache(self) -> partial[cl.Event]:
        return self._copy(min(LARGER_THAN_CACHE, self.device.global_mem_size // 16))

    def upload(self, host: NDArray[Any]) -> Array:
        return self.tile(host.ravel(), host.shape, tuple(range(host.ndim)))

    def download(self, array: Array) -> NDArray[Any]:
        # PyOpenCL reads only contiguous arrays, so a kernel gathers the items by their offsets.
        steps = (np.arange(length) * stride for length, stride in zip(array.shape, array.strides, strict=True))
        offsets = self.upload(np.asarray(sum(np.ix_(*steps), array.offset)))
        host = np.empty(array.shape, array.dtype)
        gathered = self._pool(host.nbytes)
        arguments = gathered, array.base_data, offsets.data, np.int32(host.itemsize)
        self._kernels["gather"](self._queue, (host.size,), None, *arguments)
        cl.enqueue_copy(self._queue, host.reshape(-1).view(np.uint8), gathered)
        return host

    def tile(self, block: NDArray[Any], shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        array = cl_array.Array(self._queue, shape, block.dtype, allocator=self._pool)
        buffer: Any = array.base_data
        first = block[: prod(shape)].view(np.uint8)
        cl.enqueue_copy(self._queue, buffer, first)
        filled = first.size
        while filled < array.nbytes:
            count = min(filled, array.nbytes - filled)
            cl.enqueue_copy(self._queue, buffer, buffer, byte_count=count, dst_offset=filled)
            filled += count
        return array.transpose(axes)

    def copies(self, size: int) -> list[Call]:
        copy = self._copy(size)
        _, _, _, target, source = copy.args
        return [copy, partial(cl.enqueue_copy, self._queue, target, source, byte_count=size)]

    def refusal(self, dtype: str, size: int, tensors: float) -> str | None:
        if dtype == "float64" and not self.device.double_fp_config:
            return "the device has no float64"
        if size > self.device.max_mem_alloc_size:
            return f"one tensor {memory_refusal(size, self.device.max_mem_alloc_size)}"
        self._pool.free_held()  # The buffers that the last workload left have the wrong sizes.
        return memory_refusal(size * tensors, self.device.global_mem_size)

    def wait(self) -> None:
        self._queue.finish()

    def repeat(self, call: Call, repeats: int, launch_seconds: float) -> list[float]:
        flush, stamp = self._flush_cache(), self._copy(VECTOR_SIZE)
        flush.wait()
        # The device stays busy while the host queues the call, so no launch cost falls between the stamps.
        flushes = ceil((2 * launch_seconds + 2e-4) * 1e9 / (flush.profile.end - flush.profile.start))
        spans = []
        for _ in range(repeats):
            for _ in range(flushes):
                before = self._flush_cache()
            self._queue.flush()
            call()
            spans.append((before, stamp()))  # The stamp is a kernel, since some drivers give a marker no times.
        self.wait()
        return [(after.profile.start - before.profile.end) / 1e9 for before, after in spans]

    def _copy(self, size: int) -> partial[cl.Event]:
        vectors = ceil(size / VECTOR_SIZE / 256) * 256  # A round number leaves the driver free to size its blocks.
        target, source = (self._pool(vectors * VECTOR_SIZE) for _ in range(2))
        cl.enqueue_fill_buffer(self._queue, source, np.ones(1, np.uint32), 0, vectors * VECTOR_SIZE)
        return partial(self._kernels["copy"], self._queue, (vectors,), None, target, source)


def platforms() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.LogicError:  # This is how OpenCL says that no driver is installed.
        return []
