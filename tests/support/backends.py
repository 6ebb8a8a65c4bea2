"""Every kind of array behind one face, with guard bands round each array and poison in fresh memory."""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import settings
from numpy.lib.array_utils import byte_bounds

from eaves.runtime import symbolic
from eaves.runtime.arrays import kinds
from eaves.runtime.dtypes import bfloat16, float16, float32, float64

FLOATS = [float32, bfloat16, float16, float64]
POISON = 0xFF  # NaN in every float type
GUARD_BYTES = 256


class Backend:
    """`put` sends a NumPy array over with the strides and alignment that it has. `get` brings any array back."""

    name = kernels = ""
    takes_any_layout = True

    def __init__(self):
        self.guarded = []

    def put(self, array):
        if array is None:
            return None
        array = np.asarray(array)
        if not self.takes_any_layout and not is_plain(array):
            pytest.skip(f"{self.name} has no arrays that are reversed, unaligned or byte-swapped")
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        start = GUARD_BYTES + low % 64
        image = aligned_bytes(-(-(start + high - low + GUARD_BYTES) // 64) * 64)
        offset = start + array.ctypes.data - low
        np.ndarray(array.shape, array.dtype, image, offset, array.strides)[...] = array
        memory = self.upload(image)
        outside = np.ones(image.size, bool)
        np.ndarray((*array.shape, array.itemsize), bool, outside, offset, (*array.strides, 1))[...] = False
        self.guarded.append((memory, outside))
        return self.view(memory, offset, array)

    def check_guards(self):
        guarded, self.guarded = self.guarded, []
        for memory, outside in guarded:
            assert (self.get(memory)[outside] == POISON).all(), "a kernel wrote beside an array, or in its gaps"


def is_plain(array):
    return array.dtype.isnative and array.flags.aligned and all(stride >= 0 for stride in array.strides)


def aligned_bytes(count):
    block = np.full(count + 64, POISON, np.uint8)
    return block[-block.ctypes.data % 64 :][:count]


class NumPy(Backend):
    name, kernels = "numpy", "cpu"

    def upload(self, image):
        return image

    def view(self, memory, offset, like):
        return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array

    def poison(self, array):
        array.base[:] = POISON


class Torch(Backend):
    takes_any_layout = False

    def __init__(self, device):
        super().__init__()
        self.torch = pytest.importorskip("torch")
        if device == "cuda" and not self.torch.cuda.is_available():
            pytest.skip("no CUDA device")
        self.name, self.kernels, self.device = ("torch" if device == "cpu" else "cuda"), device, device

    def upload(self, image):
        return self.torch.from_numpy(image).to(self.device)

    def view(self, memory, offset, like):
        typed = memory.view(getattr(self.torch, like.dtype.name))
        return typed.as_strided(like.shape, [s // like.itemsize for s in like.strides], offset // like.itemsize)

    def get(self, tensor):
        assert tensor.device.type == self.device
        tensor = tensor.detach().cpu()
        return (
            tensor.view(self.torch.int16).numpy().view(bfloat16)
            if tensor.dtype == self.torch.bfloat16
            else tensor.numpy()
        )

    def poison(self, tensor):
        tensor.untyped_storage().fill_(POISON)
        return tensor


class CuPy(Backend):
    name, kernels = "cupy", "cuda"

    def __init__(self):
        super().__init__()
        self.cupy = pytest.importorskip("cupy")

    def upload(self, image):
        return self.cupy.asarray(image)

    def view(self, memory, offset, like):
        return self.cupy.ndarray(like.shape, like.dtype, memory.data + offset, like.strides)

    def get(self, array):
        assert isinstance(array, self.cupy.ndarray)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        memory = array.data.mem
        image = self.cupy.ndarray(memory.size, np.uint8, self.cupy.cuda.MemoryPointer(memory, 0)).get()
        return np.ndarray(array.shape, array.dtype, image, array.data.ptr - memory.ptr, array.strides)

    def poison(self, array):
        if array.size:
            array.data.memset_async(POISON, array.nbytes)


class OpenCL(Backend):
    name = kernels = "opencl"

    def __init__(self, limits=None):
        super().__init__()
        self.queue = opencl_queue(limits)
        import pyopencl.array

        self.cl = pyopencl

    def upload(self, image):
        return self.cl.array.to_device(self.queue, image)

    def view(self, memory, offset, like):
        return self.cl.array.Array(
            self.queue, like.shape, like.dtype, data=memory.base_data, offset=offset, strides=like.strides
        )

    def get(self, array):
        assert isinstance(array, self.cl.array.Array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        image = np.empty(array.base_data.size, np.uint8)
        self.cl.enqueue_copy(self.queue, image, array.base_data, wait_for=array.events)
        return np.ndarray(array.shape, array.dtype, image, array.offset, array.strides)

    def poison(self, array):
        if array.size:
            array.add_event(
                self.cl.enqueue_fill_buffer(array.queue, array.base_data, np.uint8(POISON), 0, array.nbytes)
            )
        if array.queue.device.platform.name == "Portable Computing Language":
            # A kernel's private memory lies on the stacks of PoCL's threads, which mostly hold zeros.
            _stack_poisoner(array.queue.context)(array.queue, (8,), (1,))


@cache
def _stack_poisoner(context):
    import pyopencl as cl

    source = "kernel void poison() { volatile long4 stack[16384]; for (int i = 0; i < 16384; i++) stack[i] = -1; }"
    return cl.Program(context, source).build().poison


SMALL_DEVICE = (("max_threads", 64), ("shared_bytes", 16 << 10), ("fp64", False))


@cache
def opencl_queue(limits):
    """A queue on a context of its own, whose device seems to Eaves to have these limits."""
    try:
        import pyopencl as cl

        device = cl.choose_devices(interactive=False)[0]
    except Exception as error:
        pytest.skip(f"no OpenCL device: {error}")
    from eaves.runtime.gpu.opencl import opencl_device

    queue = cl.CommandQueue(cl.Context([device]))
    ours = opencl_device(queue.context, device)
    assert ours.target.subgroups or not os.environ.get("EAVES_REQUIRE_SUBGROUPS")
    ours.target = replace(ours.target, **dict(limits or ()))
    return queue


MAKERS = {
    "numpy": NumPy,
    "torch": lambda: Torch("cpu"),
    "opencl": OpenCL,
    "cuda": lambda: Torch("cuda"),
    "cupy": CuPy,
    "small_opencl": lambda: OpenCL(SMALL_DEVICE),
}


def poison_new_arrays(backend):
    """From now on, Eaves' results and scratch space of this kind start out as NaN."""
    kind = kinds[type(backend.put(np.zeros(1, float32)))]
    if {"allocator", "maker"} & set(vars(kind)):
        return

    def maker(lead, view):
        return symbolic.partial(lambda make: backend.poison(make()), type(kind).maker(kind, lead, view))

    def allocator(lead, view):
        allocate = type(kind).allocator(kind, lead, view)

        def poisoned(lead):
            array, address = allocate(lead)
            backend.poison(array)
            return array, address

        return poisoned

    if hasattr(kind, "maker"):
        kind.maker = maker
    else:
        kind.allocator = allocator


def random(shape, dtype=float32, scale=1.0, seed=0):
    """Normal values, on a 64-byte boundary so that the choice of kernel does not depend on the allocator."""
    values = np.asarray(scale * np.random.default_rng(seed).standard_normal(shape))
    array = aligned_bytes(values.size * np.dtype(dtype).itemsize).view(dtype).reshape(values.shape)
    array[...] = values
    return array


def like(x, dtype, seed):
    """Normal values with the shape and memory order of x."""
    order = np.argsort([-abs(stride) for stride in x.strides], kind="stable")
    return random([x.shape[axis] for axis in order], dtype, seed=seed).transpose(np.argsort(order))


def placed(array, skip):
    """A contiguous copy that starts `skip` bytes past an aligned address."""
    copy = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes + skip), skip)
    copy[...] = array
    return copy


def _inside(array, shape, key):
    block = random(shape, array.dtype)
    block[...] = -1 if array.dtype.kind == "i" else np.nan
    block[key] = array
    return block[key]


# Each gives an array with the same values, held another way.
LAYOUTS = {
    "fortran": lambda a: placed(a.T, 0).T,
    "channels_last": lambda a: np.moveaxis(placed(np.moveaxis(a, 1, -1), 0), -1, 1),
    "cropped": lambda a: _inside(a, [n + 3 for n in a.shape], tuple(slice(1, n + 1) for n in a.shape)),
    "stepped": lambda a: _inside(a, (*a.shape[:-1], 2 * a.shape[-1]), np.s_[..., ::2]),
    "reversed": lambda a: np.flip(placed(np.flip(a), 0)),
    "offset": lambda a: placed(a, a.itemsize),
    "unaligned": lambda a: placed(a, 1),
    "swapped": lambda a: placed(a.astype(a.dtype.newbyteorder()), 0),
}


def examples_for(backend):
    """A share of the profile's examples, since most draws compile a kernel, and a GPU's take longest."""
    return settings(max_examples=settings().max_examples // (4 if backend.kernels == "cpu" else 12))


def kernels_of(launches):
    return [launch.kernel for launch in launches]
