"""PyTorch tensors on the CPU and on CUDA."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from eaves.runtime import symbolic, system
from eaves.runtime.arrays.host import packed
from eaves.runtime.arrays.kind import Allocator, Device, Kind, Operand, refuse_upload_in_capture
from eaves.runtime.dtypes import BY_NAME, FLOAT_NAMES, bfloat16
from eaves.runtime.pytorch.private import storage
from eaves.runtime.pytorch.private.cuda import current_device, current_stream
from eaves.runtime.view import ALIGNMENT, Shape, View

TORCH_TYPES = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items()}
NUMPY_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}

LOW_ADDRESS = 1 << 40
"""No offset in a storage is this large, and few addresses are this small."""

_HUGE_PAGE = 2 << 20


class TensorKind(Kind):
    def identify(self, array: torch.Tensor) -> tuple[int, Hashable]:
        address = array.data_ptr()
        phase = None if is_freed(array, address) else address % ALIGNMENT
        return address, (array.dtype, array.shape, array.stride(), phase, array.device, array.is_neg())

    def describe(self, name: str, array: torch.Tensor) -> Operand:
        if array.dtype not in NUMPY_TYPES:
            raise TypeError(f"{name} must have dtype {FLOAT_NAMES}, not {array.dtype}")
        if array.is_neg():
            raise ValueError(f"{name} is lazily negated, which will not do here: call resolve_neg() on it")
        if array.numel() and is_freed(array, array.data_ptr()) and not array.is_meta:
            raise ValueError(f"{name} must have memory for its {array.numel()} elements, but its storage is empty")
        dtype = NUMPY_TYPES[array.dtype]
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return Operand(_device(name, array.device), array.data_ptr(), dtype, tuple(array.shape), strides)

    def allocator(self, lead: torch.Tensor, view: View) -> Allocator:
        make, index = self.maker(lead, view), lead.get_device()

        def allocate(lead: torch.Tensor) -> tuple[torch.Tensor, int]:
            if index < 0 or current_device() == index:
                tensor = make()
            else:
                with torch.cuda.device(index):
                    tensor = make()
            return tensor, tensor.data_ptr()

        return allocate

    def maker(self, lead: torch.Tensor, view: View) -> Callable[[], torch.Tensor]:
        """Allocates a tensor for `view`: on CUDA, on the current device."""
        empty = storage.empty_strided_cpu if lead.is_cpu else storage.empty_strided_cuda
        is_huge = system.HAS_HUGE_PAGES and lead.is_cpu and view.nbytes >= 2 * _HUGE_PAGE
        layout = view.shape, view.strides, TORCH_TYPES[view.dtype]
        return symbolic.partial(_empty_on_huge_pages if is_huge else empty, *layout)

    def upload(self, name: str, array: np.ndarray, lead: torch.Tensor) -> Any:
        return array if lead.is_cpu else to_tensor(name, array, lead.device)

    def stream(self, arrays: list[Any], changed: list[int]) -> tuple[int, bool] | int:
        index = arrays[0].get_device()
        return cpu_threads() if index < 0 else current_stream(index)

    def on_host(self, name: str, array: torch.Tensor) -> np.ndarray | None:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True) if array.is_cpu else None

    def mark_written(self, array: torch.Tensor) -> None:
        storage.increment_versions((array,))


def cpu_threads() -> tuple[int, bool]:
    """How many threads a launch may use, and that they should be OpenMP's, which PyTorch keeps spinning."""
    return torch.get_num_threads(), True


def to_tensor(name: str, array: np.ndarray, device: torch.device) -> torch.Tensor:
    array = packed(array)
    is_bfloat16 = array.dtype == bfloat16
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    if torch.cuda.is_current_stream_capturing():
        refuse_upload_in_capture(name)
    return tensor.pin_memory().to(device, non_blocking=True)


def is_freed(tensor: torch.Tensor, address: int) -> bool:
    """FSDP, for one, empties the storage of tensors that keep their shape. Their address is then only their offset."""
    return address < LOW_ADDRESS and address == tensor.storage_offset() * tensor.itemsize


def _device(name: str, device: torch.device) -> Device:
    if device.type == "cpu":
        from eaves.runtime.cpu.device import processor

        return processor()
    if device.type == "cuda":
        from eaves.runtime.gpu.cuda import cuda_device

        return cuda_device(device.index)
    raise ValueError(f"{name} must be on the CPU or on CUDA, with the other arrays, not on {device}")


def _empty_on_huge_pages(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Faulting in small pages costs more than a kernel does. NumPy asks for huge ones itself; PyTorch does not."""
    tensor = storage.empty_strided_cpu(shape, strides, dtype)
    system.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


KIND = TensorKind()
