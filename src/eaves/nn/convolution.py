"""The `Conv2d` and `Conv3d` modules, and what they share with `Conv1d` and `convert` to run a depthwise convolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from eaves.nn import internals
from eaves.nn.inputs import has_kernels, is_ordinary, suggests_channels_last
from eaves.nn.namesake import Namesake, traced_call, with_epilogue
from eaves.ops.common import activations
from eaves.ops.common.activations import Activation
from eaves.ops.depthwise_conv import op
from eaves.ops.depthwise_conv.problem import Window
from eaves.runtime.pytorch.routing import DECOMPOSITION, route
from eaves.runtime.pytorch.tensors import autocast_type


class Settings(NamedTuple):
    """The arguments of a functional convolution after its input, as a module holds them."""

    weight: Any
    bias: Any
    stride: tuple[int, ...]
    padding: Any
    """`convert` may also put a pair `(before, after)` here for each axis."""
    dilation: tuple[int, ...]
    groups: int

    def sides(self, axis: int) -> tuple[int, int]:
        """The padding before and after an axis, unless it is "same"."""
        padding = 0 if isinstance(self.padding, str) else self.padding[axis]
        return padding if type(padding) is tuple else (padding, padding)

    def window(self) -> Window:
        before, after = zip(*[self.sides(axis) for axis in range(len(self.stride))], strict=True)
        return Window(tuple(self.stride), before, after, tuple(self.dilation), self.padding == "same")


class Conv2d(Namesake, nn.Conv2d):
    """`torch.nn.Conv2d`, whose `forward` also takes `activation`.

    Eaves computes it where it is depthwise, with `padding_mode="zeros"`. PyTorch computes the rest.
    """

    def forward(self, input: Any, *, activation: activations.Argument = None) -> Any:
        """Return `activation(conv(input))`. The activations are those of `eaves.depthwise_conv`."""
        return forward(self, nn.functional.conv2d, super().forward, input, activation, is_valid, convolve)


class Conv3d(Namesake, nn.Conv3d):
    """`torch.nn.Conv3d`, whose `forward` also takes `activation`.

    Eaves computes it where it is depthwise, with `padding_mode="zeros"`. PyTorch computes the rest.
    """

    def forward(self, input: Any, *, activation: activations.Argument = None) -> Any:
        """Return `activation(conv(input))`. The activations are those of `eaves.depthwise_conv`."""
        return forward(self, nn.functional.conv3d, super().forward, input, activation, is_valid, convolve)


def forward(
    module: Any,
    function: Callable[..., Tensor],
    namesake: Callable[[Any], Any],
    x: Any,
    activation: activations.Argument,
    fits: Callable[[Settings, Tensor], bool],
    run: Callable[[Settings, Tensor, Activation], Tensor],
) -> Any:
    """A module's call: by `run` where x `fits`, and else by PyTorch's `function` or the `forward` of its `namesake`."""
    if has_kernels(x) and is_depthwise(module) and obstacle(module) is None and not module.is_left_to_pytorch():
        record = activations.lookup(activation)
        settings = settings_of(module)  # A parametrized weight is computed here, and must be computed only once.
        if fits(settings, x) and route(x, settings.weight) != DECOMPOSITION:
            return run(settings, x, record)
        return with_epilogue(function(x, *settings), None, record)
    node = traced_call(module, x, activation=activation)
    return _activated(namesake(x), activation) if node is None else node


@fx.wrap  # The activation of a module that is the root of a trace is known only when the trace is run.
def _activated(z: Tensor, activation: activations.Argument) -> Tensor:
    return with_epilogue(z, None, activations.lookup(activation))


def settings_of(module: Any) -> Settings:
    return Settings(*internals.weight_and_bias(module), module.stride, module.padding, module.dilation, module.groups)


def is_depthwise(module: Any) -> bool:
    return module.groups == module.in_channels == module.out_channels


def obstacle(module: Any) -> str | None:
    """Why Eaves has no kernel for a depthwise convolution."""
    return None if module.padding_mode == "zeros" else "it does not pad with zeros"


def is_valid(settings: Settings, x: Tensor) -> bool:
    """Whether PyTorch would take this x, which has kernels and need not have a batch. If not, it words the error."""
    weight, bias, _, padding, _, groups = settings
    if not (is_ordinary(weight) and x.device == weight.device and _has_type_of(x, weight)):
        return False
    if bias is not None and not (is_ordinary(bias) and x.device == bias.device and _has_type_of(x, bias)):
        return False
    shape, filters, axes = x.shape, weight.shape, len(settings.stride)
    if len(filters) != axes + 2 or len(shape) - axes not in (1, 2) or not x.numel() or not weight.numel():
        return False
    if (
        not shape[-axes - 1] == filters[0] == groups
        or filters[1] != 1
        or (bias is not None and bias.shape != (groups,))
    ):
        return False
    for axis in range(axes):
        stride, dilation = settings.stride[axis], settings.dilation[axis]
        span = (filters[2 + axis] - 1) * dilation
        added = span if padding == "same" else sum(settings.sides(axis))
        if stride < 1 or dilation < 1 or added < 0 or shape[axis - axes] + added <= span:
            return False
    return True


def convolve(settings: Settings, x: Tensor, activation: Activation) -> Tensor:
    """Run the convolution on a valid x. The result has the memory format that PyTorch gives it."""
    weight = settings.weight
    if x.ndim < weight.ndim:
        return convolve(settings, x.unsqueeze(0), activation).squeeze(0)
    if gives_channels_last(x, weight):
        x = x.to(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
    else:
        x = x.to(memory_format=torch.contiguous_format).contiguous()  # The first also sets strides of single elements.
    return op.convolve(x, weight, settings.bias, settings.window(), activation)


def _has_type_of(x: Tensor, parameter: Tensor) -> bool:
    """Whether the two have one type, or autocast gives both its half type. It leaves float64 alone."""
    if parameter.dtype == x.dtype:
        return True
    return parameter.is_floating_point() and parameter.dtype != torch.float64 and autocast_type(x) is not None


def gives_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Either argument can ask for that format. cuDNN and oneDNN give it, and so does any CPU kernel for images."""
    if x.ndim == 3 or not (suggests_channels_last(x) or suggests_channels_last(weight)):
        return False
    if x.is_cpu and x.ndim == 4:
        return True
    library: Any = torch.backends.mkldnn if x.is_cpu else torch.backends.cudnn
    return x.dtype != torch.float64 and (torch.compiler.is_dynamo_compiling() or library.enabled)
