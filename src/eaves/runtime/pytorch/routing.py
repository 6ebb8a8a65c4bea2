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

    The first array is a tensor. Later ones that are not tensors are ignored.
    """
    x = arrays[0]
    if not is_compiling():
        warn_of_missing_names()
    if not has_kernels(x):
        return DECOMPOSITION
    if modes.has_func_transform() or modes.has_forward_ad() or any(map(_wraps_tensors, arrays)):
        return DECOMPOSITION
    if is_compiling():
        return DECOMPOSITION if modes.is_exporting() else DISPATCHER
    if torch.jit.is_tracing():
        return DECOMPOSITION
    if modes.must_dispatch() or x.is_meta:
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


def has_kernels(x: Tensor) -> bool:
    """Whether Eaves has kernels for the tensor's device. If not, it warns once."""
    if x.is_cuda:  # Asking a device for its type takes as long as all the other checks of a call.
        return _has_kernels("cuda", x.get_device())
    return x.is_cpu or x.is_meta or _has_kernels(x.device.type, x.device.index)


def _holds_its_values(tensor: Tensor) -> bool:
    is_stored = type(tensor) in ORDINARY and storage.has_storage(tensor)
    return is_stored and not (tensor.is_neg() or storage.is_zero_tensor(tensor))


def _wraps_tensors(array: Any) -> bool:
    """A subclass such as DTensor knows PyTorch's operators, and not ours."""
    return type(array) not in ORDINARY and isinstance(array, Tensor) and hasattr(type(array), "__tensor_flatten__")


def refuse_mixed_dtensors(names: Sequence[str], tensors: Sequence[Any]) -> None:
    """PyTorch would word this error in terms of the decomposition, which the caller never sees."""
    given = {name: each for name, each in zip(names, tensors, strict=True) if isinstance(each, Tensor) and each.ndim}
    distributed = [name for name, each in given.items() if is_dtensor(each)]
    for name in given if distributed else ():
        if name not in distributed:
            refuse_dtensor(distributed[0], name)


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def refuse_dtensor(distributed: str, other: str) -> None:
    raise TypeError(
        f"{distributed} is a DTensor, which cannot be combined with this {other}: "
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
