"""The tensors for which the rules between the norms pay. Each costs the host time, and saves a GPU a pass or less."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from eaves.nn.inputs import has_kernels
from eaves.runtime.pytorch.private.modes import constant_under_compile

DEVICE_TYPE = "cuda"
FEWEST_ELEMENTS = 1 << 24
"""At about this size, an H100 saves as much time as the host loses."""
FEWEST_ELEMENTS_IN_GRAPH = 1 << 21
"""A graph costs the host nothing, but some rules launch small kernels of their own."""


class _Capture(threading.local):
    is_on = False


CAPTURE = _Capture()


@contextmanager
def for_capture() -> Iterator[None]:
    """On this thread the host's time does not count, because the calls are recorded once and then replayed."""
    was_on, CAPTURE.is_on = CAPTURE.is_on, True
    try:
        yield
    finally:
        CAPTURE.is_on = was_on


@constant_under_compile
def fewest_elements() -> int:
    return min(FEWEST_ELEMENTS, FEWEST_ELEMENTS_IN_GRAPH) if CAPTURE.is_on else FEWEST_ELEMENTS


def is_on_gpu(x: Any) -> bool:
    return has_kernels(x) and ("cuda" if x.is_cuda else "cpu") == DEVICE_TYPE


def is_small(x: Any, times: float) -> bool:
    """`times` is for a rule that saves less or more than others, and so needs that many times the size."""
    return type(x) is not Tensor or x.numel() < times * fewest_elements()


def is_large(x: Any, times: float = 1) -> bool:
    return not is_small(x, times) and is_on_gpu(x)


def is_large_and_channels_last(x: Any, times: int = 1) -> bool:
    is_image = is_large(x, times) and x.ndim == 4
    return is_image and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
