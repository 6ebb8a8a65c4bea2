"""Convolutions along one axis. A depthwise one runs as a row convolution, and takes the activation after it."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import conv1d, convolution
from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.nn.fusion.operations import depthwise
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.fusion.operations.linear import Convolution, convolution_of
from eaves.nn.inputs import has_kernels
from eaves.nn.row_conv import RowConv
from eaves.runtime.pytorch.tensors import autocast_type


class DepthwiseConv1d(WithEpilogue):
    name = "conv1d"
    overtakes = keeps_more_than_pytorch = True
    takes_residual = False

    def __init__(self, x: Any, settings: convolution.Settings, obstacle: str | None = None) -> None:
        self.x, self.settings, self.weight, self._obstacle = x, settings, settings.weight, obstacle

    def obstacle(self) -> str | None:
        return self._obstacle

    def fits(self, x: Any) -> bool:
        return has_kernels(x) and conv1d.fits(self.settings, x)

    def reads(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.settings.bias

    def pytorch_keeps_x(self) -> bool:
        return autocast_type(self.x) in (None, self.x.dtype) and self.settings.padding != "same"

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return conv1d.convolve(self.settings, x, self.activation)


def _of_module(module: nn.Conv1d, input: Any) -> Operation | None:
    if module.stride[0] != 1 and depthwise.is_of_kind(module):
        return depthwise.of_module(depthwise.StridedConv1d, functional.conv1d, module, input)
    if not convolution.is_depthwise(module) or "_conv_forward" in module.__dict__:
        return convolution_of(functional.conv1d, module, input)
    return DepthwiseConv1d(input, convolution.settings_of(module), convolution.obstacle(module))


def _of_call(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Operation:
    steps, margin, gaps = ((each,) if isinstance(each, int) else each for each in (stride, padding, dilation))
    are_usual = all(isinstance(each, (tuple, list)) and len(each) == 1 for each in (steps, margin, gaps))
    if are_usual and tuple(steps) == (1,) and isinstance(weight, Tensor) and weight.shape[:2] == (groups, 1):
        return DepthwiseConv1d(input, convolution.Settings(weight, bias, steps, margin, gaps, groups))
    arguments = input, weight, bias, stride, padding, dilation, groups
    if are_usual and tuple(steps) != (1,):
        return depthwise.of_call(depthwise.StridedConv1d, functional.conv1d, 1, *arguments)
    return Convolution(functional.conv1d, *arguments)


calls.layer(nn.Conv1d, _of_module, "conv1d", "_conv_forward")
calls.namesake(conv1d.Conv1d, _of_module)
calls.function(functional, "conv1d", _of_call)
calls.KINDS.append(
    lambda each: isinstance(each, RowConv) or (isinstance(each, nn.Conv1d) and convolution.is_depthwise(each))
)
