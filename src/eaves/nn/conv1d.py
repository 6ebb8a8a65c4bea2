"""The `Conv1d` module, which runs a depthwise convolution as a row convolution."""

import inspect
from typing import Any

import torch
from torch import Tensor, fx, nn

from eaves.nn import internals
from eaves.nn.inputs import is_ordinary
from eaves.nn.other_tools import refuse_quantization_fusers
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.row_conv import op
from eaves.ops.row_conv.problem import Filter
from eaves.runtime.pytorch.routing import DECOMPOSITION, route
from eaves.runtime.pytorch.tensors import autocast_type


class Conv1d(nn.Conv1d):
    """`torch.nn.Conv1d`, whose `forward` also takes `activation`.

    Eaves computes it where it is depthwise, with a stride of 1 and `padding_mode="zeros"`. PyTorch computes the rest.
    """

    def forward(self, input: Any, *, activation: activations.Argument = None) -> Any:
        """Return `activation(conv(input))`. The activations are those of `eaves.row_conv`."""
        record = activations.lookup(activation)
        if prepare(self, input) is not None:
            return convolve(self, input, None, record)
        if isinstance(input, fx.Proxy) and (path := input.tracer.path_of_module(self)):  # type: ignore[attr-defined]
            options = {} if activation is None else {"activation": activation}
            return input.tracer.create_proxy("call_module", path, (input,), options)
        return record.pytorch.forward(torch, super().forward(input), record.slope)

    # TorchScript compiles the namesake's instead.
    vars(forward).update(__signature__=inspect.signature(forward), __wrapped__=nn.Conv1d.forward)


refuse_quantization_fusers({nn.Conv1d: Conv1d})


def is_depthwise(module: nn.Conv1d) -> bool:
    return module.groups == module.in_channels == module.out_channels


def obstacle(module: nn.Conv1d) -> str | None:
    """Why Eaves has no kernel for a depthwise convolution."""
    if module.stride[0] != 1:
        return "its stride is not 1"
    return None if module.padding_mode == "zeros" else "it does not pad with zeros"


def prepare(module: Any, x: Any) -> Tensor | None:
    """x, or None where the namesake must take it: for want of a kernel, for speed, or to word its own error."""
    weight, bias = internals.weight_and_bias(module)
    if not (is_ordinary(x) and is_ordinary(weight) and is_depthwise(module)) or obstacle(module):
        return None
    shape, filters, (dilation,) = x.shape, weight.shape, module.dilation
    if not (x.is_floating_point() and len(shape) in (2, 3) and x.numel() and x.device == weight.device):
        return None
    if len(filters) != 3 or not shape[-2] == filters[0] == module.groups or filters[1] != 1:
        return None
    for parameter in (weight, bias):
        if parameter is not None and parameter.dtype != x.dtype and not _are_cast_alike(x, parameter):
            return None
    span = (filters[2] - 1) * dilation
    before, after = _padding(module, span)
    if dilation < 1 or before < 0 or shape[-1] + before + after <= span or route(x, weight) == DECOMPOSITION:
        return None
    return None if x.is_cpu and _is_slower(x, weight, after > 0 and _crops(span, before, after, dilation)) else x


def convolve(module: Any, x: Tensor, residual: None, activation: Activation) -> Tensor:
    """Run the module on a prepared x. It is called as a norm is, and never has a residual."""
    if x.ndim == 2:
        return convolve(module, x.unsqueeze(0), None, activation).squeeze(0)
    (weight, bias), (dilation,) = internals.weight_and_bias(module), module.dilation
    span = (weight.shape[2] - 1) * dilation
    before, after = _padding(module, span)
    crops = _crops(span, before, after, dilation)
    if crops and after:
        # Unlike `pad`, this writes each element once, and its gradient is a view.
        zeros = x.new_zeros(*x.shape[:2], after)
        x = torch.cat([zeros[..., :before], x, zeros], 2)
    lookback = (span if crops else before) // dilation
    filter = Filter(lookback, activation.name, activation.slope, dilation, crops, time_last=True)
    return op.convolve(x.contiguous(), weight, bias, filter, autocast_type(x) or x.dtype)


def _padding(module: nn.Conv1d, span: int) -> tuple[int, int]:
    """The zeros before and after the input. PyTorch puts the odd one of "same" at the end."""
    if isinstance(module.padding, str):
        return (span // 2, span - span // 2) if module.padding == "same" else (0, 0)
    (each_side,) = module.padding
    return each_side, each_side


def _crops(span: int, before: int, after: int, dilation: int) -> bool:
    """The kernels pad by whole taps, and keep the length. Any other padding is copied in, and then there is none."""
    return before + after != span or before % dilation != 0


def _is_slower(x: Tensor, weight: Tensor, is_copied: bool) -> bool:
    """PyTorch's float32 kernel for CPUs wins with few taps over very many short lines. Its backward is slow, though."""
    if torch.compiler.is_compiling() or (autocast_type(x) or x.dtype) != torch.float32 or weight.shape[2] > 7:
        return False
    time, shortest = x.shape[-1], 8 if torch.is_grad_enabled() else 64 if is_copied else 16
    return time < shortest and x.numel() >= 2048 * time


def _are_cast_alike(x: Tensor, parameter: Tensor) -> bool:
    """Whether autocast gives both its half type. It leaves float64 alone."""
    return parameter.is_floating_point() and parameter.dtype != torch.float64 and autocast_type(x) is not None
