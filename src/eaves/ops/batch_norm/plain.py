"""Batch norm in PyTorch's own operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.batch_norm.calls import Exchange
from eaves.ops.batch_norm.layout import canonical_order, channel_axes, check_parameter
from eaves.ops.batch_norm.planner import keeps_mask
from eaves.ops.batch_norm.problem import BIAS, INVERSE_DEVIATION, MEAN, VARIANCE, WEIGHT
from eaves.runtime import checks
from eaves.runtime.pytorch import compute_type


class Channels:
    """Which values of x, on all ranks, make up each channel."""

    def __init__(self, x: Tensor, axes: Sequence[int], lengths: Any, exchange: Exchange | None = None) -> None:
        self.x, self.lengths, self.exchange = x, lengths, exchange
        self.axes = channel_axes(axes, x.ndim, lengths is not None)
        self.others = [axis for axis in range(x.ndim) if axis not in self.axes]
        self.shape = [x.shape[axis] for axis in self.axes]
        self.size = math.prod(self.shape)
        self.real = compute_type(x.dtype)

    def check(self, weight: Any, bias: Any, residual: Any, mean: Any, var: Any) -> None:
        for name, parameter in (("weight", weight), ("bias", bias), ("running_mean", mean), ("running_var", var)):
            if parameter is not None:
                check_parameter(name, parameter.shape, self.shape)
        checks.shape("residual", residual, self.x.shape)
        checks.dtype("residual", residual, self.x.dtype)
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
        return self.over_ranks(torch.full((), own, dtype=torch.int64, device=self.x.device)).to(self.real)

    def moments(self, values: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the values less it, and the variance. A second sum takes out the rounding of the first."""
        count = count.clamp(min=1)
        rough = self.over_ranks(self.own_sum(values.detach())) / count
        gaps = self.masked(values - rough)
        excess = self.over_ranks(self.own_sum(gaps)) / count
        centred = self.masked(gaps - excess)
        return rough + excess, centred, self.over_ranks(self.own_sum(centred.square())) / count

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


def forward(
    x: Tensor,
    weight: Any,
    bias: Any,
    residual: Any,
    mean: Any,
    var: Any,
    lengths: Any,
    axes: Sequence[int],
    activation: str | None,
    eps: float,
    saves: bool,
    exchange: Exchange | None = None,
) -> tuple[Tensor, Any, Any]:
    channels = Channels(x, axes, lengths, exchange)
    channels.check(weight, bias, residual, mean, var)
    values, statistics, mask = channels.masked(x.to(channels.real)), None, None
    if mean is not None and not saves and channels.axes == (1,) and _is_exporting():
        # As one operator, which a runtime can fold into the convolution before it.
        flat = [None if each is None else each.to(channels.real) for each in (mean, var, weight, bias)]
        z = functional.batch_norm(values, flat[0], flat[1], flat[2], flat[3], eps=eps)
    else:
        if mean is None:
            count = channels.count()
            centre, centred, variance = channels.moments(values, count)
        else:
            centre, variance, count = channels.spread(mean), channels.spread(var), values.new_ones(())
            centred = values - centre
        inverse_deviation = torch.where(count > 0, variance + eps, math.inf).rsqrt()
        scale = torch.ones_like(centre) if weight is None else channels.spread(weight)
        shift = torch.zeros_like(centre) if bias is None else channels.spread(bias)
        z = centred * (scale * inverse_deviation) + shift
        if saves or mean is None:
            known = [torch.where(count > 0, moment, math.nan) for moment in (centre, variance)]
            rows = *known, inverse_deviation, scale, shift, count.expand(centre.shape)
            statistics = torch.stack([row.detach().flatten() for row in rows])
    if residual is not None:
        z = z + channels.masked(residual)
    if saves and keeps_mask(activation, residual is not None):
        mask = _packed(~(z <= 0), canonical_order(x.shape, x.stride(), channels.axes, lengths is not None))
    y = z.relu() if activation == "relu" else functional.silu(z) if activation == "silu" else z
    return channels.masked(y).to(x.dtype), statistics, mask


def backward(
    x: Tensor,
    dy: Tensor,
    statistics: Tensor,
    mask: Any,
    residual: Any,
    lengths: Any,
    weight: Any,
    bias: Any,
    strides: Sequence[int],
    axes: Sequence[int],
    activation: str | None,
    uses_batch: bool,
    wants: Sequence[bool],
    exchange: Exchange | None = None,
) -> tuple[Tensor, ...]:
    checks.shape("dy", dy, x.shape)
    channels = Channels(x, axes, lengths, exchange)
    values, dz = channels.masked(x.to(channels.real)), channels.masked(dy.to(channels.real))
    saved = [channels.spread(row) for row in statistics.unbind()]
    centred, inverse_deviation = channels.masked(values - saved[MEAN]), saved[INVERSE_DEVIATION]
    if activation == "relu" and mask is not None:
        order = canonical_order(x.shape, tuple(strides), channels.axes, lengths is not None)
        dz = torch.where(_unpacked(mask, x.shape, order), dz, 0)
    elif activation == "relu":
        dz = torch.where(centred * (saved[WEIGHT] * inverse_deviation) + saved[BIAS] <= 0, 0, dz)
    if uses_batch:
        # The same values as were saved, but as functions of x.
        count = channels.count()
        _, centred, variance = channels.moments(values, count)
        growth = (variance - saved[VARIANCE].nan_to_num(0)) * inverse_deviation.square()
        inverse_deviation = inverse_deviation * (1 + growth).rsqrt()
    normal, scale = centred * inverse_deviation, saved[WEIGHT] if weight is None else channels.spread(weight)
    if activation == "silu":
        z = normal * scale + (saved[BIAS] if bias is None else channels.spread(bias))
        z = z if residual is None else z + channels.masked(residual)
        dz = dz * z.sigmoid() * (1 + z * (1 - z.sigmoid()))

    dbias, dweight, dnormal = channels.own_sum(dz), channels.own_sum(dz * normal), dz
    if uses_batch:
        dnormal = dz - (channels.over_ranks(dbias) + normal * channels.over_ranks(dweight)) / count.clamp(min=1)
    dx = channels.masked(dnormal * (scale * inverse_deviation))
    return dx.to(x.dtype), dweight.reshape(channels.size), dbias.reshape(channels.size), dz.to(x.dtype)


def _is_exporting() -> bool:
    return torch.compiler._is_exporting_flag or torch._C._is_tracing()


def _packed(truths: Tensor, order: list[int]) -> Tensor:
    flat = truths.permute(order).flatten().to(torch.uint8)
    return (functional.pad(flat, (0, -flat.numel() % 8)).view(-1, 8) * _bits(flat)).sum(1).to(torch.uint8)


def _unpacked(mask: Tensor, shape: Sequence[int], order: list[int]) -> Tensor:
    flat = (mask[:, None] & _bits(mask)).flatten()[: math.prod(shape)] != 0
    return flat.view([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


def _bits(beside: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=beside.device)).to(torch.uint8)
