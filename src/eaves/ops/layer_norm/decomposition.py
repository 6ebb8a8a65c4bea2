"""Layer and RMS norm in PyTorch's own operations. Each function takes a call of the operation of the same direction."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.common.activations import Keeps
from eaves.ops.common.decomposition import moments
from eaves.ops.layer_norm.planner import Arrays, check_forward
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call

Results = tuple[Tensor | None, ...]

AUTOCAST_WIDENS_RMS_NORM = torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
"""Whether PyTorch's RMS norm gives float32 under autocast, as its layer norm does. In 2.11 and earlier it does not."""


class _Rows:
    """Checks a call, and has the sums and statistics over its normalized axes."""

    def __init__(self, call: Call, skip: Tensor | None = None) -> None:
        self.call = call
        self.axes = list(check_forward(Arrays(call.x, None, skip, call.weight, call.bias), call.options))
        self.others = [axis for axis in range(int(call.options.modulates), call.x.ndim) if axis not in self.axes]
        self.width = math.prod(list(call.options.normalized_shape))

    def total(self, values: Tensor) -> Tensor:
        return values.sum(self.axes, keepdim=True)

    def channel_total(self, values: Tensor, dtype: Any) -> Tensor:
        sums = values.sum(self.others) if self.others else values
        return sums if dtype is None else sums.to(dtype)

    def moments(self, values: Tensor) -> tuple[list[Tensor], Tensor]:
        """The statistics, of which the variance is the last, and the values less their mean."""
        if self.call.options.centres:
            mean, centred, variance = moments(values, self.width, self.total)
            return [mean, variance], centred
        variance = self.total(values * (values / self.width))
        return [torch.where(variance == math.inf, math.nan, variance)], values

    def spread(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        if self.call.options.modulates:
            return parameter.to(dtype).reshape([parameter.shape[0], *[1] * len(self.others), self.width])
        return parameter.to(dtype).reshape([*parameter.shape, *[1] * (self.call.x.ndim - 1 - self.axes[-1])])

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.call.weight is None else values * self.spread(self.call.weight, values.dtype)

    def affine(self, normal: Tensor) -> Tensor:
        z = self.weighted(normal)
        return z if self.call.bias is None else z + self.spread(self.call.bias, z.dtype)


def forward(call: Call) -> Results:
    """Returns y, s and the statistics."""
    rows, s = _Rows(call, call.skip), _sum(call)
    statistics, centred = rows.moments(s.to(compute_type(s.dtype, call.dtype or s.dtype)))
    y = _activated(call, rows.affine(centred * (statistics[-1] + call.eps).rsqrt()), s)
    shape = call.options.statistics_shape(call.x.shape)
    return y, _returned_sum(call, s), torch.stack(statistics).detach().reshape(shape) if call.saves else None


def native(call: Call) -> Results | None:
    """PyTorch's own function takes only the last axes, and its RMS norm has no bias."""
    rows, options = _Rows(call, call.skip), call.options
    if rows.axes[-1] != call.x.ndim - 1 or options.modulates or not (options.centres or call.bias is None):
        return None
    s = _sum(call)
    # A layer that fuses further steps, or mixes types, rounds only once.
    is_plain = options.activation.name is None and all(
        each is None or each == s.dtype for each in (call.dtype, *(_type_of(each) for each in (call.weight, call.bias)))
    )
    dtype = s.dtype if is_plain else compute_type(s.dtype, call.dtype or s.dtype)
    values, weight, bias = (None if each is None else each.to(dtype) for each in (s, call.weight, call.bias))
    assert values is not None
    if options.centres:
        z = functional.layer_norm(values, options.normalized_shape, weight, bias, call.eps)
    else:
        z = functional.rms_norm(values, list(options.normalized_shape), weight, call.eps)
    return _activated(call, z, s), _returned_sum(call, s), None


def backward(call: Call) -> Results:
    """Returns dx, dweight, dbias, and dx in its second type. They are differentiable in every operand."""
    rows, wanted, activation = _Rows(call), call.wanted, call.options.activation
    checks.shape("dy", call.dy, call.x.shape)
    checks.shape("dsum", call.dsum, call.x.shape)
    dx, dweight, dbias = call.dsum, None, None
    if call.dy is not None:
        values = call.x.to(call.statistics.dtype)
        statistics, centred = rows.moments(values)
        scale = (statistics[-1] + call.eps).rsqrt()
        normal = at = centred * scale
        if activation.keeps is Keeps.MASK:
            # Forward's own statistics put each element on the same side of a step.
            saved = call.statistics.reshape([len(statistics), *scale.shape])
            at = (values - saved[0] if call.options.centres else values) * (saved[-1] + call.eps).rsqrt()
        dz = activation.pytorch.backward(torch, call.dy.to(values.dtype), rows.affine(at), activation.slope)
        dweight = wanted.weight and rows.channel_total(dz * normal, wanted.weight.dtype)
        dbias = wanted.bias and rows.channel_total(dz, wanted.bias.dtype)
        dnormal = rows.weighted(dz)
        offset = rows.total(dnormal) if call.options.centres else 0
        dx = scale * (dnormal - (offset + normal * rows.total(dnormal * normal)) / rows.width)
        dx = dx if call.dsum is None else dx + call.dsum.to(dx.dtype)
    own = in_order_of(call.x, dx.to(call.x.dtype)) if wanted.x else None
    return own, dweight, dbias, None if wanted.cast is None else in_order_of(call.x, dx.to(wanted.cast))


def _type_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _sum(call: Call) -> Tensor:
    return call.x if call.skip is None else call.x + call.skip


def _returned_sum(call: Call, s: Tensor) -> Tensor | None:
    if call.skip is None:
        return s.clone() if call.result.has_sum else None
    return in_order_of(call.x, s) if call.result.has_sum or call.saves else None


def _activated(call: Call, z: Tensor, s: Tensor) -> Tensor:
    """y, in its type and memory order."""
    activation = call.options.activation
    y = activation.pytorch.forward(torch, z, activation.slope).to(call.dtype or s.dtype)
    return y.contiguous() if call.result.is_contiguous else in_order_of(call.x, y)
