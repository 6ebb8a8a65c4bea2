"""The `Conv1d` module, which runs a depthwise convolution as a row convolution, as `convert` does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eaves.nn import internals
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.nn.namesake import Namesake, traced_call, with_epilogue
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.row_conv import op
from eaves.ops.row_conv.problem import Filter
from eaves.runtime.pytorch.routing import DECOMPOSITION, route
from eaves.runtime.pytorch.tensors import autocast_type


class Settings(NamedTuple):
    """The arguments of `functional.conv1d` after its input, as a module holds them."""

    weight: Any
    bias: Any
    stride: tuple[int, ...]
    padding: Any
    dilation: tuple[int, ...]
    groups: int


class Conv1d(Namesake, nn.Conv1d):
    """`torch.nn.Conv1d`, whose `forward` also takes `activation`.

    Eaves computes it where it is depthwise, with a stride of 1 and `padding_mode="zeros"`. PyTorch computes the rest.
    """

    def forward(self, input: Any, *, activation: activations.Argument = None) -> Any:
        """Return `activation(conv(input))`. The activations are those of `eaves.row_conv`."""
        record = activations.lookup(activation)
        if has_kernels(input) and is_depthwise(self) and obstacle(self) is None and not self.is_left_to_pytorch():
            settings = settings_of(self)  # A parametrized weight is computed here, and must be computed only once.
            if fits(settings, input) and route(input, settings.weight) != DECOMPOSITION:
                return convolve(settings, input, record)
            return with_epilogue(nn.functional.conv1d(input, *settings), None, record)
        node = traced_call(self, input, activation=activation)
        return with_epilogue(super().forward(input), None, record) if node is None else node


def settings_of(module: Any) -> Settings:
    return Settings(*internals.weight_and_bias(module), module.stride, module.padding, module.dilation, module.groups)


def is_depthwise(module: nn.Conv1d) -> bool:
    return module.groups == module.in_channels == module.out_channels


def obstacle(module: nn.Conv1d) -> str | None:
    """Why Eaves has no kernel for a depthwise convolution."""
    if module.stride[0] != 1:
        return "its stride is not 1"
    return None if module.padding_mode == "zeros" else "it does not pad with zeros"


def fits(settings: Settings, x: Tensor) -> bool:
    """Whether Eaves takes an x for which it has kernels. PyTorch takes the rest, for speed or to word its own error."""
    weight, bias, (dilation,) = settings.weight, settings.bias, settings.dilation
    if not (is_ordinary(weight) and (bias is None or is_ordinary(bias))):
        return False
    shape, filters = x.shape, weight.shape
    if len(shape) not in (2, 3) or not x.numel() or x.device != weight.device:
        return False
    if len(filters) != 3 or not shape[-2] == filters[0] == settings.groups or filters[1] != 1:
        return False
    for parameter in (weight, bias):
        if parameter is not None and parameter.dtype != x.dtype and not _are_cast_alike(x, parameter):
            return False
    span = (filters[2] - 1) * dilation
    before, after = _padding(settings, span)
    if dilation < 1 or before < 0 or shape[-1] + before + after <= span:
        return False
    return not (x.is_cpu and _is_slower(x, weight, after > 0 and _crops(span, before, after, dilation)))


def convolve(settings: Settings, x: Tensor, activation: Activation) -> Tensor:
    """Run the convolution on an x that fits."""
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


def _are_cast_alike(x: Tensor, parameter: Tensor) -> bool:
    """Whether autocast gives both its half type. It leaves float64 alone."""
    return parameter.is_floating_point() and parameter.dtype != torch.float64 and autocast_type(x) is not None
