"""The tensors for which the rules between the norms pay. Each costs the host time, and saves a GPU a pass or less."""

from typing import Any

import torch
from torch import Tensor

from eaves.nn.inputs import has_kernels

DEVICE_TYPE = "cuda"
FEWEST_ELEMENTS = 1 << 24
"""At about this size, an H100 saves as much time as the host loses."""


def is_on_gpu(x: Any) -> bool:
    return has_kernels(x) and ("cuda" if x.is_cuda else "cpu") == DEVICE_TYPE


def is_small(x: Any, times: float) -> bool:
    """`times` is for a rule that saves less or more than others, and so needs that many times the size."""
    return type(x) is not Tensor or x.numel() < times * FEWEST_ELEMENTS


def is_large(x: Any, times: float = 1) -> bool:
    return not is_small(x, times) and is_on_gpu(x)


def is_large_and_channels_last(x: Any, times: int = 1) -> bool:
    is_image = is_large(x, times) and x.ndim == 4
    return is_image and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
