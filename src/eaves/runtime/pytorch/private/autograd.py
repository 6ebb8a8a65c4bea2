"""Autograd's hooks on saved tensors, and the cheapest form of an `autograd.Function`."""

from collections.abc import Callable
from typing import Any

import torch

from eaves.runtime.pytorch.private import always, look_up

_top_saved_tensors_hooks = look_up("torch._C:_autograd._top_saved_tensors_default_hooks", always)


def has_saved_tensors_hooks() -> bool:
    return _top_saved_tensors_hooks(True) is not None


_HAS_BACKWARD_CLASS = look_up("torch.autograd:Function._backward_cls") is not None


def autograd_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an `autograd.Function` without `setup_context`, which is several times cheaper to call.

    It also leaves out the Python that PyTorch puts round both directions, for features that never reach the kernels.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    if not _HAS_BACKWARD_CLASS:
        return function.apply
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply
