"""The private names of PyTorch that replay uses. Without any one of them, nothing is replayed."""

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode  # noqa: F401  PyTorch's manual shows it.

MISSING: list[str] = []
CALL = "_compiled_call_impl"
"""Calling a module calls this attribute, if it is set, in place of the hooks and `forward`."""


def _look_up(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return lambda *_: None


dynamo_callback = _look_up("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
"""It gives None unless the code runs below a function that `torch.compile` made."""
has_function_mode = _look_up("torch._C:_len_torch_function_stack")
has_global_hooks = _look_up("torch.nn.modules.module:_has_any_global_hook")
has_forward_gradients = _look_up("torch._C:_is_fwd_grad_enabled")
"""This is false inside the `forward` of an `autograd.Function`, and in inference mode."""
backward_pass = _look_up("torch._C:_current_graph_task_id")
"""A number for the backward pass that is running, or -1."""
running_node = _look_up("torch._C:_current_autograd_node")
accumulates_into_all_leaves = _look_up("torch.autograd:_is_checkpoint_valid")
"""This is false in a backward pass that names its inputs, as `torch.autograd.grad` does."""
FUNCTIONAL = _look_up("torch._C:_nn")
"""A trace names these built-in functions in the place of some in `torch.nn.functional`."""
_storage_at = _look_up("torch._C:_construct_storage_from_data_pointer")
_multiply_all = _look_up("torch:_foreach_mul")
_copy_all = _look_up("torch:_foreach_copy_")
_add_to_all = _look_up("torch:_foreach_add_")
_look_up("torch.nn:Module._call_impl")
_look_up(f"torch.nn:Module.{CALL}")


class _LogsOnce(tuple[()]):
    """Holds the method `warning_once`, which `transformers` gives to loggers. It is no set, since PyTorch 2.11 writes
    Dynamo's settings as JSON and would print an error."""

    def __contains__(self, method: object) -> bool:
        return method is getattr(logging.Logger, "warning_once", self)


_DYNAMO_SETTINGS: dict[str, Any] = {
    # By default Dynamo saves time by assuming that hooks, parameters and default arguments stay as they are.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    # A float becomes a guarded constant, and not an input on the host.
    "specialize_float": True,
    # An `assert` on a tensor must raise in Python, and not on the device.
    "rewrite_assert_with_torch_assert": False,
    # `Program` refuses these steps itself. PyTorch 2.8 would log a page of advice for each.
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    # The calls before the trace have logged such a message, and no later call would.
    "ignore_logger_methods": _LogsOnce(),
    "optimize_ddp": False,
    "suppress_errors": False,
}


def call_of(module: nn.Module) -> Callable[..., Any]:
    """The function that runs the module's hooks and `forward`."""
    return module._call_impl


def called_module() -> nn.Module | None:
    """The module whose `CALL` attribute is the calling function. PyTorch does not pass it as an argument."""
    return sys._getframe(2).f_locals.get("self")


def dynamo_settings() -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch({name: value for name, value in _DYNAMO_SETTINGS.items() if hasattr(config, name)})


@contextmanager
def eager_resizing() -> Iterator[None]:
    """Dynamo's Python versions of the resizing operators bypass autocast, which makes a resized image float32 on a GPU.
    Without them, its examples have the types that the model sees."""
    import torch._decomp  # This registers those versions.

    names = [name for name in torch._C._dispatch_get_all_op_names() if re.fullmatch(r"aten::_?upsample_\w+\.vec", name)]
    operators = [attrgetter(name.replace("::", "."))(torch.ops) for name in names]

    def give(kernels: list[dict[Any, Any]]) -> None:
        for operator, each in zip(operators, kernels, strict=True):
            operator.py_kernels = each
            operator._dispatch_cache.clear()

    originals = [operator.py_kernels for operator in operators]
    give([{} for _ in operators])
    try:
        yield
    finally:
        give(originals)


def without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs what Dynamo made of `function` where the guards hold, and otherwise `function` itself."""
    return torch._dynamo.run(function)


def failing_guard(function: Any, arguments: dict[str, Any]) -> str:
    """The source of the first guard that fails for these arguments, with Dynamo's comment on where it came from."""
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    return " ".join(
        part for entry in entries for part in entry.guard_manager.check_verbose(arguments).verbose_code_parts
    )


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def is_plain_example(tensor: Tensor) -> bool:
    """Whether this stand-in of Dynamo's is for an ordinary tensor, and not for a subclass."""
    return type(tensor) is torch._subclasses.FakeTensor


def borrow(tensor: Tensor) -> Tensor:
    """The same memory as `tensor`, in a tensor that does not keep the allocator from giving that memory out again."""
    storage = tensor.untyped_storage()
    borrowed = _storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def convert_all(tensors: Sequence[Tensor], types: Sequence[torch.dtype]) -> list[Tensor]:
    """Copies of floating-point tensors, each in its type, made in a few launches."""
    groups: dict[tuple[torch.dtype, torch.dtype], list[int]] = defaultdict(list)
    for index, (tensor, dtype) in enumerate(zip(tensors, types, strict=True)):
        groups[tensor.dtype, dtype].append(index)
    copies = list(tensors)
    for (given, wanted), indices in groups.items():
        sources = [tensors[index] for index in indices]
        if given is wanted:
            targets = _multiply_all(sources, 1)
        else:
            targets = [torch.empty_like(each, dtype=wanted) for each in sources]
            _copy_all(targets, sources)
        for index, target in zip(indices, targets, strict=True):
            copies[index] = target
    return copies


def increment_all(counters: list[Tensor]) -> None:
    _add_to_all(counters, 1)


def logs_usage(target: object) -> bool:
    return target is torch._C._log_api_usage_once


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def creation_order(node: Any) -> int:
    return node._sequence_nr()


def start_allocating_from(pool: Any, device: torch.device) -> None:
    """This holds for the calling thread. It also counts as a user of the pool, until `release_pool`."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)


def release_pool(pool: Any, device: torch.device) -> None:
    torch._C._cuda_releasePool(device.index, pool)


def stop_allocating_from(pool: Any, device: torch.device) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)
