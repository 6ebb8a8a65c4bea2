"""The element-wise steps in PyTorch's own operations. Like the kernels, they compute in float32 or better."""

from typing import Any

import torch
from torch import Tensor

from eaves.ops.elementwise.problem import Options, gradient_shape
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call


def convert(call: Call) -> Tensor:
    return in_order_of(call.x, call.x.to(call.dtype, copy=True))


def multiply_add(call: Call) -> Tensor:
    activation = call.options.activation
    x, bias, factor, skip = _widened(call.x, call.bias, call.factor, call.skip)
    y = activation.pytorch.forward(torch, x if bias is None else x + bias, activation.slope)
    y = y if factor is None else y * factor
    return _in_order(call.options, (y if skip is None else y + skip).to(call.dtype))


def multiply_add_backward(call: Call) -> tuple[Tensor | None, ...]:
    activation, wanted = call.options.activation, call.wanted
    dy, x, bias, factor = _widened(call.dy, call.x, call.bias, call.factor)
    z = x if bias is None else x + bias
    dz = activation.pytorch.backward(torch, dy if factor is None else dy * factor, z, activation.slope)
    dfactor = None if wanted.factor is None else dy * activation.pytorch.forward(torch, z, activation.slope)

    def summed(terms: Any, form: Any) -> Tensor:
        total = terms.sum_to_size(gradient_shape(form, dy.shape)).to(form.dtype, copy=True)
        return _in_order(call.options, total) if total.shape == dy.shape else total.contiguous()

    pairs = zip((dz, dz, dfactor, dy), wanted, strict=True)
    return tuple([None if form is None else summed(terms, form) for terms, form in pairs])


def rotate(call: Call) -> Tensor:
    x, cos, sin = _widened(call.x, call.cos, call.sin)
    low, high = x.chunk(2, -1)
    return in_order_of(call.x, (x * cos + torch.cat((-high, low), -1) * sin).to(call.dtype))


def rotate_backward(call: Call) -> Tensor:
    dy, cos, sin = _widened(call.dy, call.cos, call.sin)
    low, high = (dy * sin).chunk(2, -1)
    return in_order_of(call.dy, (dy * cos + torch.cat((high, -low), -1)).to(call.dtype))


def _widened(*tensors: Tensor | None) -> list[Any]:
    real = compute_type(*[each.dtype for each in tensors if each is not None])
    return [None if each is None else each.to(real) for each in tensors]


def _in_order(options: Options, tensor: Tensor) -> Tensor:
    return tensor.movedim(options.channel_axis, -1).contiguous().movedim(-1, options.channel_axis)
