"""A tensor's memory: allocating it, counting the writes to it, and comparing its layout with an earlier one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.runtime.pytorch.private import look_up


def _has_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _is_zero_tensor(tensor: Tensor) -> bool:
    return tensor.data_ptr() == 0 and tensor.untyped_storage().nbytes() > 0


def _empty_strided(device: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


has_storage: Callable[[Tensor], bool] = look_up("torch._C:_has_storage", _has_storage)
is_zero_tensor: Callable[[Tensor], bool] = look_up("torch:Tensor._is_zerotensor", _is_zero_tensor)
increment_versions: Callable[..., None] = look_up("torch._C:_increment_version", torch.autograd.graph.increment_version)
# Inductor's code allocates with these two, in half the time of `torch.empty_strided`.
empty_strided_cpu = look_up("torch._C:_dynamo.guards._empty_strided_cpu", partial(_empty_strided, "cpu"))
empty_strided_cuda = look_up(
    "torch._C:_dynamo.guards._empty_strided_cuda", partial(_empty_strided, "cuda"), needs_cuda=True
)
_TensorGuards = look_up("torch._C:_dynamo.guards.TensorGuards")
HAS_TENSOR_GUARDS = _TensorGuards is not None


_HAS_VERSIONS = look_up("torch:Tensor._version") is not None


def version_of(tensor: Tensor) -> int | None:
    """How often the tensor has been written to, where PyTorch counts that."""
    if not _HAS_VERSIONS or torch.compiler.is_compiling() or tensor.is_inference():
        return None
    return tensor._version


def versions_of(tensors: Sequence[Tensor]) -> list[int] | None:
    """`version_of` for many, outside the compiler. It is None unless PyTorch counts for all."""
    try:
        return [tensor._version for tensor in tensors] if _HAS_VERSIONS else None
    except RuntimeError:  # A tensor of inference mode has no count.
        return None


_HAS_BASE = look_up("torch:Tensor._base") is not None


def views_a_leaf(tensor: Tensor) -> bool:
    """Whether the tensor is a leaf of autograd, or a view of one."""
    return tensor.is_leaf or not _HAS_BASE or (tensor._base is not None and tensor._base.is_leaf)


def tensor_guard(tensors: Sequence[Tensor], shapes: Any = None, strides: Any = None) -> Callable[..., bool]:
    """A native test of whether others have the same type, layout, device, dispatch keys and `requires_grad`.

    `shapes` and `strides` may give a list for each tensor, with None for each number that is free to change.
    """
    return _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
