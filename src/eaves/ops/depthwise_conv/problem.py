"""A depthwise convolution's options, the shapes that follow from them, and the canonical form that kernels take."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.common.activations import IDENTITY, Activation
from eaves.runtime import checks
from eaves.runtime.view import Shape, View, memory_order

_LARGEST = 1 << 48
"""No array is this long, and the kernels' products with a stride or a dilation below it stay within 64 bits."""


class Axis(NamedTuple):
    """A spatial axis. Tap `k` of result `i` reads the input at `i * stride + k * dilation - padding`."""

    length: int = 1
    result_length: int = 1
    size: int = 1
    """The taps of the window."""
    stride: int = 1
    padding: int = 0
    """The padding before the input. That after it shows only in `result_length`."""
    dilation: int = 1


class Window(NamedTuple):
    """How the window moves. Each tuple has one entry for all axes, or one for each."""

    stride: tuple[int, ...] = (1,)
    before: tuple[int, ...] = (0,)
    after: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    pads_same: bool = False
    """Whether the padding is that which keeps the length, in place of `before` and `after`."""
    channel_axis: int = 1

    @staticmethod
    def of(stride: Any, padding: Any, dilation: Any, channel_axis: Any) -> "Window":
        """Check the public functions' arguments of these names."""
        are_integers = type(stride) is type(padding) is type(dilation) is type(channel_axis) is int
        if are_integers and 0 < stride < _LARGEST and 0 <= padding < _LARGEST and dilation == channel_axis == 1:
            return Window((stride,), (padding,), (padding,))
        stride, dilation = _at_least(1, "stride", stride), _at_least(1, "dilation", dilation)
        channel_axis = checks.integer("channel_axis", channel_axis)
        if channel_axis not in (1, -1):
            raise ValueError(f"channel_axis must be 1 or -1, not {channel_axis}")
        if isinstance(padding, str):
            checks.choice("padding", padding, ("same", "valid"))
            if padding == "same" and any(step != 1 for step in stride):
                raise ValueError(f"padding='same' needs a stride of 1, not {stride}: give the padding as numbers")
            return Window(stride, (0,), (0,), dilation, padding == "same", channel_axis)
        entries = padding if isinstance(padding, (tuple, list)) else (padding,)
        sides = [_at_least(0, "padding", entry) for entry in entries]
        if any(len(side) not in (1, 2) for side in sides):
            raise ValueError(f"each entry of padding must be an integer or a pair of them, but padding is {padding!r}")
        before, after = tuple(side[0] for side in sides), tuple(side[-1] for side in sides)
        return Window(stride, before, after, dilation, False, channel_axis)

    def paddings(self, sizes: Shape) -> list[tuple[int, int]]:
        """What is added before and after each axis, for a window of these sizes."""
        if not self.pads_same:
            before, after = (_for_each_axis("padding", side, len(sizes)) for side in (self.before, self.after))
            return list(zip(before, after, strict=True))
        dilations = _for_each_axis("dilation", self.dilation, len(sizes))
        spans = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
        return [(span // 2, span - span // 2) for span in spans]  # PyTorch puts the odd one at the end.

    def axes(self, x: Any, weight: Any, bias: Any = None) -> list[Axis]:
        """Check the shapes of views or arrays, and describe each spatial axis."""
        shape, filters = tuple(x.shape), tuple(weight.shape)
        if not 3 <= len(shape) <= 5:
            raise ValueError(f"x must have samples, channels and one to three spatial axes, not the shape {shape}")
        channels, lengths = shape[self.channel_axis], shape[2:] if self.channel_axis == 1 else shape[1:-1]
        sizes = filters[2:]
        if len(filters) != len(shape) or filters[:2] != (channels, 1) or any(size < 1 for size in sizes):
            raise ValueError(
                f"weight must have shape ({channels}, 1, *window), with {len(lengths)} positive lengths in the window, "
                f"to match x of shape {shape} and channel_axis={self.channel_axis}, not {filters}"
            )
        checks.shape("bias", bias, (channels,))
        strides = _for_each_axis("stride", self.stride, len(sizes))
        dilations = _for_each_axis("dilation", self.dilation, len(sizes))
        return [_axis(*each) for each in zip(lengths, sizes, strides, self.paddings(sizes), dilations, strict=True)]

    def result_shape(self, x: Any, axes: list[Axis]) -> Shape:
        samples, channels, lengths = x.shape[0], x.shape[self.channel_axis], [axis.result_length for axis in axes]
        return (samples, channels, *lengths) if self.channel_axis == 1 else (samples, *lengths, channels)


def _at_least(least: int, name: str, value: Any) -> tuple[int, ...]:
    values = checks.integers(name, value)
    if not all(least <= each < _LARGEST for each in values):
        raise ValueError(f"{name} must be at least {least} and below 2**48, not {value!r}")
    return values


def _for_each_axis(name: str, values: tuple[int, ...], count: int) -> tuple[int, ...]:
    if len(values) not in (1, count):
        raise ValueError(f"{name} must have one entry, or one for each of {count} spatial axes, not {len(values)}")
    return values if len(values) == count else values * count


def _axis(length: int, size: int, stride: int, padding: tuple[int, int], dilation: int) -> Axis:
    before, after = padding
    span, padded = (size - 1) * dilation + 1, before + length + after
    if length == 0:
        return Axis(0, 0, size, stride, before, dilation)
    if padded < span:
        raise ValueError(
            f"weight's window spans {span} elements along an axis on which x has only {padded}, padding included"
        )
    return Axis(length, (padded - span) // stride + 1, size, stride, before, dilation if size > 1 else 1)


def order_of(shape: Shape, strides: Shape) -> list[int]:
    """The memory order of x, for a result whose lengths differ. Axes of one element go where a usual order has them."""
    plain, rest = list(range(len(shape))), list(range(2, len(shape)))
    usual = [[0, *rest, 1], plain] if strides[1] == 1 and strides[-1] != 1 else [plain, [0, *rest, 1]]
    found = memory_order(shape, strides)
    long_axes = [axis for axis in found if shape[axis] > 1]
    return next((order for order in usual if [axis for axis in order if shape[axis] > 1] == long_axes), found)


class Norm(NamedTuple):
    """A batch norm whose statistics are known: vectors of channels, of which `scale` and `shift` may be None."""

    mean: Any = None
    var: Any = None
    scale: Any = None
    shift: Any = None
    eps: Any = 0.0


@dataclass(frozen=True)
class Problem:
    """A convolution in three dimensions. Its images, such as x and y, are (samples, depth, height, width, channels)."""

    x: View
    weight: View
    """(depth, height, width, channels)."""
    bias: View | None
    depth: Axis
    height: Axis
    width: Axis
    activation: Activation
    is_channels_last: bool
    """Whether every image has a stride of 1 along its channels. Otherwise they all have it along their width."""
    before: Norm | None = None
    input_activation: Activation = IDENTITY
    """These two are applied to x as it is read."""
    after: Norm | None = None
    """It comes before `activation`. Only a GPU takes the norms, and only forward takes this one."""

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def samples(self) -> int:
        return self.x.shape[0]

    @property
    def channels(self) -> int:
        return self.x.shape[-1]

    @property
    def taps(self) -> int:
        return self.depth.size * self.height.size * self.width.size

    @property
    def sums(self) -> int:
        """How many numbers backward adds up for each channel."""
        return self.taps + 1 + 2 * (self.before is not None)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of an image, from the slowest in memory to the fastest."""
        return (0, 1, 2, 3, 4) if self.is_channels_last else (0, 4, 1, 2, 3)


class Wanted(NamedTuple):
    """Which gradients backward makes."""

    x: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    """Where backward writes, in the layouts of a `Problem`. Those that are not wanted are None."""

    dx: View | None
    dweight: View | None
    dbias: View | None
    norm_sums: View | None = None
    """Behind a norm, the sums of dx and of its products with the centred x. That dx is the gradient of the norm."""
