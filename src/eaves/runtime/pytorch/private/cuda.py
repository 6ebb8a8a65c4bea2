"""PyTorch's current CUDA device and stream."""

from collections.abc import Callable
from typing import Any

import torch

from eaves.runtime.pytorch.private import look_up

current_device: Callable[[], int] = look_up("torch._C:_cuda_getDevice", torch.cuda.current_device, needs_cuda=True)
current_stream: Callable[[int], int] = look_up(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream, needs_cuda=True
)
keep_gpu_busy: Callable[[int], Any] = look_up(
    "torch.cuda:_sleep", lambda cycles: torch.empty(cycles * 64, device="cuda").fill_(1).cumsum(0), needs_cuda=True
)
"""Queue work that takes about this many clock cycles."""
