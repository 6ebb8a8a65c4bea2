"""The options of `activation(x + bias) * factor + skip`, and the shapes that its operands may have."""

from collections.abc import Sequence
from typing import NamedTuple

from eaves.ops.common.activations import Activation
from eaves.ops.common.norm import ShapeAndType

WHOLE = -1
"""In the shape of a wanted gradient, this stands for the length that x has. A new batch then needs no new options."""


class Options(NamedTuple):
    activation: Activation
    channel_axis: int
    """The result has this axis fastest in memory, and the others in their order."""

    def order(self, ndim: int) -> list[int]:
        return [*[axis for axis in range(ndim) if axis != self.channel_axis], self.channel_axis]


class Wanted(NamedTuple):
    """The gradients that backward makes."""

    x: ShapeAndType | None
    bias: ShapeAndType | None
    factor: ShapeAndType | None
    skip: ShapeAndType | None


def gradient_shape(wanted: ShapeAndType, whole: Sequence[int]) -> tuple[int, ...]:
    """The shape of an operand, from its `wanted` form and the shape of x."""
    assert wanted.shape is not None
    lengths = zip(wanted.shape, whole[len(whole) - len(wanted.shape) :], strict=True)
    return tuple(of_x if length == WHOLE else 1 for length, of_x in lengths)


def takes_operand(shape: Sequence[int], whole: Sequence[int], channel_axis: int, needs_gradient: bool) -> bool:
    """Whether an operand has the shape of x, or is a vector of channels, either for all samples or for each.

    One that needs no gradient may also be a number for each sample.
    """
    if shape == whole:
        return True
    if not 0 < len(shape) <= len(whole):
        return False
    for axis, length in enumerate([*[1] * (len(whole) - len(shape)), *shape]):
        may_vary = length == whole[axis] and axis in (0, channel_axis)
        if not (may_vary or (length == 1 and not (needs_gradient and axis == channel_axis))):
            return False
    return True
