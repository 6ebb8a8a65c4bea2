"""A bias or a gate, run on the kernels of batch norm with statistics that change nothing."""

from torch import Tensor

from eaves.ops.batch_norm.op import INFERENCE
from eaves.ops.batch_norm.planner import Options
from eaves.ops.common.activations import IDENTITY, Activation


def add_bias(x: Tensor, bias: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """`activation(x + bias + residual)`, with the bias along axis 1."""
    return _affine(x, (1,), None, bias, residual, activation)


def gate(x: Tensor, factors: Tensor) -> Tensor:
    """Images times a factor for each plane, of shape (batch, channels, 1, 1). Backward makes both gradients at once."""
    return _affine(x, (0, 1), factors.flatten(1), None, None, IDENTITY)


def _affine(
    x: Tensor,
    axes: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
) -> Tensor:
    shape = [x.shape[axis] for axis in axes]
    mean, var, eps = x.new_zeros(shape), x.new_zeros(shape), 1.0
    operands = x, None, residual, None, weight, bias, mean, var, None, 0.0, eps, None
    return INFERENCE.call(operands, (Options(axes, activation, False), False))[0]
