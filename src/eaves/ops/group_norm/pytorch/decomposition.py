"""Group norm in PyTorch's own operations. Each function takes a call of the operator of the same direction."""

import math

import torch
from torch import Tensor

from eaves.ops.common.activations import Keeps, restore
from eaves.ops.common.pytorch.norm import moments
from eaves.ops.group_norm.planner import Arrays, Options, check_forward
from eaves.ops.group_norm.problem import usable_eps
from eaves.runtime import checks
from eaves.runtime.pytorch.signature import Call
from eaves.runtime.pytorch.tensors import compute_type, in_order_of


def arrays_of(call: Call) -> Arrays:
    return Arrays(call.x, None, call.residual, call.weight, call.bias, call.eps)


def options_of(call: Call) -> Options:
    return Options(call.groups, call.axis, restore(call.activation, call.slope))


class Groups:
    """Checks a call, and views its tensors with the channel axis split in two: the group, and the channel within it."""

    def __init__(self, call: Call) -> None:
        self.x, self.number = call.x, call.groups
        self.axis = check_forward(arrays_of(call), options_of(call), call.dtype)
        self.channels, self.real = call.x.shape[self.axis], compute_type(call.x.dtype, call.dtype)
        self.size = math.prod(list(call.x.shape[1:])) // call.groups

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
        return values.sum([each for each in range(values.ndim) if each not in (self.axis, self.axis + 1)]).flatten()


def forward(call: Call) -> tuple[Tensor, Tensor | None]:
    """Returns y and the statistics."""
    groups, activation = Groups(call), restore(call.activation, call.slope)
    mean, centred, variance = moments(groups.split(call.x), groups.size, groups.total)
    weight = groups.parameter(mean.new_ones(groups.channels) if call.weight is None else call.weight)
    bias = groups.parameter(mean.new_zeros(groups.channels) if call.bias is None else call.bias)
    z = centred * (weight * (variance + usable_eps(call.eps, groups.size)).rsqrt()) + bias
    if call.residual is not None:
        z = z + groups.split(call.residual)
    statistics = torch.cat([part.detach().flatten() for part in (mean, variance, weight, bias)]) if call.saves else None
    return groups.joined(activation.pytorch.forward(torch, z, call.slope), call.dtype), statistics


def backward(call: Call) -> tuple[Tensor | None, ...]:
    """Returns dx, dweight, dbias and dresidual. They are differentiable in the weight and bias that are given."""
    groups, activation = Groups(call), restore(call.activation, call.slope)
    checks.shape("dy", call.dy, call.x.shape)
    values, eps, count = groups.split(call.x), usable_eps(call.eps, groups.size), call.x.shape[0] * call.groups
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
    dz = activation.pytorch.backward(torch, groups.split(call.dy), z, call.slope)

    dnormal = dz * weight
    dnormal = dnormal - (groups.total(dnormal) + normal * groups.total(dnormal * normal)) / groups.size
    dx = dnormal * inverse_deviation
    if call.dx_addend is not None:
        dx = dx + groups.split(call.dx_addend)
    return (
        groups.joined(dx, call.x.dtype) if call.wants_x else None,
        None if call.dweight_dtype is None else groups.channel_total(dz * normal).to(call.dweight_dtype),
        None if call.dbias_dtype is None else groups.channel_total(dz).to(call.dbias_dtype),
        groups.joined(dz, call.dtype) if call.wants_residual else None,
    )
