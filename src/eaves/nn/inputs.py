"""Which inputs a module takes itself, and which it leaves to its PyTorch namesake."""

import torch

from eaves.runtime.pytorch.routing import ORDINARY


def is_ordinary(x: torch.Tensor) -> bool:
    """Sparse and nested tensors, tensor subclasses and the values of tracers bring their own implementations."""
    return type(x) in ORDINARY and x.layout is torch.strided and not x.is_nested
