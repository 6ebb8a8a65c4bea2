"""The processor and CUDA devices, with PyTorch tensors."""

from functools import cached_property
from math import ceil, prod
from typing import Any

import torch
from numpy.typing import NDArray

from eaves.bench.devices.base import Array, Call, Device, memory_refusal
from eaves.bench.devices.cpu import Cpu
from eaves.runtime.arrays.tensor import to_tensor
from eaves.runtime.dtypes import bfloat16
from eaves.runtime.pytorch.private.cuda import keep_gpu_busy

CYCLES_PER_SECOND = 2e9  # Few GPUs run faster, and a slower one only waits longer.


class _Tensors(Device):
    has_tensors = True
    device: torch.device

    def upload(self, host: NDArray[Any]) -> Array:
        return to_tensor("host", host.copy(), self.device)

    def download(self, array: Array) -> NDArray[Any]:
        host = array.detach().cpu()
        return host.view(torch.int16).numpy().view(bfloat16) if host.dtype == torch.bfloat16 else host.numpy()

    def tile(self, block: NDArray[Any], shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        count = prod(shape)
        return self.upload(block).repeat(ceil(count / block.size))[:count].view(shape).permute(axes).detach()


class CpuTensors(_Tensors, Cpu):
    device = torch.device("cpu")

    def count_threads(self) -> int:
        return torch.get_num_threads()


class Cuda(_Tensors):
    backend = "cuda"
    is_gpu = True

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self.hardware = torch.cuda.get_device_name(index)

    @cached_property
    def _larger_than_cache(self) -> torch.Tensor:
        cache_size = torch.cuda.get_device_properties(self.device).L2_cache_size
        return torch.empty(cache_size, dtype=torch.int32, device=self.device)

    def copies(self, size: int) -> list[Call]:
        source = torch.ones(size, dtype=torch.uint8, device=self.device)
        target = torch.empty_like(source)
        return [lambda: target.copy_(source)]

    def refusal(self, dtype: str, size: int, tensors: float) -> str | None:
        free, _ = torch.cuda.mem_get_info(self.device)
        return memory_refusal(size * tensors, free + torch.cuda.memory_reserved(self.device))

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def repeat(self, call: Call, repeats: int, launch_seconds: float) -> list[float]:
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        with torch.cuda.device(self.device):
            for start, stop in spans:
                # The GPU spins while the host queues the call, so no launch cost falls between the events.
                keep_gpu_busy(int((2 * launch_seconds + 2e-4) * CYCLES_PER_SECOND))
                self._larger_than_cache.zero_()
                start.record()
                call()
                stop.record()
        self.wait()
        return [start.elapsed_time(stop) / 1e3 for start, stop in spans]
