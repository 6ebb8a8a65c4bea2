"""The `Conv1d` module, which runs a depthwise convolution without a stride as a row convolution."""

from typing import Any

import torch
from torch import Tensor, nn

from eaves.nn import convolution
from eaves.nn.convolution import Settings
from eaves.nn.namesake import Namesake
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.row_conv import op
from eaves.ops.row_conv.problem import Filter
from eaves.runtime.pytorch.tensors import autocast_type


class Conv1d(Namesake, nn.Conv1d):
    """`torch.nn.Conv1d`, whose `forward` also takes `activation`.

    Eaves computes it where it is depthwise, with `padding_mode="zeros"`. PyTorch computes the rest.
    """

    def forward(self, input: Any, *, activation: activations.Argument = None) -> Any:
        """Return `activation(conv(input))`. The activations are those of `eaves.row_conv`."""
        return convolution.forward(self, nn.functional.conv1d, super().forward, input, activation, fits, convolve)


def fits(settings: Settings, x: Tensor) -> bool:
    """Whether Eaves takes an x for which it has kernels. PyTorch takes the rest, for speed or to word its own error."""
    if not convolution.is_valid(settings, x):
        return False
    (dilation,) = settings.dilation
    span = (settings.weight.shape[2] - 1) * dilation
    before, after = _padding(settings, span)
    return not (x.is_cpu and _is_slower(x, settings.weight, after > 0 and _crops(span, before, after, dilation)))


def convolve(settings: Settings, x: Tensor, activation: Activation) -> Tensor:
    """Run the convolution on an x that fits. Row convolution has no stride."""
    if settings.stride[0] != 1:
        return convolution.convolve(settings, x, activation)
    if x.ndim == 2:
        return convolve(settings, x.unsqueeze(0), activation).squeeze(0)
    (dilation,) = settings.dilation
    span = (settings.weight.shape[2] - 1) * dilation
    before, after = _padding(settings, span)
    crops = _crops(span, before, after, dilation)
    if crops and after:
        # Unlike `pad`, this writes each element once, and its gradient is a view.
        zeros = x.new_zeros(*x.shape[:2], after)
        x = torch.cat([zeros[..., :before], x, zeros], 2)
    lookback = (span if crops else before) // dilation
    filter = Filter(lookback, activation.name, activation.slope, dilation, crops, time_last=True)
    return op.convolve(x.contiguous(), settings.weight, settings.bias, filter, autocast_type(x) or x.dtype)


def _padding(settings: Settings, span: int) -> tuple[int, int]:
    """The zeros before and after the input. PyTorch puts the odd one of "same" at the end."""
    if isinstance(settings.padding, str):
        return (span // 2, span - span // 2) if settings.padding == "same" else (0, 0)
    (each_side,) = settings.padding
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
