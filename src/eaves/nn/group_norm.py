"""The group and instance norm modules. A PyTorch module becomes one of them by changing its class."""

import inspect
import warnings  # noqa: F401
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from eaves.nn.inputs import is_channels_last, is_ordinary
from eaves.ops import fused
from eaves.ops.common import activations
from eaves.ops.group_norm import op
from eaves.runtime import checks
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.routing import KERNELS, is_recording, route
from eaves.runtime.pytorch.tensors import autocast_type, float_type, in_order_of


class Result(NamedTuple):
    """The type and memory order of a module's result."""

    dtype: torch.dtype
    keeps_order: bool
    """Whether it has the order of x. Otherwise it is contiguous."""


def _forward_like(namesake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Our `forward`. TorchScript compiles the namesake's instead, and looks for `F` and `warnings` in this file."""

    def forward(
        self: Any,
        input: Any,
        *,
        residual: Tensor | None = None,
        activation: activations.Argument = None,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> Any:
        """Return `activation(norm(input) + residual)`.

        The arguments and errors are those of `eaves.group_norm`. By default the result has the type and the memory
        order of PyTorch's. `memory_format=torch.preserve_format` keeps the input's order, which saves a copy.
        """
        record, dtype = activations.lookup(activation), None if dtype is None else float_type("dtype", dtype)
        if prepare(self, input) is not None:
            usual, x = usual_result(self, input), input
            if memory_format not in (None, torch.preserve_format):
                x = x.contiguous(memory_format=memory_format)
            result = Result(dtype or usual.dtype, memory_format is not None or usual.keeps_order)
            return normalize(self, x, residual, record, result)
        if isinstance(input, fx.Proxy) and (path := input.tracer.path_of_module(self)):  # type: ignore[attr-defined]
            options = {"residual": residual, "activation": activation, "dtype": dtype, "memory_format": memory_format}
            given = {name: value for name, value in options.items() if value is not None}
            return input.tracer.create_proxy("call_module", path, (input,), given)
        z = namesake(self, input)
        if is_ordinary(z):
            checks.shape("residual", residual, z.shape)
        y = record.pytorch.forward(torch, z if residual is None else z + residual, record.slope)
        return _as_asked(y, input, dtype, memory_format)

    vars(forward).update(__signature__=inspect.signature(forward), __wrapped__=namesake)
    return forward


def _as_asked(y: Tensor, x: Tensor, dtype: torch.dtype | None, memory_format: Any) -> Tensor:
    y = y if dtype is None else y.to(dtype)
    if memory_format is torch.preserve_format:
        return in_order_of(x, y)
    return y if memory_format is None else y.contiguous(memory_format=memory_format)


def prepare(module: Any, x: Any) -> Tensor | None:
    """x, or None where the namesake must take it: for want of a kernel, or to word its own error."""
    if not (is_ordinary(x) and x.is_floating_point()):
        return None
    if isinstance(module, nn.GroupNorm):
        fits = x.ndim >= 2 and x.numel() > module.num_groups and x.shape[1] % module.num_groups == 0
        return x if fits and (module.weight is None or module.weight.shape == x.shape[1:2]) else None
    axis = x.ndim - module.spatial_axes - 1
    fits = axis in (0, 1) and x.shape[axis] == module.num_features and x.numel() > x.shape[: axis + 1].numel()
    return x if fits and not module.track_running_stats and module.running_mean is None else None


def usual_result(module: Any, x: Tensor) -> Result:
    """What the namesake gives. A later `view` may depend on its order."""
    if not isinstance(module, nn.GroupNorm):
        return Result(x.dtype, False)
    keeps_order = is_channels_last(x.stride()) and (x.is_cpu or _keeps_channels_last(x.device.type, x.device.index))
    return Result(op.default_type(x), keeps_order)


def result_for(module: Any, x: Tensor, residual: Tensor | None, consumer: Any) -> Result:
    """The cheapest result that cannot be told from the usual one, if only this convolution or linear layer sees it."""
    dtype, keeps_order = usual_result(module, x)
    weight = consumer.weight
    if residual is None and dtype == torch.float32:
        dtype = autocast_type(x) or dtype  # The consumer would round to this first.
    # With such a weight, a convolution's result is channels-last whatever the order of its input.
    has_weight_last = weight.ndim == x.ndim and weight.stride(1) == 1 < weight.shape[1] == weight.stride(-1)
    return Result(dtype, keeps_order or (has_weight_last and is_channels_last(x.stride())))


def cancels_bias(module: Any, x: Tensor, bias: Tensor) -> bool:
    """Whether the module gives the same for x without a bias for each channel, as it does if each is a group."""
    if isinstance(module, nn.GroupNorm):
        return module.num_groups == x.shape[1]
    return x.ndim == module.spatial_axes + 2 and prepare(module, x) is not None


def normalize(module: Any, x: Tensor, residual: Tensor | None, activation: Any, result: Result) -> Tensor:
    """Run a group or instance norm module on a prepared x."""
    is_group_norm = isinstance(module, nn.GroupNorm)
    if not is_group_norm and x.ndim == module.spatial_axes + 1:
        checks.shape("residual", residual, x.shape)
        return normalize(module, x[None], None if residual is None else residual[None], activation, result)[0]
    groups, x = module.num_groups if is_group_norm else module.num_features, x if result.keeps_order else x.contiguous()
    return op.normalize(x, residual, module.weight, module.bias, groups, module.eps, activation, result.dtype)


def normalize_and_fork(
    module: Any, x: Tensor, residual: Tensor | None, activation: Any, result: Result
) -> tuple[Tensor, Tensor | None]:
    """`normalize`, with the twin of x where backward can take one: see fork.py."""
    is_usual = isinstance(module, nn.GroupNorm) and residual is None and (result.keeps_order or x.is_contiguous())
    if not (is_usual and is_recording((x,)) and route(x, module.weight, module.bias) == KERNELS):
        return normalize(module, x, residual, activation, result), None
    return fused.group_norm_with_alias(
        x, module.weight, module.bias, module.num_groups, module.eps, activation, result.dtype
    )


@modes.constant_under_compile
def _keeps_channels_last(device_type: str, index: int) -> bool:
    return _tried_channels_last(device_type, index)


@cache
def _tried_channels_last(device_type: str, index: int) -> bool:
    """PyTorch's GPU kernels differ in this between versions."""
    x = torch.zeros(2, 2, 2, 2, device=torch.device(device_type, index)).movedim(-1, 1)
    return not F.group_norm(x, 1).is_contiguous()


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`, whose `forward` also takes `residual`, `activation`, `dtype` and `memory_format`."""

    forward = _forward_like(nn.GroupNorm.forward)


class InstanceNorm1d(nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, whose `forward` is called as that of our `GroupNorm` is."""

    spatial_axes = 1
    forward = _forward_like(nn.InstanceNorm1d.forward)


class InstanceNorm2d(nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, whose `forward` is called as that of our `GroupNorm` is."""

    spatial_axes = 2
    forward = _forward_like(nn.InstanceNorm2d.forward)


class InstanceNorm3d(nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, whose `forward` is called as that of our `GroupNorm` is."""

    spatial_axes = 3
    forward = _forward_like(nn.InstanceNorm3d.forward)


CLASSES = (GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d)
