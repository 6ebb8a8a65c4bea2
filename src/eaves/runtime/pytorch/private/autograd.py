"""Autograd's hooks on saved tensors, and the cheapest form of an `autograd.Function`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from eaves.runtime.pytorch.private import always, look_up

saved_tensors_hooks: Callable[[bool], Any] = look_up("torch._C:_autograd._top_saved_tensors_default_hooks", always)
"""Called with True, it returns the hooks that are active, or None."""
keeps_graph: Callable[[], bool] = look_up("torch._C:_autograd._get_current_graph_task_keep_graph", always)
"""Whether the backward pass that is running retains its graph."""
HAS_CONTEXT_SLOTS = all([look_up(f"torch._C:_FunctionBase.{name}") for name in ("to_save", "materialize_grads")])  # noqa: C419
"""Whether those two can be set on a `ctx` directly. Its methods do only that, but each costs a Python call."""
_HAS_TENSOR_HOOKS = look_up("torch:Tensor._backward_hooks") is not None


def may_reach_a_hook(parameter: Any) -> bool:
    """Whether a hook may be called with the gradient of this tensor, or of one that it was computed from."""
    return parameter is not None and bool(not _HAS_TENSOR_HOOKS or not parameter.is_leaf or parameter._backward_hooks)


def has_saved_tensors_hooks() -> bool:
    return saved_tensors_hooks(True) is not None


def keep_gradient_hooks(ctx: Any, unpacked: Sequence[Any]) -> None:
    """PyTorch 2.8 removes a parameter's hooks when Python frees what a saved-tensors hook has unpacked for it.

    A view makes autograd the last owner of that tensor, in the place of Python.
    """
    if _UNPACKING_REMOVES_HOOKS:
        ctx.views = [each.view_as(each) for each in unpacked if getattr(each, "requires_grad", False) and each.is_leaf]


_UNPACKING_REMOVES_HOOKS = torch.__version__ < "2.11"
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
