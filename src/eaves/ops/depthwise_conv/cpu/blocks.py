"""How the CPU kernels walk an image, a block of vectors at a time.

A kernel sees an image as a stack of matrices, with vectors along their rows. A channels-last image has a matrix of
(width, channels) for each row of pixels, and any other has one of (height, width) for each plane. A *block* is a few
vectors at the same place in consecutive rows of one matrix. The window's axis that runs down the matrix is unrolled, so
that each vector that is loaded serves several results. Its other axes are run-time loops, which leave out the padding.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from eaves.ops.depthwise_conv.problem import Axis
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    ceil_div,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    shuffle,
    spans,
    unravel,
    when,
)
from eaves.runtime.dtypes import int32
from eaves.runtime.view import ALIGNMENT

_PREFETCH_BYTES = 4096


class Form(NamedTuple):
    """The compile-time description of a walk. Each tuple is for the depth, the height and the width."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    is_channels_last: bool
    block: int
    """The rows of y that a block covers, or 0 if the window is not unrolled and a block is one vector."""
    is_transposed: bool
    """Whether the walk writes dx and reads dy. A block then has `stride` times as many rows."""


class Box(NamedTuple):
    """A count for each axis. The unit down a matrix is a block, and that along the width of a plane is a vector."""

    samples: Any
    planes: Any
    rows: Any
    columns: Any
    channels: Any


@dataclass(frozen=True, eq=False)
class Lanes:
    """The elements of one vector in a matrix's row: `step` apart, from the start of the span."""

    span: Span
    step: int = 1

    @staticmethod
    def within(start: Value, step: int, length: Any) -> "Lanes":
        first, stop = (minimum(ceil_div(maximum(edge - start, 0), step), lanes()) for edge in (0, length))
        return Lanes(Span(start, (iota() >= first.astype(int32)) & (iota() < stop.astype(int32))), step)

    def load(self, row: Array) -> Value:
        if self.step == 2:
            low, high = (row[half] for half in self._halves())
            return shuffle(low, range(0, 2 * lanes(), 2), high)
        return self._stepped(row)[Span(0, self.span.mask)]

    def store(self, row: Array, value: Value, *, bypasses_cache: bool = False) -> None:
        if self.step == 2:
            for index, half in enumerate(self._halves()):
                row[half] = shuffle(value, [(index * lanes() + lane) // 2 for lane in range(lanes())])
            return
        stepped = self._stepped(row)
        stepped[Span(0, self.span.mask, stepped if bypasses_cache else None)] = value

    def _stepped(self, row: Array) -> Array:
        return replace(row.narrow(0, self.span.start, lanes()), strides=(self.step,))

    def _halves(self) -> Iterator[Span]:
        """Every other element of two whole vectors is much faster to reach than by a gather or a scatter."""
        assert self.span.mask is not None
        for start in (0, lanes()):
            order = [lanes() if lane % 2 else (start + lane) // 2 for lane in range(lanes())]
            yield Span(self.span.start + start, shuffle(self.span.mask, order))


class Block(NamedTuple):
    sample: Value
    plane: Value
    row: Value | None
    """The row of pixels, in a channels-last image."""
    channel: Value | None
    """The channel, in any other image."""
    first: Value
    """Its first row in the matrix. A transposed block may begin before the matrix, and any block may end after it."""
    lanes: Lanes

    def matrix(self, image: Array) -> Array:
        if self.channel is None:
            return image.at(self.sample, self.plane, self.row)
        return image.at(self.sample, self.channel, self.plane)


class Line(NamedTuple):
    """The taps of the window that a block takes at once, and what they read."""

    taps: list[Value]
    """Their rows in the table of weights."""
    source: Block


class Product(NamedTuple):
    row: int
    """Of the block."""
    tap: int
    """Of the line."""


class Walk:
    """The loops of one kernel. The axes are run-time values, of which `form` replaces those that it knows."""

    def __init__(self, form: Form, axes: tuple[Axis, ...]) -> None:
        known = zip(axes, form.sizes, form.strides, form.dilations, strict=True)
        self.depth, self.height, self.width = (
            axis._replace(size=size, stride=stride, dilation=dilation) for axis, size, stride, dilation in known
        )
        self.form, self.down = form, self.width if form.is_channels_last else self.height
        self.block_rows = form.block * (self.down.stride if form.is_transposed else 1) or 1

    def blocks(self, starts: Box, stops: Box, channel: Value | None) -> Iterator[Block]:
        """The blocks of a task: in one channel, or in all of them if the images are channels-last."""
        for sample in loop(starts.samples, stops.samples):
            for plane in loop(starts.planes, stops.planes):
                for row in loop(starts.rows, stops.rows):
                    for column in loop(starts.columns, stops.columns):
                        if channel is None:
                            for span in spans(stops.channels):
                                yield Block(sample, plane, row, None, self._first_row(column), Lanes(span))
                        else:
                            for vector in self._vectors(column):
                                yield Block(sample, plane, None, channel, self._first_row(row), vector)

    def lines(self, block: Block) -> Iterator[Line]:
        for tap_plane, plane in self._taps(self.depth, block.plane):
            for tap_down, first in self._taps_down(block.first):
                source = block._replace(plane=plane, first=first)
                taps_down = [tap_down + tap for tap in range(self.down.size if self.form.block else 1)]
                if block.row is not None:
                    for tap_row, row in self._taps(self.height, block.row):
                        taps = [self._index(tap_plane, tap_row, tap) for tap in taps_down]
                        yield Line(taps, source._replace(row=row))
                else:
                    step, length = self.width.stride, self.width.length
                    if self.form.is_transposed:
                        step, length = 1, self.width.result_length
                    for tap_column, start in self._taps(self.width, block.lanes.span.start, lanes()):
                        taps = [self._index(tap_plane, tap, tap_column) for tap in taps_down]
                        yield Line(taps, source._replace(lanes=Lanes.within(start, step, length)))

    def products(self, rows: int) -> dict[int, list[Product]]:
        """For each row that a line reads, counted from its source's first, what it adds to a block of so many rows."""
        found = defaultdict(list)
        for row in range(rows):
            for tap in range(self.down.size if self.form.block else 1):
                if not self.form.is_transposed:
                    found[row * self.down.stride + tap * self.down.dilation].append(Product(row, tap))
                elif (distance := row - tap * self.down.dilation) % self.down.stride == 0:
                    found[distance // self.down.stride].append(Product(row, tap))
        return dict(sorted(found.items()))

    def prefetch_own(self, block: Block, image: Array) -> None:
        """Prefetch a block's share of an image that has the shape of the target."""
        _prefetch(block.matrix(image)[block.first], block.lanes.span.start, self.block_rows)

    def prefetch_source(self, block: Block, image: Array) -> None:
        """Prefetch a block's share of the source: of its last plane and rows, which no earlier block has read."""
        plane, first = self._last_source(self.depth, block.plane), self._last_source(self.down, block.first)
        lead, start = block._replace(plane=plane), block.lanes.span.start
        stride = 1 if self.form.is_transposed else min(self.down.stride, 2)
        rows = (self.form.block or 1) * stride
        if block.row is None:
            across = 1 if self.form.is_transposed else min(self.width.stride, 2)
            _prefetch(lead.matrix(image)[first], start // block.lanes.step, rows * across)
            return
        last = self._last_source(self.height, block.row + 1)
        for back in range(1 if self.form.is_transposed else min(self.height.stride, self.height.size, 2)):
            _prefetch(lead._replace(row=last - back).matrix(image)[first], start, rows)

    def _last_source(self, axis: Axis, position: Value) -> Value:
        if self.form.is_transposed:
            return (position + axis.padding) // axis.stride
        return position * axis.stride - axis.padding + (axis.size - 1) * axis.dilation

    def _first_row(self, block: Value) -> Value:
        """Transposed blocks begin where a window does, so that the same taps reach the same rows in all of them."""
        is_shifted = self.form.is_transposed and self.form.block
        return block * self.block_rows - (self.down.padding % self.down.stride if is_shifted else 0)

    def _vectors(self, column: Value) -> Iterator[Lanes]:
        """A transposed vector holds columns that are a stride apart, since the same taps reach those."""
        if not self.form.is_transposed:
            yield Lanes.within(column * lanes(), 1, self.width.result_length)
            return
        stride, length = self.width.stride, self.width.length
        start = column * (lanes() * stride)
        for phase in loop(start, minimum(start + stride, length)):
            yield Lanes.within(phase, stride, length)

    def _taps_down(self, first: Value) -> Iterator[tuple[Any, Value]]:
        stride, padding = self.down.stride, self.down.padding
        if not self.form.block:
            yield from self._taps(self.down, first)
        else:
            yield 0, (first + padding) // stride if self.form.is_transposed else first * stride - padding

    def _taps(self, axis: Axis, position: Value, count: int = 1) -> Iterator[tuple[Value, Value]]:
        """Each tap that reaches the data from one of `count` positions, and what it reads for the first of them."""
        reach = (count - 1) * axis.stride
        if self.form.is_transposed:
            origin = position + axis.padding
            low, high = origin - (axis.result_length - 1) * axis.stride, origin + reach + 1
        else:
            origin = position * axis.stride - axis.padding
            low, high = -origin - reach, axis.length - origin
        first, stop = (ceil_div(maximum(bound, 0), axis.dilation) for bound in (low, high))
        for tap in loop(first, minimum(stop, axis.size)):
            if not self.form.is_transposed:
                yield tap, origin + tap * axis.dilation
                continue
            distance = origin - tap * axis.dilation
            with when(distance % axis.stride == 0):
                yield tap, distance // axis.stride

    def _index(self, plane: Value, row: Any, column: Any) -> Value:
        return (plane * self.height.size + row) * self.width.size + column


def _prefetch(row: Array, start: Value, vectors: int) -> None:
    """Blocks jump from row to row, which the processor cannot follow. So each asks for its share in memory order."""
    ahead = row.narrow(0, start * vectors + _PREFETCH_BYTES // row.dtype.itemsize, lanes())
    for element in range(0, vectors * lanes(), ALIGNMENT // row.dtype.itemsize):
        ahead.prefetch(element, level=2)


class Task(NamedTuple):
    starts: Box
    stops: Box
    part: Value
    """Its index among the tasks that have the same channels."""

    @staticmethod
    def at(index: Value, whole: Box, share: Box) -> "Task":
        """The image is `whole` units large, and each task takes a `share` of it."""
        counts = Box(*map(ceil_div, whole, share))
        position = unravel(index, counts)
        starts = Box(*(each * size for each, size in zip(position, share, strict=True)))
        stops = Box(*(minimum(start + size, end) for start, size, end in zip(starts, share, whole, strict=True)))
        return Task(starts, stops, index // counts.channels)

    def channels(self, form: Form) -> Iterator[Value | None]:
        """Each channel in turn, or else None, once, for the channels-last blocks that run through all of them."""
        return iter([None]) if form.is_channels_last else loop(self.starts.channels, self.stops.channels)
