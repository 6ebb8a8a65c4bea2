"""A job is a tile of rows by a block of channels. It goes through its buffers a chunk of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.row_conv.cpu.correlation import Taps
from eaves.ops.row_conv.cpu.sequences import Segment, Sequences
from eaves.ops.row_conv.cpu.staging import WHOLE, Rows, clear
from eaves.ops.row_conv.cpu.stripes import Striping, stripes
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Value, ceil_div, lanes, loop, maximum, minimum

SLACK = 16
"""The spare rows after each buffer, which whole blocks and transposed squares may run into."""
LOCAL_BYTES = 240 << 10
"""The size of a thread's own buffers. They fit the second level of cache."""


class Tiling(NamedTuple):
    """How a launch is cut into jobs. The planner gives integers, and the kernel gets run-time values."""

    tiles: Any
    tile_rows: Any
    chunk: Any
    width: Any
    job_width: Any
    striping: Striping | None


class BufferRows(NamedTuple):
    """The rows of each of a job's buffers, slack included."""

    filter: Any
    window: Any
    dz: Any


@dataclass(frozen=True, eq=False)
class Job:
    tile: Value
    channel: Value
    width: Value
    transposed: Sequence[str]
    """The names of the arrays that come as `(batch, width, time)`."""
    filter: Array
    """This buffer holds the bias, and then the weights."""
    window: Array
    """This buffer holds the rows of x that a chunk needs."""
    dz: Array
    """In backward, this buffer holds the gradient before the activation."""

    @property
    def vectors(self) -> Value:
        return self.filter.shape[0]

    def rows(self, name: str, array: Array, segment: Segment) -> Rows:
        is_transposed = name in self.transposed
        return Rows.of(array, is_transposed, segment.sequence, segment.origin, self.channel, self.width, segment.stripe)

    def state(self, array: Array | None, segment: Segment) -> Rows | None:
        """A state lies just before its sequence, so its rows have negative times."""
        if array is None:
            return None
        return Rows.of(array, False, segment.sequence, array.shape[1], self.channel, self.width, segment.stripe)

    def read_filter(self, weight: Array, bias: Array | None, context: Value) -> None:
        Rows.of(weight, "weight" in self.transposed, 0, 0, self.channel, self.width).read(self.filter, -1, 0, context)
        if bias is None:
            clear(self.filter, 0, 1)
        else:
            Rows.of(bias, False, 0, 0, self.channel, self.width).read(self.filter, 0, 0, 1)

    def bias(self, vector: Value) -> Value:
        return self.filter[vector, 0, WHOLE]

    def weights(self, vector: Value) -> Array:
        return self.filter.at(vector).narrow(0, 1, 0)


def jobs(
    tasks: Iterable[Value], workspace: Array | None, tiling: Tiling, sizes: BufferRows, transposed: Sequence[str]
) -> Iterator[Job]:
    """A task is one job, unless the buffers exceed LOCAL_BYTES. Then each has a part of `workspace`, and many jobs."""
    blocks, pitch = ceil_div(tiling.width, tiling.job_width), sum(sizes) | 1
    local = simd.local_array(LOCAL_BYTES // simd.real_type().itemsize) if workspace is None else None
    for task in tasks:
        memory = local if workspace is None else workspace.at(task)
        assert memory is not None
        for job in [task] if workspace is None else loop(task, tiling.tiles * blocks, workspace.shape[0]):
            channel = job % blocks * tiling.job_width
            width = minimum(tiling.job_width, tiling.width - channel)
            shape, strides = (ceil_div(width, lanes()), 0, lanes()), (pitch * lanes(), lanes(), 1)
            whole = Array(memory.pointer, memory.dtype, shape, strides)
            buffers = (whole.narrow(1, sum(sizes[:index]), size) for index, size in enumerate(sizes))
            yield Job(job // blocks, channel, width, transposed, *buffers)


def segments(
    sequences: Sequences, tile: Value, tiling: Tiling, taps: Taps, *, has_state: bool
) -> Iterator[tuple[Segment, Taps]]:
    """A tile's segments, or its stripes of them, each with the filter's shape in the segment's own times."""
    striping = tiling.striping
    for segment in sequences.segments(tile if striping is None else tile // striping.groups, tiling.tile_rows):
        if striping is None:
            yield segment, taps
            continue
        # A state has rows in every stripe, however short its sequence is.
        for stripe in stripes(
            striping, tile % striping.groups, taps.dilation, taps.dilation if has_state else segment.stop
        ):
            yield segment.within(stripe), taps._replace(dilation=stripe.size)


def chunks(
    start: Value, stop: Value, chunk: Value, gap: tuple[Value, Value] | None = None
) -> Iterator[tuple[Value, Value]]:
    """Ranges of at most `chunk` times that cover [start, stop), but for the gap."""
    for side in loop(2) if gap else [None]:
        if gap and side is not None:
            gap_start, gap_stop = gap
            start, stop = simd.where(side == 0, start, gap_stop), simd.where(side == 0, gap_start, stop)
        for t in loop(start, stop, chunk):
            yield t, minimum(t + chunk, stop)


def read_window(
    buffer: Array, rows: Rows, state: Rows | None, segment: Segment, start: Value, stop: Value, block: int
) -> None:
    """Read the times [start, stop) of a sequence, with its state or zeros before it, and a block more of zeros."""
    first, beyond = minimum(maximum(start, 0), stop), maximum(minimum(stop, segment.length), start)
    clear(buffer, 0, first - start)
    if state is not None:
        state.read(buffer, start, maximum(start, segment.earliest(state.array.shape[0])), minimum(stop, 0))
    rows.read(buffer, start, first, beyond)
    clear(buffer, maximum(first, beyond) - start, stop - start + block)
