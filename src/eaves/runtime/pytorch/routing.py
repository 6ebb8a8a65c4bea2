"""Which form of a function a call on tensors takes."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from eaves.runtime.pytorch.private import modes, storage, warn_of_missing_names

ORDINARY = (Tensor, torch.nn.Parameter)
KERNELS, DISPATCHER, DECOMPOSITION = "kernels", "dispatcher", "decomposition"


def route(*arrays: Any) -> str:
    """Straight to the kernels; through the dispatcher, for tracers to see; or in PyTorch's own operations.

    The first array is a tensor. Any other that is not has no say.
    """
    x = arrays[0]
    if not is_compiling():
        warn_of_missing_names()
    if not (x.is_cpu or x.is_meta or _has_kernels(x.device.type, x.device.index)):
        return DECOMPOSITION
    if modes.has_func_transform() or modes.has_forward_ad() or any(map(_wraps_tensors, arrays)):
        return DECOMPOSITION
    if is_compiling():
        return DECOMPOSITION if modes.is_exporting() else DISPATCHER
    if torch.jit.is_tracing():
        return DECOMPOSITION
    if modes.has_dispatch_mode() or x.is_meta:
        return DISPATCHER
    for array in arrays:
        if isinstance(array, Tensor) and not _holds_its_values(array):
            return DECOMPOSITION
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
    is_stored = type(tensor) in ORDINARY and storage.has_storage(tensor)
    return is_stored and not (tensor.is_neg() or storage.is_zero_tensor(tensor))


def _wraps_tensors(array: Any) -> bool:
    """A subclass such as DTensor knows PyTorch's operators, and not ours."""
    return type(array) not in ORDINARY and isinstance(array, Tensor) and hasattr(type(array), "__tensor_flatten__")


def refuse_mixed_dtensors(names: Sequence[str], tensors: Sequence[Any]) -> None:
    """PyTorch would word this error in terms of the decomposition, which the caller never sees."""
    given = {name: each for name, each in zip(names, tensors, strict=True) if isinstance(each, Tensor) and each.ndim}
    distributed = [name for name, each in given.items() if type(each).__name__ == "DTensor"]
    for name in given if distributed else ():
        if name not in distributed or name in ("starts", "lengths"):
            raise TypeError(
                f"{distributed[0]} is a DTensor, which cannot be combined with this {name}: "
                "pass local tensors from to_local(), and use eaves.distributed for a split batch or axis"
            )


@modes.constant_under_compile
def _has_kernels(device_type: str, index: int) -> bool:
    return _has_kernels_or_warns(device_type, index)


@cache
def _has_kernels_or_warns(device_type: str, index: int) -> bool:
    if device_type == "cuda" and torch.version.hip is None:
        from eaves.runtime.gpu.cuda import why_unusable

        reason = why_unusable(index)
    else:
        reason = f"it has no kernels for {'ROCm' if device_type == 'cuda' else device_type} tensors"
    if reason is not None:
        warnings.warn(f"Eaves uses PyTorch's own operations on this device: {reason}", stacklevel=2)
    return reason is None
