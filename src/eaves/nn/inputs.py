"""Which inputs a module takes itself, and which it leaves to its PyTorch namesake."""

import torch

from eaves.runtime.pytorch.routing import ORDINARY

REPLACED = "_eaves_replaced"
"""The attribute that tells a module that `convert` replaced from one that the user built."""


def is_ordinary(x: torch.Tensor) -> bool:
    """Sparse and nested tensors, tensor subclasses and the values of tracers bring their own implementations."""
    return type(x) in ORDINARY and x.layout is torch.strided and not x.is_nested


def is_channels_last(strides: tuple[int, ...]) -> bool:
    # Tensor.is_contiguous cannot be asked about this format under vmap.
    if len(strides) == 4:
        return strides[0] >= strides[2] >= strides[3] >= strides[1] > 0
    return len(strides) == 5 and strides[0] >= strides[2] >= strides[3] >= strides[4] >= strides[1] > 0
