"""Group norm in PyTorch's own operations. Each function takes a call of the operation of the same direction."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.common.activations import Keeps
from eaves.ops.common.decomposition import as_gradient, moments
from eaves.ops.group_norm.planner import Arrays, check_forward
from eaves.ops.group_norm.problem import usable_eps
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call


class Groups:
    """Checks a call, and views its tensors with the channel axis split in two: the group, and the channel within it."""

    def __init__(self, call: Call) -> None:
        self.x, self.number, self.dtype = call.x, call.options.groups, call.dtype or call.x.dtype
        self.axis = check_forward(Arrays(call.x, None, call.residual, call.weight, call.bias), call.options, self.dtype)
        self.channels, self.real = call.x.shape[self.axis], compute_type(call.x.dtype, self.dtype)
        self.size = math.prod(list(call.x.shape[1:])) // self.number

    def split(self, values: Tensor) -> Tensor:
        shape, axis = self.x.shape, self.axis
        return values.to(self.real).reshape(
            [*shape[:axis], self.number, self.channels // self.number, *shape[axis + 1 :]]
        )

    def joined(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return in_order_of(self.x, values.reshape(self.x.shape).to(dtype))

    def parameter(self, values: Tensor) -> Tensor:
        trailing = [1] * (self.x.ndim - self.axis - 1)
        return values.to(self.real).reshape([self.number, self.channels // self.number, *trailing])

    def total(self, values: Tensor) -> Tensor:
        return values.sum([each for each in range(1, values.ndim) if each != self.axis], keepdim=True)

    def channel_total(self, values: Tensor) -> Tensor:
        return values.sum([each for each in range(values.ndim) if each not in (self.axis, self.axis + 1)])


def native(call: Call) -> tuple[Tensor, None] | None:
    groups, activation = Groups(call), call.options.activation
    if groups.axis != 1 or groups.size <= 1:
        return None
    given = call.x, call.weight, call.bias
    is_uniform = all([each is None or each.dtype == groups.dtype for each in given])  # noqa: C419
    x, weight, bias = [each if each is None or is_uniform else each.to(groups.real) for each in given]
    z = functional.group_norm(x, groups.number, weight, bias, call.eps)
    y = activation.pytorch.forward(torch, z if call.residual is None else z + call.residual, activation.slope)
    return in_order_of(call.x, y.to(groups.dtype)), None


def forward(call: Call) -> tuple[Tensor, Tensor | None]:
    """Returns y and the statistics."""
    groups, activation = Groups(call), call.options.activation
    mean, centred, variance = moments(groups.split(call.x), groups.size, groups.total)
    weight = groups.parameter(mean.new_ones(groups.channels) if call.weight is None else call.weight)
    bias = groups.parameter(mean.new_zeros(groups.channels) if call.bias is None else call.bias)
    z = centred * (weight * (variance + usable_eps(call.eps, groups.size)).rsqrt()) + bias
    if call.residual is not None:
        z = z + groups.split(call.residual)
    statistics = torch.cat([part.detach().flatten() for part in (mean, variance, weight, bias)]) if call.saves else None
    return groups.joined(activation.pytorch.forward(torch, z, activation.slope), groups.dtype), statistics


def backward(call: Call) -> tuple[Tensor | None, ...]:
    """Returns dx, dweight, dbias and dresidual. They are differentiable in the weight and bias that are given."""
    groups, activation = Groups(call), call.options.activation
    checks.shape("dy", call.dy, call.x.shape)
    values, eps, count = groups.split(call.x), usable_eps(call.eps, groups.size), call.x.shape[0] * groups.number
    saved_mean, saved_variance, saved_weight, saved_bias = call.statistics.split([count] * 2 + [groups.channels] * 2)
    weight = groups.parameter(saved_weight if call.weight is None else call.weight)
    bias = groups.parameter(saved_bias if call.bias is None else call.bias)
    mean, centred, variance = moments(values, groups.size, groups.total)
    inverse_deviation = (variance + eps).rsqrt()
    normal = centred * inverse_deviation
    if activation.keeps is Keeps.MASK:
        # Forward's own statistics put each element on the same side of a step.
        gain = weight * (saved_variance.reshape(mean.shape) + eps).rsqrt()
        z = (values - saved_mean.reshape(mean.shape)) * gain + bias
    else:
        z = normal * weight + bias
    if call.residual is not None:
        z = z + groups.split(call.residual)
    dz = activation.pytorch.backward(torch, groups.split(call.dy), z, activation.slope)

    dnormal = dz * weight
    dnormal = dnormal - (groups.total(dnormal) + normal * groups.total(dnormal * normal)) / groups.size
    dx = dnormal * inverse_deviation
    if call.dx_addend is not None:
        dx = dx + groups.split(call.dx_addend)
    return (
        groups.joined(dx, call.x.dtype) if call.wanted.x else None,
        None if call.wanted.weight is None else as_gradient(groups.channel_total(dz * normal), call.wanted.weight),
        None if call.wanted.bias is None else as_gradient(groups.channel_total(dz), call.wanted.bias),
        groups.joined(dz, groups.dtype) if call.wanted.residual else None,
    )
