"""The private names of `torch.nn` that Eaves uses. Each has a stand-in, as those in `runtime/pytorch/private/` do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from eaves.runtime.pytorch.private import PRIVATE_NAMES, always, look_up

BatchNormBase: Any = nn.BatchNorm1d.__base__
"""The class from which all of PyTorch's batch norm modules derive."""

_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "_compiled_call_impl"
PRIVATE_NAMES |= {f"torch.nn:Module.{name}": hasattr(nn.Module(), name) for name in _HOOK_TABLES}
_HAS_HOOK_TABLES = all(hasattr(nn.Module(), name) for name in _HOOK_TABLES)

quantization_fusers: dict[tuple[type, ...], Any] = look_up(
    "torch.ao.quantization.fuser_method_mappings:_DEFAULT_OP_LIST_TO_FUSER_METHOD", {}
)
has_global_hooks: Callable[[], Any] = look_up("torch.nn.modules.module:_has_any_global_hook", always)
implicit_softmax_axis: Callable[[str, int, int], int] = look_up(
    "torch.nn.functional:_get_softmax_dim", lambda name, ndim, stacklevel: 0 if ndim in (0, 1, 3) else 1
)


_MODULE_CALL = nn.Module.__call__


def runs_only_forward(module: nn.Module, mark: str) -> bool:
    """Whether a module without the attribute `mark` is called as its class's `forward`, and nothing more.

    Hooks do more, as does a module that was compiled in place. Tracers such as torch.fx patch `__call__`.
    """
    state = module.__dict__  # A class with `__getattr__` makes every other look-up slow.
    if not _HAS_HOOK_TABLES or type(module).__call__ is not _MODULE_CALL or "forward" in state or mark in state:
        return False
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]:
        return False
    return not (state["_backward_pre_hooks"] or state.get("_compiled_call_impl"))


def child(module: Any, name: str, default: Any = AttributeError) -> Any:
    """An attribute that the module's class lacks. A child is otherwise found only after a failed look-up."""
    state = module.__dict__
    if name not in state and name in (children := state.get("_modules", ())):
        return children[name]
    return getattr(module, name) if default is AttributeError else getattr(module, name, default)


HAS_CONV_FORWARD = look_up("torch.nn:Conv2d._conv_forward") is not None


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """A module's parameters, without the trips through `Module.__getattr__`."""
    try:
        parameters = module._parameters
        return parameters["weight"], parameters["bias"]
    except (AttributeError, KeyError):
        return module.weight, module.bias


def convolve(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution module's `forward`, with these parameters. It needs HAS_CONV_FORWARD."""
    return module._conv_forward(x, weight, bias)


def batch_norm_state(module: Any) -> tuple[Any, ...]:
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
