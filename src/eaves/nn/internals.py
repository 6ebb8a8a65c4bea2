"""The private names of PyTorch that the modules and `convert` use. Each has a stand-in, like the runtime's."""

import inspect
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eaves.runtime.pytorch.private import PRIVATE_NAMES, always, look_up

BatchNormBase: Any = nn.BatchNorm1d.__base__
"""The class from which all of PyTorch's batch norm modules derive."""

_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "_compiled_call_impl"
PRIVATE_NAMES |= {f"torch.nn:Module.{name}": hasattr(nn.Module(), name) for name in _HOOK_TABLES}
_HAS_HOOK_TABLES = all(hasattr(nn.Module(), name) for name in _HOOK_TABLES)

has_global_hooks: Callable[[], Any] = look_up("torch.nn.modules.module:_has_any_global_hook", always)
implicit_softmax_axis: Callable[[str, int, int], int] = look_up(
    "torch.nn.functional:_get_softmax_dim", lambda name, ndim, stacklevel: 0 if ndim in (0, 1, 3) else 1
)


_MODULE_CALL = look_up("torch.nn:Module._wrapped_call_impl")


def has_usual_call(module_class: type) -> bool:
    """Whether calling a module of this class runs its hooks and its `forward`. Tracers such as torch.fx patch that."""
    return module_class.__call__ is _MODULE_CALL


def is_bare(module: nn.Module, mark: str | None = None) -> bool:
    """Whether a module leaves its call to its class: it has no hook, no code of its own and no attribute `mark`."""
    state = module.__dict__  # A class with `__getattr__` makes other look-ups slow.
    return _HAS_HOOK_TABLES and not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or mark in state
        or "forward" in state
        or ("_compiled_call_impl" in state and state["_compiled_call_impl"] is not None)
    )


def only_forward(module: nn.Module, mark: str | None = None) -> Any:
    """The function that a call of the module comes down to, or None if the call does more, as a hook does.

    It is None too for a module that has the attribute `mark`.
    """
    state, module_class = module.__dict__, type(module)
    if module_class.__call__ is not _MODULE_CALL:
        return None
    if is_bare(module, mark):
        return getattr(module_class, "forward", None)  # The class of a TorchScript module has none.
    if "forward" not in state or mark in state or has_hooks(module):
        return None
    own = state["forward"]  # Accelerate leaves the bound method here when it removes its hooks.
    return own.__func__ if isinstance(own, MethodType) and own.__self__ is module else None


def has_hooks(module: nn.Module) -> bool:
    return not _HAS_HOOK_TABLES or any(vars(module).get(name) for name in _HOOK_TABLES)


_MODULE_GETATTR, _GETATTRIBUTE = nn.Module.__getattr__, object.__getattribute__


def has_usual_getattr(module_class: Any) -> bool:
    return module_class.__getattr__ is _MODULE_GETATTR


def plain_child(module: nn.Module, name: str) -> nn.Module | None:
    """The child of this name, unless another attribute hides it. PyTorch finds it after a look-up that fails slowly."""
    state, module_class = module.__dict__, type(module)
    if name in state or hasattr(module_class, name) or module_class.__getattr__ is not _MODULE_GETATTR:
        return None
    is_usual = module_class.__getattribute__ is _GETATTRIBUTE and "_modules" in state
    return state["_modules"].get(name) if is_usual else None


def children_of(module: nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_modules", {})


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """A module's parameters, without the trips through `Module.__getattr__`."""
    try:
        parameters = module.__dict__["_parameters"]
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return module.weight, module.bias


def batch_norm_tensors(module: Any) -> tuple[Any, ...]:
    """A batch norm module's weight, bias, running mean, running variance and count of batches.

    Five trips through `Module.__getattr__` would cost more than all the rest of `forward`.
    """
    try:
        parameters, buffers = module._parameters, module._buffers
        mean, var, count = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        return parameters["weight"], parameters["bias"], mean, var, count
    except (AttributeError, KeyError):  # Pruning, parametrizations and DataParallel keep them elsewhere.
        return module.weight, module.bias, module.running_mean, module.running_var, module.num_batches_tracked


_HAS_DIMENSION_CHECK = look_up("torch.nn:BatchNorm1d._check_input_dim") is not None


def check_dimensions(module: Any, x: Tensor) -> None:
    """Raise a batch norm module's own error for an input with the wrong number of axes."""
    if _HAS_DIMENSION_CHECK:
        module._check_input_dim(x)


_refuse_sync_on_cpu = look_up("torch.nn.parallel:DistributedDataParallel._passing_sync_batchnorm_handle")


def admit_to_data_parallel(sync_class: type) -> None:
    """DistributedDataParallel refuses each `nn.SyncBatchNorm` on a CPU, where PyTorch's cannot run. This class can."""

    def refuse_others(self: Any, module: nn.Module) -> None:
        if any(isinstance(each, nn.SyncBatchNorm) and not isinstance(each, sync_class) for each in module.modules()):
            _refuse_sync_on_cpu(self, module)

    if _refuse_sync_on_cpu is not None:
        parallel: Any = nn.parallel.DistributedDataParallel
        parallel._passing_sync_batchnorm_handle = refuse_others


_select_batch_norm_backend = look_up("torch._C:_select_batch_norm_backend", needs_cuda=True)


def batch_norm_uses_cudnn(x: Tensor, weight: Tensor, bias: Tensor, training: bool, eps: float) -> bool:
    if _select_batch_norm_backend is None:
        return torch.backends.cudnn.is_acceptable(x) and weight.dtype in (torch.float32, torch.float64)
    # Of the running statistics, it only matters that there are some.
    return _select_batch_norm_backend(x, weight, bias, bias, bias, training, eps).name != "Native"


# Modes and autograd.

compiler_callback: Callable[[], Any] = look_up("torch._C:_dynamo.eval_frame.get_eval_frame_callback", lambda: None)
"""It is true inside a call of a compiled function, where the compiler looks at each Python function that starts."""
is_jit_tracing: Callable[[], bool] = look_up("torch._C:_is_tracing", torch.jit.is_tracing)
_count_function_modes = look_up("torch._C:_len_torch_function_stack", lambda: math.inf)
_function_mode_at = look_up("torch._C:_get_function_stack_at", always)


def has_function_mode() -> bool:
    """Whether a mode would see calls of `torch.nn.functional`. That of `torch.set_default_device` does not count."""
    count = _count_function_modes()
    return count > 1 or (count == 1 and type(_function_mode_at(0)).__name__ != "DeviceContext")


def saved_tensor_slots(node: Any) -> tuple[Any, ...]:
    """What holds each of the `saved_tensors` of an autograd node. Hooks can be registered on these."""
    return getattr(node, "_raw_saved_tensors", ())


class Checkpoint(NamedTuple):
    """One call of `torch.utils.checkpoint.checkpoint` with `use_reentrant=False`."""

    call: Any
    """An object that is the same in its forward and in every recomputation."""
    recomputation: Any
    """An object that stands for the recomputation in progress, or None in forward."""


_top_saved_tensors_hooks = look_up("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: None)


def current_checkpoint() -> Checkpoint | None:
    """The checkpoint that takes the tensors which autograd saves now. Only the closure of its hook leads to it."""
    hooks = _top_saved_tensors_hooks(True)
    if hooks is None:
        return None
    pack, _ = hooks
    hook = inspect.unwrap(pack)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return Checkpoint(cells["target_frame_ref"].cell_contents(), pack)
    return Checkpoint(cells["frame"].cell_contents, None) if "frame" in cells else None
