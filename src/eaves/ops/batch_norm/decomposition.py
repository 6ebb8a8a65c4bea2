"""Batch norm in PyTorch's own operations. Each function takes a call of the operation of the same direction."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.batch_norm.planner import keeps_mask, refuse_single_value
from eaves.ops.batch_norm.problem import (
    BIAS,
    COUNT,
    INVERSE_DEVIATION,
    MEAN,
    VARIANCE,
    WEIGHT,
    canonical_order,
    channel_axes,
)
from eaves.ops.common.activations import Keeps
from eaves.ops.common.decomposition import as_gradient, moments
from eaves.ops.common.norm import check_parameter
from eaves.runtime import checks
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.pytorch.tensors import compute_type, from_bits, in_order_of
from eaves.runtime.signature import Call

Exchange = Callable[[Tensor], Tensor]
"""From this rank's message to those of all ranks, stacked."""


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
        for name in ("weight", "bias", "running_mean", "running_var"):
            if isinstance(parameter := getattr(call, name), Tensor):
                check_parameter(name, parameter.shape, self.shape)
        checks.shape("residual", call.residual, self.x.shape)
        checks.dtype("residual", call.residual, self.x.dtype)
        checks.shape("lengths", self.lengths, self.x.shape[:1])
        if call.options.training and self.exchange is None:
            refuse_single_value(self.x.shape, self.x.numel(), self.size)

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


def native(call: Call) -> tuple[Tensor, None, None] | None:
    x, (_, activation, training, is_cumulative) = call.x, call.options
    channels = Channels(x, call.options.axes, call.lengths)
    channels.check(call)
    parameters = call.running_mean, call.running_var, call.weight, call.bias
    types = [getattr(each, "dtype", None) for each in parameters if each is not None]
    is_uniform = types.count(x.dtype) == len(types) or types.count(channels.real) == len(types)
    if call.lengths is not None or channels.axes != (1,) or not (is_uniform and x.is_floating_point() and x.numel()):
        return None
    if call.batches_tracked is not None:
        call.batches_tracked.add_(1)
    momentum = 1 / float(call.batches_tracked) if is_cumulative else call.momentum
    # Unlike the function in `torch.nn.functional`, this one takes an eps of 0.
    mean, var, weight, bias = parameters
    z = torch.batch_norm(
        x, weight, bias, mean, var, training or mean is None, momentum, call.eps, torch.backends.cudnn.enabled
    )
    y = activation.pytorch.forward(torch, z if call.residual is None else z + call.residual, activation.slope)
    return in_order_of(x, y), None, None


def forward(call: Call) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns y, the statistics and the mask. A call with an `exchange` takes its statistics over all ranks."""
    x, activation, saves = call.x, call.options.activation, getattr(call, "saves", True)
    channels = Channels(x, call.options.axes, call.lengths, getattr(call, "exchange", None))
    channels.check(call)
    uses_batch = call.options.training or call.running_mean is None
    values, statistics, mask = channels.masked(x.to(channels.real)), None, None
    is_exported = modes.is_exporting() or torch.jit.is_tracing()
    if is_exported and not (uses_batch or saves) and channels.axes == (1,) and _has_usual_order(x):
        # A runtime can fold this one operator into the convolution before it.
        given = call.running_mean, call.running_var, call.weight, call.bias
        mean, var, weight, bias = [None if each is None else each.to(channels.real) for each in given]
        z = functional.batch_norm(values, mean, var, weight, bias, eps=call.eps)
    else:
        z, statistics = _normalized(values, channels, call, uses_batch, saves)
    if call.residual is not None:
        z = z + channels.masked(call.residual)
    if saves and keeps_mask(activation, call.residual is not None, uses_batch=uses_batch):
        passes = activation.pytorch.backward(torch, z.new_ones(()), z.detach(), 0.0) != 0
        mask = _packed(passes, canonical_order(x.shape, x.stride(), channels.axes, call.lengths is not None))
    y = channels.masked(activation.pytorch.forward(torch, z, activation.slope))
    y = y if x.is_floating_point() else y.nan_to_num(0).round().clamp(-128, 127)
    return in_order_of(x, y.to(x.dtype)), statistics, mask


def from_moments(call: Call) -> tuple[Tensor, Tensor | None]:
    _, statistics, mask = forward(call)
    assert statistics is not None
    count = Channels(call.x, call.options.axes, call.lengths).count() if call.uses_batch else statistics[COUNT]
    return torch.cat([statistics[:COUNT], count.expand(1, statistics.shape[1])]), mask


def update_running_statistics(call: Call, results: Any) -> None:
    """What the kernels of training write. The results are the statistics, or have those as their second."""
    statistics = from_bits(results[1] if isinstance(results, tuple) else results)
    for name in ("running_mean", "running_var"):
        if (running := getattr(call, name)) is not None:
            if not isinstance(running, Tensor):
                raise TypeError(f"{name} is written to, so it must be a tensor, not a {type(running).__name__}")
            check_parameter(name, running.shape, Channels(call.x, call.options.axes, None).shape)
    with torch.no_grad():
        batches, count = call.batches_tracked, statistics[COUNT]
        if batches is not None:
            batches.add_(1)
        if call.running_mean is None:
            return
        share = batches.to(statistics.dtype).reciprocal() if call.options.is_cumulative else call.momentum
        unbiased = statistics[VARIANCE] * count / (count - 1)
        for running, new, fewest in ((call.running_mean, statistics[MEAN], 1), (call.running_var, unbiased, 2)):
            old = running.flatten().to(compute_type(running.dtype, new.dtype))
            updated = torch.where(count >= fewest, (1 - share) * old + share * new, old)
            unversioned(running).copy_(updated.reshape(running.shape))


def unversioned(running: Tensor) -> Tensor:
    """A tensor through which a write leaves the version alone, as the kernels do. A tracer gets `running` itself."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or modes.has_func_transform()
    return running if is_traced or type(running) not in ORDINARY else running.data


def _has_usual_order(x: Tensor) -> bool:
    """Whether x is contiguous or channels-last. If not, PyTorch's result has one order in a trace and one in a run."""
    return x.is_contiguous() or (x.ndim in (4, 5) and x.movedim(1, -1).is_contiguous())


def _normalized(
    values: Tensor, channels: Channels, call: Call, uses_batch: bool, saves: bool
) -> tuple[Tensor, Tensor | None]:
    """The values after weight and bias, and the statistics if the caller needs them."""
    if uses_batch:
        count = channels.count()
        mean, centred, variance = channels.moments(values, count)
    else:
        mean, variance, count = (
            channels.spread(call.running_mean),
            channels.spread(call.running_var),
            values.new_ones(()),
        )
        centred = values - mean
    inverse_deviation = torch.where(count > 0, variance + call.eps, math.inf).rsqrt()
    weight = torch.ones_like(mean) if call.weight is None else channels.spread(call.weight)
    bias = torch.zeros_like(mean) if call.bias is None else channels.spread(call.bias)
    z = centred * (weight * inverse_deviation) + bias
    if not (uses_batch or saves):
        return z, None
    moments = [torch.where(count > 0, moment, math.nan) for moment in (mean, variance)]
    rows = *moments, inverse_deviation, weight, bias, count.expand(mean.shape)
    return z, torch.stack([row.detach().flatten() for row in rows])


def backward(call: Call) -> tuple[Tensor | None, ...]:
    """Returns dx, dweight, dbias, dresidual and None. They are differentiable in the weight and bias that are given."""
    x, (strides, axes, activation, uses_batch), wanted = call.x, call.options, call.wanted
    checks.shape("dy", call.dy, x.shape)
    channels = Channels(x, axes, call.lengths, getattr(call, "exchange", None))
    dy = call.dy if call.dy_addend is None else call.dy + call.dy_addend
    values, dz = channels.masked(x.to(channels.real)), channels.masked(dy.to(channels.real))
    saved = [channels.spread(row) for row in call.statistics.unbind()]
    centred, inverse_deviation = channels.masked(values - saved[MEAN]), saved[INVERSE_DEVIATION]
    if call.mask is not None:
        order = canonical_order(x.shape, strides, channels.axes, call.lengths is not None)
        blocked = activation.pytorch.backward(torch, dz, -dz.new_ones(()), activation.slope)
        dz = torch.where(_unpacked(call.mask, x.shape, order), dz, blocked)
    elif activation.keeps is Keeps.MASK:
        # Forward's own expression puts each element on the same side of a step.
        z = centred * (saved[WEIGHT] * inverse_deviation) + saved[BIAS]
        dz = activation.pytorch.backward(torch, dz, z, activation.slope)
    if uses_batch:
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
        dz = activation.pytorch.backward(torch, dz, z, activation.slope)

    dbias, dweight, dnormal = channels.own_sum(dz), channels.own_sum(dz * normal), dz
    if uses_batch:
        dnormal = dz - (channels.over_ranks(dbias) + normal * channels.over_ranks(dweight)) / count.clamp(min=1)
    dx = channels.masked(dnormal * (weight * inverse_deviation)) if wanted.x else None
    return (
        None if dx is None else in_order_of(x, (dx if call.dx_addend is None else dx + call.dx_addend).to(x.dtype)),
        None if wanted.weight is None else as_gradient(dweight, wanted.weight),
        None if wanted.bias is None else as_gradient(dbias, wanted.bias),
        in_order_of(x, dz.to(x.dtype)) if wanted.residual else None,
        None,
    )


def _packed(truths: Tensor, order: list[int]) -> Tensor:
    flat = truths.permute(order).flatten().to(torch.uint8)
    return (functional.pad(flat, (0, -flat.numel() % 8)).view(-1, 8) * _bits(flat)).sum(1).to(torch.uint8)


def _unpacked(mask: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    flat = (mask[:, None] & _bits(mask)).flatten()[: math.prod(shape)] != 0
    return flat.view([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


def _bits(beside: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=beside.device)).to(torch.uint8)
