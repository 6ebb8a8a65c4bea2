"""The group and instance norm modules, and what `convert` shares with them to match PyTorch's layers."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from eaves.nn import internals
from eaves.nn.inputs import is_channels_last, is_ordinary
from eaves.nn.namesake import Namesake, Result, traced_call, with_epilogue
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.group_norm import op
from eaves.runtime import checks
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.tensors import float_type, in_order_of

_INSTANCE_NORM_RANKS = ((nn.InstanceNorm2d, 4), (nn.InstanceNorm3d, 5), (nn.InstanceNorm1d, 3))


class Settings(NamedTuple):
    """What one call of a group or instance norm reads beside its input."""

    weight: Any
    bias: Any
    eps: Any
    groups: int | None
    """An instance norm has one for each channel, and None here."""
    rank: int | None = None
    """The number of axes of an instance norm module's batch. It also takes one sample, which has one axis fewer."""
    channels: int | None = None
    """How many channels an instance norm module was built for."""


def settings_of(module: Any) -> Settings:
    weight, bias = internals.weight_and_bias(module)
    if isinstance(module, nn.GroupNorm):
        return Settings(weight, bias, module.eps, module.num_groups)
    rank = next(rank for module_class, rank in _INSTANCE_NORM_RANKS if isinstance(module, module_class))
    return Settings(weight, bias, module.eps, None, rank, module.num_features)


def has_running_statistics(module: Any) -> bool:
    return not isinstance(module, nn.GroupNorm) and (module.track_running_stats or module.running_mean is not None)


def fits_shape(settings: Settings, x: Tensor) -> bool:
    """Whether Eaves takes this shape. For any other, PyTorch words its own error or warning."""
    axis = 1 if settings.rank is None else x.ndim - settings.rank + 1
    if axis not in (0, 1) or x.ndim <= axis:
        return False
    channels = x.shape[axis]
    if settings.weight is not None and settings.weight.shape != (channels,):
        return False
    if settings.groups is not None:
        return 0 < settings.groups < x.numel() and channels % settings.groups == 0
    return settings.channels in (None, channels) and x.numel() > x.shape[: axis + 1].numel()


def usual_result(settings: Settings, x: Tensor) -> Result:
    """What PyTorch gives. A later `view` may depend on its order."""
    if settings.groups is None:
        return Result(x.dtype, False)
    keeps_order = is_channels_last(x.stride()) and (x.is_cpu or _keeps_channels_last(x.device.type, x.device.index))
    return Result(op.default_type(x), keeps_order)


def normalize(settings: Settings, x: Tensor, residual: Tensor | None, activation: Activation, result: Result) -> Tensor:
    """Run a group or instance norm on an x whose shape fits."""
    if x.ndim + 1 == settings.rank:
        checks.shape("residual", residual, x.shape)
        return normalize(settings, x[None], None if residual is None else residual[None], activation, result)[0]
    x, groups = x if result.keeps_order else x.contiguous(), settings.groups or x.shape[1]
    return op.normalize(x, residual, settings.weight, settings.bias, groups, settings.eps, activation, result.dtype)


@modes.constant_under_compile
def _keeps_channels_last(device_type: str, index: int) -> bool:
    return _tried_channels_last(device_type, index)


@cache
def _tried_channels_last(device_type: str, index: int) -> bool:
    """PyTorch's GPU kernels differ in this between versions."""
    x = torch.zeros(2, 2, 2, 2, device=torch.device(device_type, index)).movedim(-1, 1)
    return not functional.group_norm(x, 1).is_contiguous()


class FusingGroupNorm(Namesake):
    """What the group and instance norm modules share."""

    def forward(
        self,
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
        takes_input = is_ordinary(input) and input.is_floating_point() and not has_running_statistics(self)
        if takes_input and not self.is_left_to_pytorch() and fits_shape(settings := settings_of(self), input):
            record, dtype = activations.lookup(activation), None if dtype is None else float_type("dtype", dtype)
            usual, x = usual_result(settings, input), input
            if memory_format not in (None, torch.preserve_format):
                x = x.contiguous(memory_format=memory_format)
            result = Result(dtype or usual.dtype, memory_format is not None or usual.keeps_order)
            return normalize(settings, x, residual, record, result)
        options = {"residual": residual, "activation": activation, "dtype": dtype, "memory_format": memory_format}
        if (node := traced_call(self, input, **options)) is not None:
            return node
        return _as_asked(super().forward(input), input, **options)  # type: ignore[misc]


@fx.wrap  # The options of a module that is the root of a trace are known only when the trace is run.
def _as_asked(z: Tensor, x: Tensor, residual: Any, activation: Any, dtype: Any, memory_format: Any) -> Tensor:
    if is_ordinary(z):
        checks.shape("residual", residual, z.shape)
    y = with_epilogue(z, residual, activations.lookup(activation))
    y = y if dtype is None else y.to(float_type("dtype", dtype))
    if memory_format is torch.preserve_format:
        return in_order_of(x, y)
    return y if memory_format is None else y.contiguous(memory_format=memory_format)


class GroupNorm(FusingGroupNorm, nn.GroupNorm):
    """`torch.nn.GroupNorm`, whose `forward` also takes `residual`, `activation`, `dtype` and `memory_format`."""


class InstanceNorm1d(FusingGroupNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, whose `forward` is called as that of our `GroupNorm` is."""


class InstanceNorm2d(FusingGroupNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, whose `forward` is called as that of our `GroupNorm` is."""


class InstanceNorm3d(FusingGroupNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, whose `forward` is called as that of our `GroupNorm` is."""
