"""Batch norm in PyTorch's own operations. Each function takes a call of the operator of the same direction."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.batch_norm.planner import keeps_mask
from eaves.ops.batch_norm.problem import (
    BIAS,
    INVERSE_DEVIATION,
    MEAN,
    VARIANCE,
    WEIGHT,
    canonical_order,
    channel_axes,
)
from eaves.ops.batch_norm.saved import Exchange
from eaves.ops.common.activations import Keeps, restore
from eaves.ops.common.norm import check_parameter
from eaves.ops.common.pytorch.norm import moments
from eaves.runtime import checks
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.signature import Call, replaced
from eaves.runtime.pytorch.tensors import compute_type, in_order_of


class Channels:
    """Which values of x, on all ranks, make up each channel."""

    def __init__(self, x: Tensor, axes: Sequence[int], lengths: Any, exchange: Exchange | None = None) -> None:
        self.x, self.lengths, self.exchange = x, lengths, exchange
        self.axes = channel_axes(axes, x.ndim, lengths is not None)
        self.others = [axis for axis in range(x.ndim) if axis not in self.axes]
        self.shape = [x.shape[axis] for axis in self.axes]
        self.size = math.prod(self.shape)
        self.real = compute_type(x.dtype)

    def check(self, call: Call) -> None:
        """Check the other tensors of a forward call."""
        named = {"weight": call.weight, "bias": call.bias, "running_mean": call.mean, "running_var": call.var}
        for name, parameter in named.items():
            if parameter is not None:
                check_parameter(name, parameter.shape, self.shape)
        checks.shape("residual", call.residual, self.x.shape)
        checks.dtype("residual", call.residual, self.x.dtype)
        checks.shape("lengths", self.lengths, self.x.shape[:1])

    def spread(self, parameter: Tensor) -> Tensor:
        return parameter.to(self.real).reshape([n if axis in self.axes else 1 for axis, n in enumerate(self.x.shape)])

    def masked(self, values: Tensor) -> Tensor:
        return values if self.lengths is None else torch.where(self._is_live(), values, 0)

    def own_sum(self, values: Tensor) -> Tensor:
        return values.sum(self.others, keepdim=True) if self.others else values

    def over_ranks(self, share: Tensor) -> Tensor:
        return share if self.exchange is None else _SumOverRanks.apply(share, self.exchange)

    def count(self) -> Tensor:
        if self.lengths is not None:
            return self.over_ranks(self._is_live().sum()).to(self.real)
        own = math.prod([self.x.shape[axis] for axis in self.others])
        return self.over_ranks(self.x.new_full((), own, dtype=torch.int64)).to(self.real)

    def moments(self, values: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return moments(values, count.clamp(min=1), lambda terms: self.over_ranks(self.own_sum(terms)), self.masked)

    def _is_live(self) -> Tensor:
        steps = torch.arange(self.x.shape[3 - self.axes[0]], device=self.x.device)
        return (steps < self.lengths.to(self.x.device)[:, None]).unsqueeze(self.axes[0])


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange(share.contiguous()).sum(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.exchange), None


def forward(call: Call, exchange: Exchange | None = None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns y, the statistics and the mask."""
    x, activation = call.x, restore(call.activation, call.slope)
    channels = Channels(x, call.axes, call.lengths, exchange)
    channels.check(call)
    values, statistics, mask = channels.masked(x.to(channels.real)), None, None
    is_exported = modes.is_exporting() or torch.jit.is_tracing()
    if is_exported and call.mean is not None and not call.saves and channels.axes == (1,) and _has_usual_order(x):
        # A runtime can fold this one operator into the convolution before it.
        given = call.mean, call.var, call.weight, call.bias
        mean, var, weight, bias = [None if each is None else each.to(channels.real) for each in given]
        z = functional.batch_norm(values, mean, var, weight, bias, eps=call.eps)
    else:
        z, statistics = _normalized(values, channels, call)
    if call.residual is not None:
        z = z + channels.masked(call.residual)
    if call.saves and keeps_mask(activation, call.residual is not None, uses_batch=call.mean is None):
        passes = activation.pytorch.backward(torch, z.new_ones(()), z.detach(), 0.0) != 0
        mask = _packed(passes, canonical_order(x.shape, x.stride(), channels.axes, call.lengths is not None))
    y = channels.masked(activation.pytorch.forward(torch, z, call.slope))
    return in_order_of(x, y.to(x.dtype)), statistics, mask


def _has_usual_order(x: Tensor) -> bool:
    """For any other, PyTorch's operator has one memory order in a trace and another when it runs."""
    return x.is_contiguous() or (x.ndim in (4, 5) and x.movedim(1, -1).is_contiguous())


def _normalized(values: Tensor, channels: Channels, call: Call) -> tuple[Tensor, Tensor | None]:
    """The values after weight and bias, and the statistics if the caller needs them."""
    if call.mean is None:
        count = channels.count()
        mean, centred, variance = channels.moments(values, count)
    else:
        mean, variance, count = channels.spread(call.mean), channels.spread(call.var), values.new_ones(())
        centred = values - mean
    inverse_deviation = torch.where(count > 0, variance + call.eps, math.inf).rsqrt()
    weight = torch.ones_like(mean) if call.weight is None else channels.spread(call.weight)
    bias = torch.zeros_like(mean) if call.bias is None else channels.spread(call.bias)
    z = centred * (weight * inverse_deviation) + bias
    if call.mean is not None and not call.saves:
        return z, None
    moments = [torch.where(count > 0, moment, math.nan) for moment in (mean, variance)]
    rows = *moments, inverse_deviation, weight, bias, count.expand(mean.shape)
    return z, torch.stack([row.detach().flatten() for row in rows])


def backward(call: Call, exchange: Exchange | None = None) -> tuple[Tensor | None, ...]:
    """Returns dx, dweight, dbias and dresidual. They are differentiable in the weight and bias that are given."""
    x, activation = call.x, restore(call.activation, call.slope)
    checks.shape("dy", call.dy, x.shape)
    channels = Channels(x, call.axes, call.lengths, exchange)
    values, dz = channels.masked(x.to(channels.real)), channels.masked(call.dy.to(channels.real))
    saved = [channels.spread(row) for row in call.statistics.unbind()]
    centred, inverse_deviation = channels.masked(values - saved[MEAN]), saved[INVERSE_DEVIATION]
    if call.mask is not None:
        order = canonical_order(x.shape, call.strides, channels.axes, call.lengths is not None)
        blocked = activation.pytorch.backward(torch, dz, -dz.new_ones(()), call.slope)
        dz = torch.where(_unpacked(call.mask, x.shape, order), dz, blocked)
    elif activation.keeps is Keeps.MASK:
        # Forward's own expression puts each element on the same side of a step.
        z = centred * (saved[WEIGHT] * inverse_deviation) + saved[BIAS]
        dz = activation.pytorch.backward(torch, dz, z, call.slope)
    if call.uses_batch:
        # These are the values that were saved, but as functions of x.
        count = channels.count()
        _, centred, variance = channels.moments(values, count)
        growth = (variance - saved[VARIANCE].nan_to_num(0)) * inverse_deviation.square()
        inverse_deviation = inverse_deviation * (1 + growth).rsqrt()
    normal = centred * inverse_deviation
    weight = saved[WEIGHT] if call.weight is None else channels.spread(call.weight)
    if activation.keeps is Keeps.INPUT:
        z = normal * weight + (saved[BIAS] if call.bias is None else channels.spread(call.bias))
        z = z if call.residual is None else z + channels.masked(call.residual)
        dz = activation.pytorch.backward(torch, dz, z, call.slope)

    dbias, dweight, dnormal = channels.own_sum(dz), channels.own_sum(dz * normal), dz
    if call.uses_batch:
        dnormal = dz - (channels.over_ranks(dbias) + normal * channels.over_ranks(dweight)) / count.clamp(min=1)
    return (
        in_order_of(x, channels.masked(dnormal * (weight * inverse_deviation)).to(x.dtype)) if call.wants_x else None,
        None if call.dweight_shape is None else dweight.reshape(call.dweight_shape).to(call.dweight_dtype),
        None if call.dbias_shape is None else dbias.reshape(call.dbias_shape).to(call.dbias_dtype),
        in_order_of(x, dz.to(x.dtype)) if call.wants_residual else None,
    )


def fork_backward(call: Call) -> tuple[Tensor | None, ...]:
    dx, *others = backward(call if call.dy_addend is None else replaced(call, dy=call.dy + call.dy_addend))
    return dx if call.dx_addend is None else in_order_of(call.x, dx + call.dx_addend), *others


def _packed(truths: Tensor, order: list[int]) -> Tensor:
    flat = truths.permute(order).flatten().to(torch.uint8)
    return (functional.pad(flat, (0, -flat.numel() % 8)).view(-1, 8) * _bits(flat)).sum(1).to(torch.uint8)


def _unpacked(mask: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    flat = (mask[:, None] & _bits(mask)).flatten()[: math.prod(shape)] != 0
    return flat.view([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


def _bits(beside: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=beside.device)).to(torch.uint8)
