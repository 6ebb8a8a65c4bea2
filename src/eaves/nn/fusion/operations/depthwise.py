"""Convolutions of images and volumes. A depthwise one runs on Eaves where that is faster, with its activation."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import convolution
from eaves.nn.convolution import Settings
from eaves.nn.fusion import calls, sizes
from eaves.nn.fusion.graph import Operation
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.fusion.operations.linear import Convolution, convolution_of
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.nn.namesake import REPLACED, Namesake
from eaves.runtime.pytorch.tensors import autocast_type
from eaves.runtime.signature import replaced

_TUNED_WINDOWS = ((3, 3), (5, 5), (7, 7), (3, 3, 3))
_LONGEST_TUNED_LINE = 9
_FEWEST_CHANNELS = 16
_TAPS_AT_FEWEST_ELEMENTS = 9
"""On `sizes.FEWEST_ELEMENTS`, a window of 3 by 3 saves an H200 60 microseconds of a step. Larger ones save more."""
_NARROWEST_ON_CPU = 7
"""Narrower planes leave most lanes of a vector empty. At a stride of 2, planes of 14 were slower and of 56 faster."""
_FEWEST_FOR_CPU_INFERENCE = 1 << 22
"""PyTorch's forward is as fast as ours on what fits the cache. Its backward is slower at any size."""


class Depthwise(WithEpilogue, Convolution):
    """Where PyTorch is faster, this does not wait, and runs as any other convolution does."""

    takes_residual = False
    module: Any = None

    def __init__(self, function: Callable[..., Tensor], x: Any, settings: Settings) -> None:
        super().__init__(function, x, *settings)
        self.settings = settings

    def is_chosen(self) -> bool:
        """Whether the user built a module of Eaves, which then runs on Eaves whatever is faster."""
        return isinstance(self.module, Namesake) and REPLACED not in self.module.__dict__

    @cached_property
    def condition(self) -> str | None:
        if self.is_chosen():
            return None
        return "when its input is large" if self.weight.is_cuda else "when its input is large, or in most training"

    def obstacle(self) -> str | None:
        if self.module is not None and (why := convolution.obstacle(self.module)):
            return why
        is_slower = self.waits and self.weight.is_cuda and not (self.is_tuned() or self.is_chosen())
        return "Eaves is not known to be faster on a GPU with its settings" if is_slower else None

    def is_tuned(self) -> bool:
        return _is_tuned_for_gpus(self.settings)

    def fits(self, x: Any) -> bool:
        # The window reads `waits` next, and `run` goes by it too.
        pays = type(x) is Tensor and (_pays(x, self.settings) or self.is_chosen())
        self.waits = pays and has_kernels(x) and convolution.is_valid(self.settings, x)  # type: ignore[misc]
        return self.waits or Convolution.fits(self, x)

    def pytorch_keeps_x(self) -> bool:
        return autocast_type(self.x) in (None, self.x.dtype) and self.padding != "same"

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return convolution.convolve(self.settings, x, self.activation)

    def run(self) -> Any:
        return WithEpilogue.run(self) if self.waits else Convolution.run(self)


class StridedConv1d(Depthwise):
    name = "conv1d"


class DepthwiseConv2d(Depthwise):
    name = "conv2d"


class PaddedConv2d(DepthwiseConv2d):
    """A convolution without padding, of images that `F.pad` has padded with zeros. The kernel needs no such copy."""

    def __init__(self, x: Any, settings: Settings, padding_for: Callable[[Any], Any]) -> None:
        """From the shape of x, `padding_for` gives a pair `(before, after)` for the height and for the width."""
        super().__init__(functional.conv2d, x, settings)
        self._padding_for = padding_for

    def fits(self, x: Any) -> bool:
        if type(x) is not Tensor or x.ndim != 4:
            return False
        self.settings = replaced(self.settings, padding=self._padding_for(x.shape))
        return super().fits(x) and self.waits

    def pytorch_keeps_x(self) -> bool:
        return False


class DepthwiseConv3d(Depthwise):
    name = "conv3d"


def _pays(x: Tensor, settings: Settings) -> bool:
    weight = settings.weight
    if not x.is_cpu:
        work = x.numel() * (weight.numel() // settings.groups)
        return work >= _TAPS_AT_FEWEST_ELEMENTS * sizes.fewest_elements() and x.dtype != torch.float64
    if x.ndim != weight.ndim:
        return False
    width, stride = x.shape[-1], settings.stride[-1]
    if convolution.gives_channels_last(x, weight):
        fills_vectors, is_plain = settings.groups >= _FEWEST_CHANNELS, True
    else:
        fills_vectors, is_plain = width >= _NARROWEST_ON_CPU * stride**2, stride == 1
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return fills_vectors
    is_plain = is_plain and width >= 2 * _NARROWEST_ON_CPU and math.prod(settings.dilation) == 1
    return fills_vectors and is_plain and x.numel() >= _FEWEST_FOR_CPU_INFERENCE


def _is_tuned_for_gpus(settings: Settings) -> bool:
    window = tuple(settings.weight.shape[2:])
    if settings.groups < _FEWEST_CHANNELS:
        return False
    if window not in _TUNED_WINDOWS and not (len(window) == 1 and window[0] <= _LONGEST_TUNED_LINE):
        return False
    for axis, size in enumerate(window):
        stride, dilation = settings.stride[axis], settings.dilation[axis]
        before, _ = settings.sides(axis)
        if dilation < 1 or before % dilation or before >= size * dilation:
            return False
        if stride != 1 and (stride, dilation) != (2, 1):
            return False
    return True


def is_of_kind(module: Any) -> bool:
    """A convolution of one channel is an ordinary one, whose bias another rule may take."""
    return module.groups > 1 and convolution.is_depthwise(module)


def of_module(kind: type[Depthwise], function: Callable[..., Tensor], module: Any, input: Any) -> Operation | None:
    if module.groups == 1 or not is_of_kind(module) or "_conv_forward" in module.__dict__:
        return convolution_of(function, module, input)
    operation = kind(function, input, convolution.settings_of(module))
    operation.module = module
    return operation


def of_call(
    kind: type[Depthwise],
    function: Callable[..., Tensor],
    axes: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Operation:
    is_depthwise = type(groups) is int and groups > 1 and is_ordinary(weight) and weight.shape[:2] == (groups, 1)
    if is_depthwise and weight.ndim == axes + 2:
        steps, margin, gaps = _for_each(axes, stride), _for_each(axes, padding), _for_each(axes, dilation)
        if isinstance(padding, str) and (padding == "valid" or (padding == "same" and steps == (1,) * axes)):
            margin = padding
        if steps is not None and margin is not None and gaps is not None:
            return kind(function, input, Settings(weight, bias, steps, margin, gaps, groups))
    return Convolution(function, input, weight, bias, stride, padding, dilation, groups)


def padded_conv2d(x: Tensor, sides: Any, *args: Any, **kwargs: Any) -> Tensor:
    """What replay puts in the place of `F.pad` and the convolution after it."""
    return functional.conv2d(functional.pad(x, sides), *args, **kwargs)


def _of_padded_call(x: Any, sides: Any, *args: Any, **kwargs: Any) -> PaddedConv2d | None:
    plain = of_call(DepthwiseConv2d, functional.conv2d, 2, x, *args, **kwargs)
    if not (isinstance(plain, DepthwiseConv2d) and plain.padding in ((0, 0), "valid")):
        return None
    left, right, top, bottom = sides
    return PaddedConv2d(x, plain.settings, lambda _: ((top, bottom), (left, right)))


def _for_each(axes: int, value: Any) -> Any:
    """An integer for each axis, or None."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes
    return values if len(values) == axes and all(type(each) is int for each in values) else None


for _axes, _kind, _theirs, _ours in (
    (2, DepthwiseConv2d, nn.Conv2d, convolution.Conv2d),
    (3, DepthwiseConv3d, nn.Conv3d, convolution.Conv3d),
):
    _name = f"conv{_axes}d"
    _function = getattr(functional, _name)
    calls.layer(_theirs, partial(of_module, _kind, _function), _name, "_conv_forward")
    calls.namesake(_ours, partial(of_module, _kind, _function))
    calls.function(functional, _name, partial(of_call, _kind, _function, _axes))
    calls.KERNEL_NAMES.add(_name)
calls.own_function(padded_conv2d, _of_padded_call)
calls.KINDS.append(lambda each: isinstance(each, (nn.Conv2d, nn.Conv3d)) and is_of_kind(each))
