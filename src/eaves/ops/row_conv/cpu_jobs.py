"""A job is a tile of rows by a block of channels. It goes through its buffers a chunk of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eaves.ops.row_conv.cpu_sequences import Segment
from eaves.ops.row_conv.cpu_staging import WHOLE, Rows, clear
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Value, ceil_div, lanes, loop, maximum, minimum

BLOCK = 8
"""Sums held in registers."""
SLACK = 16
"""Rows after each buffer, for whole blocks and squares to run into."""
STACK_BYTES = 240 << 10


@dataclass(frozen=True, eq=False)
class Job:
    tile: Value
    channel: Value
    width: Value
    turned: Sequence[str]
    buffers: list[Array]
    """The bias and the weights, then the kernel's own."""

    @property
    def vectors(self) -> Value:
        return self.buffers[0].shape[0]

    def rows(self, name: str, array: Array, segment: Segment) -> Rows:
        return Rows.of(array, name in self.turned, segment.sequence, segment.origin, self.channel, self.width)

    def state(self, array: Array | None, segment: Segment) -> Rows | None:
        """Its times are negative."""
        if array is None:
            return None
        return Rows.of(array, False, segment.sequence, array.shape[1], self.channel, self.width)

    def read_filter(self, weight: Array, bias: Array | None, context: Value) -> None:
        Rows.of(weight, "weight" in self.turned, 0, 0, self.channel, self.width).read(self.buffers[0], -1, 0, context)
        if bias is None:
            clear(self.buffers[0], 0, 1)
        else:
            Rows.of(bias, False, 0, 0, self.channel, self.width).read(self.buffers[0], 0, 0, 1)

    def seed(self, vector: Value) -> Value:
        return self.buffers[0][vector, 0, WHOLE]

    def taps(self, vector: Value, context: Value, *, mirrored: bool = False) -> Array:
        first = self.buffers[0].at(vector).narrow(0, context if mirrored else 1, context)
        return Array(first.pointer, first.dtype, first.shape, (-lanes() if mirrored else lanes(), 1))


def jobs(
    tasks: Iterable[Value], workspace: Array | None, tiling: Sequence[Value], sizes: Sequence[Value], turned: Any
) -> Iterator[Job]:
    """Buffers too large for the stack come from `workspace`. Each task then has its own, and does many jobs."""
    tiles, width, block = tiling
    blocks, pitch = ceil_div(width, block), sum(sizes) | 1
    on_stack = simd.stack(STACK_BYTES // simd.real_type().itemsize) if workspace is None else None
    for task in tasks:
        memory = on_stack if workspace is None else workspace.at(task)
        assert memory is not None
        for job in [task] if workspace is None else loop(task, tiles * blocks, workspace.shape[0]):
            channel = job % blocks * block
            taken = minimum(block, width - channel)
            whole = Array(
                memory.pointer, memory.dtype, (ceil_div(taken, lanes()), 0, lanes()), (pitch * lanes(), lanes(), 1)
            )
            buffers = [whole.narrow(1, sum(sizes[:index]), size) for index, size in enumerate(sizes)]
            yield Job(job // blocks, channel, taken, turned, buffers)


def chunks(
    start: Value, stop: Value, chunk: Value, gap: tuple[Value, Value] | None = None
) -> Iterator[tuple[Value, Value]]:
    """Ranges that cover [start, stop), but for the gap."""
    for side in loop(2) if gap else [None]:
        if gap and side is not None:
            start, stop = simd.where(side == 0, start, gap[1]), simd.where(side == 0, gap[0], stop)
        for t in loop(start, stop, chunk):
            yield t, minimum(t + chunk, stop)


def read_window(buffer: Array, rows: Rows, state: Rows | None, length: Value, start: Value, stop: Value) -> None:
    """The times [start, stop) of a sequence, with its state or zeros before it, and zeros after."""
    first, beyond = minimum(maximum(start, 0), stop), maximum(minimum(stop, length), start)
    clear(buffer, 0, first - start)
    if state is not None:
        state.read(buffer, start, maximum(start, -state.array.shape[0]), minimum(stop, 0))
    rows.read(buffer, start, first, beyond)
    clear(buffer, maximum(first, beyond) - start, stop - start + BLOCK)
