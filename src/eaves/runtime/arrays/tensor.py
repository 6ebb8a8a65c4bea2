"""PyTorch tensors on the CPU and on CUDA."""

import ctypes
import mmap
import sys
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch

from eaves.runtime.arrays.host import packed
from eaves.runtime.arrays.kind import Allocator, Device, Kind, Operand, refuse_upload_in_capture
from eaves.runtime.dtypes import BY_NAME, FLOAT_NAMES, bfloat16
from eaves.runtime.view import ALIGNMENT, View

TORCH_TYPES = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items()}
NUMPY_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}

_HUGE_PAGE = 2 << 20


class TensorKind(Kind):
    def identify(self, array: torch.Tensor) -> tuple[int, Hashable]:
        address = array.data_ptr()
        return address, (array.dtype, array.shape, array.stride(), address % ALIGNMENT, array.device, array.is_neg())

    def describe(self, array: torch.Tensor) -> Operand:
        if array.dtype not in NUMPY_TYPES:
            raise TypeError(f"tensors must have dtype {FLOAT_NAMES}, not {array.dtype}")
        if array.is_neg():
            raise ValueError("a lazily negated tensor cannot be used here: call resolve_neg() on it")
        dtype = NUMPY_TYPES[array.dtype]
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return Operand(_device(array.device), array.data_ptr(), dtype, tuple(array.shape), strides)

    def allocator(self, lead: torch.Tensor, view: View) -> Allocator:
        shape, strides, dtype = view.shape, view.strides, TORCH_TYPES[view.dtype]
        # Each keyword costs PyTorch a third of a microsecond to parse.
        make: Any = torch.Tensor.new_empty_strided
        make = make if dtype == lead.dtype else partial(make, dtype=dtype)
        huge = sys.platform == "linux" and lead.is_cpu and view.nbytes >= 2 * _HUGE_PAGE

        def allocate(lead: torch.Tensor) -> tuple[torch.Tensor, int]:
            tensor = make(lead, shape, strides)
            address = tensor.data_ptr()
            if huge:
                _ask_for_huge_pages(address, view.nbytes)
            return tensor, address

        return allocate

    def upload(self, name: str, array: np.ndarray, lead: torch.Tensor) -> Any:
        return array if lead.is_cpu else to_tensor(name, array, lead.device)

    def stream(self, arrays: list[Any], changed: list[int]) -> tuple[int, bool] | int:
        index = arrays[0].get_device()
        return (torch.get_num_threads(), True) if index < 0 else torch._C._cuda_getCurrentRawStream(index)

    def on_host(self, array: torch.Tensor) -> np.ndarray | None:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True) if array.is_cpu else None

    def mark_written(self, array: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(array)


def to_tensor(name: str, array: np.ndarray, device: torch.device) -> torch.Tensor:
    array = packed(array)
    is_bfloat16 = array.dtype == bfloat16
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    if torch.cuda.is_current_stream_capturing():
        refuse_upload_in_capture(name)
    return tensor.pin_memory().to(device, non_blocking=True)


def _device(device: torch.device) -> Device:
    if device.type == "cpu":
        from eaves.runtime.cpu.device import processor

        return processor()
    if device.type == "cuda":
        from eaves.runtime.gpu.cuda import cuda_device

        return cuda_device(device.index)
    raise ValueError(f"tensors beside an array on the CPU or on CUDA must be there too, not on {device}")


_libc = ctypes.CDLL(None)


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Faulting in small pages costs more than a kernel does. NumPy asks for huge ones itself; PyTorch does not."""
    skip = -address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(nbytes - skip), mmap.MADV_HUGEPAGE)


KIND = TensorKind()
