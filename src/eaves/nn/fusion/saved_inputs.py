"""Inputs that Eaves keeps for backward where PyTorch keeps a copy, and which a model may therefore overwrite.

The copy is made only when rewritten code is about to write to that memory, and takes the input's place in autograd.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from eaves.nn import internals
from eaves.nn.inputs import is_ordinary
from eaves.runtime.pytorch.private.autograd import has_saved_tensors_hooks

_KEEPERS: WeakKeyDictionary[torch.UntypedStorage, WeakSet[Any]] = WeakKeyDictionary()
"""For the memory of each such input, the autograd nodes that keep it."""


def run_keeping(x: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
    """`layer(x)`, whose autograd node keeps x. The compiler turns writes into copies by itself."""
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return layer(x)
    if has_saved_tensors_hooks():  # What such hooks have taken cannot be replaced later.
        return layer(x.clone())
    y = layer(x)
    node: Any = y.grad_fn
    if node is not None and not isinstance(node, FunctionCtx):  # The result for one sample is a view of a batch.
        (node, _), *_ = node.next_functions
    if isinstance(node, FunctionCtx):
        _KEEPERS.setdefault(x.untyped_storage(), WeakSet()).add(node)
    return y


def are_kept() -> bool:
    return bool(_KEEPERS)


def copy_before_write(target: Any) -> None:
    """Give a copy to each autograd node that keeps the memory of `target`, which may be any object."""
    if not is_ordinary(target):
        return
    storage = target.untyped_storage()
    for node in list(_KEEPERS.pop(storage, ())):
        with suppress(RuntimeError):  # After its backward, a node has freed what it kept.
            for tensor, slot in zip(node.saved_tensors, internals.saved_tensor_slots(node), strict=False):
                if tensor is not None and tensor.untyped_storage() is storage:
                    slot.register_hooks(_copy, _as_it_is)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor
