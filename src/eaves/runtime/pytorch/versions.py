"""Autograd does not check the versions of tensors that hooks keep, as checkpointing does. These functions do.

Eaves often keeps a layer's input where PyTorch's layer keeps a copy, so a later change in place must not go unnoticed.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from eaves.runtime.pytorch.private import storage
from eaves.runtime.pytorch.routing import ORDINARY

Versions = list[int | None]

_kept_storages: weakref.WeakSet[Any] = weakref.WeakSet()
"""The memory that a forward pass or its recomputation has kept. A hook's own copy is not here, and cannot be stale."""


def note(first: Tensor, inputs: Sequence[Any]) -> Versions:
    """The versions of the inputs that have the size of the first operand.

    The smaller ones are parameters, which PyTorch's layers keep too, and which sharding refills in place.
    """
    versions: Versions = [None] * len(inputs)
    for position, tensor in enumerate(inputs):
        if _is_stored(tensor) and tensor.numel() == first.numel():
            versions[position] = storage.version_of(tensor)
            _kept_storages.add(tensor.untyped_storage())
    return versions


def check(versions: Versions, unpacked: Sequence[Any]) -> None:
    """Raise autograd's error if a tensor has changed. Recomputation repeats forward, so its versions are the same."""
    for version, tensor in zip(versions, unpacked, strict=True):
        if version is not None and _is_stored(tensor) and tensor.untyped_storage() in _kept_storages:
            now = storage.version_of(tensor)
            if now is not None and now > version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"[{tensor.type()} {list(tensor.shape)}] is at version {now}; expected version {version} instead"
                )


def _is_stored(tensor: Any) -> bool:
    return type(tensor) in ORDINARY and storage.has_storage(tensor)
