"""Group and instance norm, as modules and as calls of `functional.group_norm` and `instance_norm`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import group_norm
from eaves.nn.fusion import calls
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.group_norm import Settings
from eaves.nn.inputs import HALVES, has_kernels
from eaves.nn.namesake import Result
from eaves.ops import fused
from eaves.ops.common.activations import Keeps
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.pytorch.tensors import autocast_type


class GroupNorm(WithEpilogue):
    name = "group_norm"
    keeps_more_than_pytorch = True

    alias: Any = None
    """A rule's request for a second result: see `rules/aliases.py`."""
    wanted: Result | None = None
    """The type and order that the only consumer would give the result first."""

    def __init__(self, x: Any, settings: Settings, obstacle: str | None = None) -> None:
        self.x, self.settings, self._obstacle = x, settings, obstacle

    def obstacle(self) -> str | None:
        return self._obstacle

    def fits(self, x: Any) -> bool:
        settings = self.settings
        if not (has_kernels(x) and isinstance(settings.eps, float) and 0 <= settings.eps <= 1):
            return False
        for parameter in (settings.weight, settings.bias):
            if parameter is not None and not (type(parameter) in ORDINARY and self._goes_with(parameter, x)):
                return False
        has_one_shape = settings.bias is None or (
            settings.weight is not None and settings.bias.shape == settings.weight.shape
        )
        return has_one_shape and group_norm.fits_shape(settings, x)

    def _goes_with(self, parameter: Tensor, x: Tensor) -> bool:
        """Whether PyTorch takes a parameter of this device and type."""
        if parameter.device != x.device or parameter.dtype is x.dtype:
            return parameter.device == x.device
        takes_mixed_types = x.is_cpu or self.settings.groups is None or autocast_type(x) is not None
        return takes_mixed_types and parameter.dtype is torch.float32 and x.dtype in HALVES

    def result(self) -> Result:
        return group_norm.usual_result(self.settings, self.x)

    def keeps_residual(self) -> bool:
        """A group norm keeps no mask, and works the activation's input out again."""
        return self.activation.keeps is not Keeps.NOTHING

    def pytorch_keeps_x(self) -> bool:
        return self.x.is_contiguous() and self.result().dtype is self.x.dtype

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        settings, result = self.settings, self.wanted or self.result()
        if self.alias is None or residual is not None or not (result.keeps_order or x.is_contiguous()):
            return group_norm.normalize(settings, x, residual, self.activation, result)
        weight, bias, groups = settings.weight, settings.bias, settings.groups or x.shape[1]
        y, second = fused.group_norm_with_alias(x, weight, bias, groups, settings.eps, self.activation, result.dtype)
        self.alias.fill(second, x)
        return y


class InstanceNorm(GroupNorm):
    name = "instance_norm"


def of_module(module: Any, input: Any) -> GroupNorm:
    if isinstance(module, nn.GroupNorm):
        return GroupNorm(input, group_norm.settings_of(module))
    obstacle = "it keeps running statistics" if group_norm.has_running_statistics(module) else None
    return InstanceNorm(input, group_norm.settings_of(module), obstacle)


def _group_norm(input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> GroupNorm | None:
    return None if num_groups is None else GroupNorm(input, Settings(weight, bias, eps, num_groups))


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> InstanceNorm:
    is_plain = running_mean is None and running_var is None and use_input_stats is True
    return InstanceNorm(input, Settings(weight, bias, eps, None), None if is_plain else "it keeps running statistics")


calls.layer(nn.GroupNorm, of_module, "group_norm")
calls.namesake(group_norm.GroupNorm, of_module)
calls.function(functional, "group_norm", _group_norm)
calls.kind("group_norm", nn.GroupNorm)

_INSTANCE_NORMS = (group_norm.InstanceNorm1d, group_norm.InstanceNorm2d, group_norm.InstanceNorm3d)
for _ours in _INSTANCE_NORMS:
    calls.layer(_ours.__bases__[-1], of_module, "instance_norm", "_apply_instance_norm", "_check_input_dim")
    calls.namesake(_ours, of_module)
calls.function(functional, "instance_norm", _instance_norm)
calls.kind("instance_norm", *[ours.__bases__[-1] for ours in _INSTANCE_NORMS])
calls.kind("instance_norm", nn.LazyInstanceNorm1d, nn.LazyInstanceNorm2d, nn.LazyInstanceNorm3d)
