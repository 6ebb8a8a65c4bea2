"""Which form of an operation a call on tensors takes."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

ORDINARY = frozenset({Tensor, torch.nn.Parameter})
KERNELS, DISPATCHER, PLAIN = "kernels", "dispatcher", "plain"

_HAS_CUDA_KERNELS = torch.version.hip is None


def route(*arrays: Any) -> str:
    """Straight to the kernels; through the dispatcher, for tracers to see; or in plain PyTorch operations.

    The first array is a tensor. Any other that is not has no say.
    """
    x = arrays[0]
    has_kernels = x.is_cpu or (x.is_cuda and _HAS_CUDA_KERNELS)
    if not has_kernels and not x.is_meta:
        if not is_compiling():
            _warn_of_device(x.device.type)
        return PLAIN
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return PLAIN
    if is_compiling():
        # Under torch.compile, PyTorch 2.11 takes `is_exporting()` to be always true.
        return PLAIN if torch.compiler._is_exporting_flag else DISPATCHER
    if _is_tracing():
        return PLAIN
    if _len_torch_dispatch_stack() or not has_kernels:
        return DISPATCHER
    for array in arrays:
        if isinstance(array, Tensor) and not _holds_its_values(array):
            return PLAIN
    return KERNELS


def is_recording(arrays: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if isinstance(array, Tensor) and array.requires_grad:
                return True
    return False


def writes_directly(*arrays: Any) -> bool:
    """For a call with `out` or `out_scale`: refuse it while autograd records, else say if the kernels can write.

    If they cannot, compute the result through the operator and finish with `blend`.
    """
    if is_recording(arrays):
        raise ValueError(
            "out and out_scale cannot be used while autograd is recording: leave them out, or use torch.no_grad()"
        )
    return route(*arrays) == KERNELS


def _holds_its_values(tensor: Tensor) -> bool:
    return type(tensor) in ORDINARY and _has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


@cache
def _warn_of_device(device_type: str) -> None:
    warnings.warn(f"Eaves has no kernels for {device_type} tensors, and uses plain PyTorch operations", stacklevel=2)
