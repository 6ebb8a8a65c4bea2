"""Depthwise convolution by PyTorch, for export, transforms, second derivatives and devices without kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.depthwise_conv.problem import order_of
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call


def forward(call: Call) -> Tensor:
    return _forward(call, compute_type(call.x.dtype, call.dtype or call.x.dtype))


def native(call: Call) -> Tensor:
    return _forward(call, call.dtype or call.x.dtype)


def _forward(call: Call, real: torch.dtype) -> Tensor:
    convolution, activation = _Convolution(call, real), call.activation
    y = activation.pytorch.forward(torch, convolution.sums(), activation.slope).to(call.dtype or call.x.dtype)
    order = order_of(call.x.shape, call.x.stride())
    y = y.movedim(1, call.window.channel_axis) if call.window.channel_axis != 1 else y
    if order == sorted(order):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(y.ndim)])


def backward(call: Call) -> tuple[Tensor | None, ...]:
    real, activation, channel_axis = (
        compute_type(call.x.dtype, call.dy.dtype),
        call.activation,
        call.window.channel_axis,
    )
    convolution = _Convolution(call, real)
    checks.shape("dy", call.dy, call.window.result_shape(call.x, convolution.axes))
    dz = call.dy.movedim(channel_axis, 1).to(real)
    if activation:
        dz = activation.pytorch.backward(torch, dz, convolution.sums(), activation.slope)
    dx, dweight = convolution.gradients(dz, call.wanted.x, call.wanted.weight)
    dbias = dz.sum([0, *range(2, dz.ndim)]) if call.wanted.bias and call.bias is not None else None
    gradients = None if dx is None else dx.movedim(1, channel_axis), dweight, dbias
    return tuple(
        None if gradient is None else in_order_of(owner, gradient.to(owner.dtype))
        for owner, gradient in zip((call.x, call.weight, call.bias), gradients, strict=True)
    )


class _Convolution:
    """The arguments as PyTorch takes them: in one type, with the channels on axis 1, and padded alike on both sides."""

    def __init__(self, call: Call, real: torch.dtype) -> None:
        self.axes = call.window.axes(call.x, call.weight, call.bias)
        self.x = call.x.to(real) if call.window.channel_axis == 1 else call.x.to(real).movedim(-1, 1)
        self.weight, self.bias = call.weight.to(real), None if call.bias is None else call.bias.to(real)
        paddings = call.window.paddings([int(axis.size) for axis in self.axes])
        self.padding = [min(pair) for pair in paddings]
        self.surplus = [side - min(pair) for pair in reversed(paddings) for side in pair]
        self.stride, self.dilation = [axis.stride for axis in self.axes], [axis.dilation for axis in self.axes]
        self.groups = int(self.weight.shape[0])

    def sums(self) -> Tensor:
        if self.x.numel() == 0:
            # PyTorch refuses some empty inputs. The result must still depend on the arguments, for their gradients.
            nothing = sum(each.flatten()[:0].sum() for each in (self.x, self.weight, self.bias) if each is not None)
            return self.x.new_zeros((*self.x.shape[:2], *(axis.result_length for axis in self.axes))) + nothing
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[len(self.axes) - 1]
        return convolve(self._padded(), self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def gradients(self, dz: Tensor, wants_dx: bool, wants_dweight: bool) -> tuple[Tensor | None, Tensor | None]:
        if self.x.numel() == 0:
            dx, dweight = torch.zeros_like(self.x), torch.zeros_like(self.weight)
        else:
            options = self.stride, self.padding, self.dilation, False, [0] * len(self.axes), self.groups
            dx, dweight, _ = torch.ops.aten.convolution_backward(
                dz, self._padded(), self.weight, None, *options, [wants_dx, wants_dweight, False]
            )
            if wants_dx and any(self.surplus):
                dx = functional.pad(dx, [-side for side in self.surplus])
        return dx if wants_dx else None, dweight if wants_dweight else None

    def _padded(self) -> Tensor:
        return functional.pad(self.x, self.surplus) if any(self.surplus) else self.x
