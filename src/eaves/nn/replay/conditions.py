"""What can be told of a call without tracing it: whether it could be replayed at all, and which calls are like it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn

from eaves.nn.fusion.callees import SKIPPED
from eaves.nn.fusion.transformers import is_cache
from eaves.nn.replay import internals
from eaves.nn.replay.errors import NotReplayed, NotWhole
from eaves.runtime.pytorch.private import autograd, modes


class Signature(NamedTuple):
    """Calls with one signature are worth one trace. That they may share it is for the trace's guards to say.

    Only the largest argument counts. If a smaller one keeps changing, as a detector's labels do, the trace's guards
    keep failing, and the blocks that see only the images are replayed.
    """

    device: torch.device
    largest: tuple[Any, ...] | None
    """The shape, type and `requires_grad` of the largest tensor among the arguments."""
    settings: tuple[Any, ...]
    """The modes, and the switches by which PyTorch chooses its kernels. Dynamo guards only some of them."""


def signature_of(module: nn.Module, arguments: Iterable[Any]) -> Signature:
    largest = max(_tensors_in(arguments), key=Tensor.numel, default=None)
    example = next(module.parameters(), None) if largest is None else largest
    if example is None or example.is_nested:
        raise NotReplayed("the call has no ordinary tensor")
    device = example.device
    has_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    settings = (
        module.training,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        has_autocast and torch.get_autocast_dtype(device.type),
        cudnn.enabled,
        cudnn.deterministic,
        cudnn.conv.fp32_precision if hasattr(cudnn, "conv") else cudnn.allow_tf32,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )
    return Signature(
        device, None if largest is None else (largest.shape, largest.dtype, largest.requires_grad), settings
    )


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)
        elif isinstance(value, Mapping):
            yield from _tensors_in(value.values())
        elif is_cache(value) and not torch.is_grad_enabled():
            raise NotReplayed("the call carries a cache that grows")


def check_context() -> None:
    """Refuse a call whose surroundings expect to see each operation, or to run it again."""
    if internals.MISSING:
        raise NotReplayed(f"PyTorch {torch.__version__} lacks {', '.join(internals.MISSING)}")
    if modes.has_dispatch_mode() or internals.has_function_mode():
        raise NotReplayed("a mode of PyTorch's is active, such as a default device or a counter of operations")
    if modes.has_func_transform() or modes.has_forward_ad() or torch.jit.is_tracing():
        raise NotReplayed("the call is under a transform or a tracer")
    if internals.has_global_hooks():
        raise NotReplayed("a hook is registered for all modules")
    if torch.is_anomaly_enabled():
        raise NotReplayed("anomaly detection is on")
    is_in_function = not internals.has_forward_gradients() and not torch.is_inference_mode_enabled()
    if autograd.has_saved_tensors_hooks() or is_in_function or internals.backward_pass() != -1:
        raise NotReplayed("the call is inside a checkpoint, or under other hooks for saved tensors")


def check_modules(module: nn.Module) -> None:
    if SKIPPED in vars(module):
        raise NotReplayed("it was skipped")
    for each in module.modules():
        if SKIPPED in vars(each):
            raise NotWhole("a module in it was skipped")
        is_managed = getattr(each, "_is_fsdp_managed_module", False)
        if is_managed or any(cls.__module__.startswith("torch.distributed.fsdp") for cls in type(each).__mro__):
            raise NotReplayed("FSDP moves the parameters at every step")
