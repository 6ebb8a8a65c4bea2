"""Every private name of PyTorch that Eaves uses, each with a stand-in that needs only public ones.

A stand-in gives the same results more slowly. Where PyTorch has no public way to ask a question, it gives the cautious
answer, which sends calls through the dispatcher or to the decomposition.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

PRIVATE_NAMES: dict[str, bool] = {}
"""Each name that was looked up, and whether this PyTorch has it."""


def _private(name: str, stand_in: Any = None, *, needs_cuda: bool = False) -> Any:
    """The object called `module:attribute`, or else the stand-in. A build without CUDA is not asked for CUDA's."""
    if needs_cuda and not torch.backends.cuda.is_built():
        return stand_in
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError):
        PRIVATE_NAMES[name] = False
        return stand_in
    PRIVATE_NAMES[name] = True
    return found


@cache
def warn_of_missing_names() -> None:
    """The first call on tensors does this. At import, a filter that makes warnings errors would make it fatal."""
    if missing := [name for name, is_present in PRIVATE_NAMES.items() if not is_present]:
        message = f"PyTorch {torch.__version__} lacks {', '.join(missing)}, so Eaves takes a slower route"
        warnings.warn(message, stacklevel=2)


def _always(*_: Any) -> bool:
    return True


# The state of tracers and transforms.

has_dispatch_mode: Callable[[], Any] = _private("torch._C:_len_torch_dispatch_stack", _always)
has_func_transform: Callable[[], bool] = _private("torch._C:_are_functorch_transforms_active", _always)
may_autocast: Callable[[], bool] = _private("torch._C:_is_any_autocast_enabled", _always)
_HAS_FORWARD_LEVEL = _private("torch.autograd.forward_ad:_current_level") is not None
_HAS_EXPORT_FLAG = _private("torch.compiler:_is_exporting_flag") is not None


def has_forward_ad() -> bool:
    return not _HAS_FORWARD_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Under `torch.compile`, PyTorch 2.11 and earlier take the public function to be always true."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def constant_under_compile(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which takes over a second to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def announce_to_inductor(name: str) -> None:
    """Tell Inductor, if it is loaded, that it must call this operator as it is.

    Otherwise it logs the first call, and PyTorch 2.11 words that with all that went before: in exponential time.
    """
    getattr(sys.modules.get("torch._inductor.lowering"), "FALLBACK_ALLOW_LIST", set[str]()).add(name)


# Tensors.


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


has_storage: Callable[[Tensor], bool] = _private("torch._C:_has_storage", _has_storage)
is_zero_tensor: Callable[[Tensor], bool] = _private("torch:Tensor._is_zerotensor", _is_zero_tensor)
increment_versions: Callable[..., None] = _private(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)
# Inductor's code allocates with these two, in half the time of `torch.empty_strided`.
empty_strided_cpu = _private("torch._C:_dynamo.guards._empty_strided_cpu", partial(_empty_strided, "cpu"))
empty_strided_cuda = _private(
    "torch._C:_dynamo.guards._empty_strided_cuda", partial(_empty_strided, "cuda"), needs_cuda=True
)
_TensorGuards = _private("torch._C:_dynamo.guards.TensorGuards")
HAS_TENSOR_GUARDS = _TensorGuards is not None


_HAS_VERSIONS = _private("torch:Tensor._version") is not None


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


_HAS_BASE = _private("torch:Tensor._base") is not None


def views_a_leaf(tensor: Tensor) -> bool:
    """Whether the tensor is a leaf of autograd, or a view of one."""
    return tensor.is_leaf or not _HAS_BASE or (tensor._base is not None and tensor._base.is_leaf)


def tensor_guard(tensors: Sequence[Tensor], shapes: Any = None, strides: Any = None) -> Callable[..., bool]:
    """A native test of whether others have the same type, layout, device, dispatch keys and `requires_grad`.

    `shapes` and `strides` may give a list for each tensor, with None for each number that is free to change.
    """
    return _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check


# CUDA.

current_device: Callable[[], int] = _private("torch._C:_cuda_getDevice", torch.cuda.current_device, needs_cuda=True)
current_stream: Callable[[int], int] = _private(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream, needs_cuda=True
)
keep_gpu_busy: Callable[[int], Any] = _private(
    "torch.cuda:_sleep", lambda cycles: torch.empty(cycles * 64, device="cuda").fill_(1).cumsum(0), needs_cuda=True
)
"""Queue work that takes about this many clock cycles."""
_select_batch_norm_backend = _private("torch._C:_select_batch_norm_backend", needs_cuda=True)


def batch_norm_uses_cudnn(x: Tensor, weight: Tensor, bias: Tensor, training: bool, eps: float) -> bool:
    if _select_batch_norm_backend is None:
        return torch.backends.cudnn.is_acceptable(x) and weight.dtype in (torch.float32, torch.float64)
    # Of the running statistics, it only matters that there are some.
    return _select_batch_norm_backend(x, weight, bias, bias, bias, training, eps).name != "Native"


# Autograd.

_top_saved_tensors_hooks = _private("torch._C:_autograd._top_saved_tensors_default_hooks", _always)


def has_saved_tensors_hooks() -> bool:
    return _top_saved_tensors_hooks(True) is not None


_HAS_BACKWARD_CLASS = _private("torch.autograd:Function._backward_cls") is not None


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


# Modules.

BatchNormBase: Any = nn.BatchNorm1d.__base__
"""The class from which all of PyTorch's batch norm modules derive."""

_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "_compiled_call_impl"
PRIVATE_NAMES |= {f"torch.nn:Module.{name}": hasattr(nn.Module(), name) for name in _HOOK_TABLES}
_HAS_HOOK_TABLES = all(hasattr(nn.Module(), name) for name in _HOOK_TABLES)

quantization_fusers: dict[tuple[type, ...], Any] = _private(
    "torch.ao.quantization.fuser_method_mappings:_DEFAULT_OP_LIST_TO_FUSER_METHOD", {}
)
has_global_hooks: Callable[[], Any] = _private("torch.nn.modules.module:_has_any_global_hook", _always)
implicit_softmax_axis: Callable[[str, int, int], int] = _private(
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


HAS_CONV_FORWARD = _private("torch.nn:Conv2d._conv_forward") is not None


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


_HAS_DIMENSION_CHECK = _private("torch.nn:BatchNorm1d._check_input_dim") is not None


def check_dimensions(module: Any, x: Tensor) -> None:
    """Raise a batch norm module's own error for an input with the wrong number of axes."""
    if _HAS_DIMENSION_CHECK:
        module._check_input_dim(x)


_refuse_sync_on_cpu = _private("torch.nn.parallel:DistributedDataParallel._passing_sync_batchnorm_handle")


def admit_to_data_parallel(sync_class: type) -> None:
    """DistributedDataParallel refuses each `nn.SyncBatchNorm` on a CPU, where PyTorch's cannot run. This class can."""

    def refuse_others(self: Any, module: nn.Module) -> None:
        if any(isinstance(each, nn.SyncBatchNorm) and not isinstance(each, sync_class) for each in module.modules()):
            _refuse_sync_on_cpu(self, module)

    if _refuse_sync_on_cpu is not None:
        parallel: Any = nn.parallel.DistributedDataParallel
        parallel._passing_sync_batchnorm_handle = refuse_others
