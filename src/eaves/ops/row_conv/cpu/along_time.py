"""The CPU kernels whose lanes take neighbouring times of one channel. The arrays come as `(batch, width, time)`.

They need no transposition and fill their vectors at any width, but load once for each multiply-add. A task is a tile of
rows by a group of channels. It stages a chunk of each channel, converted and padded, before it filters the first, since
a load that straddles two recent stores would wait for both.
"""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from eaves.ops.common.activations import Activation
from eaves.ops.row_conv.cpu.correlation import Reach, Taps, unrolled
from eaves.ops.row_conv.cpu.jobs import LOCAL_BYTES, BufferRows, Tiling, chunks, segments
from eaves.ops.row_conv.cpu.sequences import Extent, Segment, Sequences
from eaves.ops.row_conv.cpu.staging import WHOLE, put
from eaves.ops.row_conv.cpu.stripes import pieces
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Span, Value, Var, ceil_div, fma, lanes, loop, maximum, minimum, spans, splat
from eaves.runtime.dtypes import float64

SUMS_BYTES = 64 << 10
"""The size of a task's sums for the weights' gradient: a vector of float64 for each channel and tap."""

_BLOCK = 4


@dataclass(frozen=True, eq=False)
class _Group:
    """A task's channels. Each array has one row for each."""

    tile: Value
    first: Value
    count: Value
    weights: Array
    """The bias, and then the taps."""
    window: Array
    dz: Array

    def lines(self, array: Array, segment: Segment) -> Array:
        return array.at(segment.sequence).narrow(0, self.first, self.count).narrow(1, segment.origin, segment.length)

    def upcoming(self, array: Array, segment: Segment, stop: Value) -> Array:
        """The lines from where the chunk after the one that ends at `stop` begins, to be prefetched."""
        # Packed sequences follow one another in time, and have no stride between them.
        moves_on = (stop >= segment.stop) & (array.strides[0] != 0)
        following = replace(segment, sequence=segment.sequence + simd.where(moves_on, 1, 0))
        return self.lines(array, following).narrow(1, simd.where(moves_on, 0, stop), 0)

    def state(self, array: Array | None, segment: Segment) -> Array | None:
        """A state lies just before its sequence, so its rows have negative times."""
        if array is None:
            return None
        return array.at(segment.sequence).narrow(0, self.first, self.count).narrow(1, array.shape[2], array.shape[2])


def _groups(tasks: Iterable[Value], tiling: Tiling, sizes: BufferRows, weight: Array, bias: Any) -> Iterator[_Group]:
    memory, across = (
        simd.local_array(LOCAL_BYTES // simd.real_type().itemsize),
        ceil_div(tiling.width, tiling.job_width),
    )
    for task in tasks:
        first = task % across * tiling.job_width
        count = minimum(tiling.job_width, tiling.width - first)
        whole = Array(memory.pointer, memory.dtype, (count, 0), (sum(sizes), 1))
        group = _Group(task // across, first, count, *(whole.narrow(1, sum(sizes[:i]), sizes[i]) for i in range(3)))
        for channel in loop(count):
            group.weights[channel, 0] = 0.0 if bias is None else bias[first + channel]
            for tap in loop(weight.shape[0]):
                group.weights[channel, 1 + tap] = weight[tap, first + channel]
        yield group


def _read(buffer: Array, lines: Array, state: Array | None, segment: Segment, start: Value, stop: Value) -> None:
    """Stage the times [start, stop), with the state or zeros before the sequence, and a vector more of zeros after."""
    first, beyond = minimum(maximum(start, 0), stop), maximum(minimum(stop, lines.shape[1]), start)
    for channel in loop(lines.shape[0]):
        staged = buffer.at(channel).narrow(0, -start, 0)
        for t in loop(start, first, lanes()):
            staged[Span(t)] = 0.0
        if state is not None:
            _copy_in(
                staged, state.at(channel), segment, maximum(start, segment.earliest(state.shape[1])), minimum(stop, 0)
            )
        _copy_in(staged, lines.at(channel), segment, first, beyond)
        for t in loop(maximum(first, beyond), stop + lanes(), lanes()):
            staged[Span(t)] = 0.0


def _copy_in(staged: Array, line: Array, segment: Segment, start: Value, stop: Value) -> None:
    for first, beyond, shift in pieces(segment.stripe, start, stop):
        for span in spans(maximum(beyond - first, 0)):
            staged[Span(span.start + first)] = line[span + (first + shift)]


def _write(
    lines: Array, buffer: Array, segment: Segment, start: Value, stop: Value, accumulate: Any, nontemporal: bool
) -> None:
    """Write the times [start, stop) from a buffer that begins with them. Those past the sequence get zeros."""
    end = maximum(minimum(stop, lines.shape[1]), start)
    for first, beyond, shift in pieces(segment.stripe, start, end):
        for channel in loop(lines.shape[0]):
            line = lines.at(channel).narrow(0, first + shift, 0)
            for span in spans(beyond - first, nontemporal=line if nontemporal else None):
                put(line, span, buffer[channel, Span(span.start + first - start)], accumulate, False)
    _write_zeros(lines, segment, end, stop, accumulate)


def _write_zeros(lines: Array, segment: Segment, start: Value, stop: Value, accumulate: Any) -> None:
    for first, beyond, shift in pieces(segment.stripe, start, stop):
        for channel in loop(simd.where(first < beyond, lines.shape[0], 0)):
            line = lines.at(channel).narrow(0, first + shift, 0)
            for span in spans(beyond - first):
                line[span] = 0.0 if accumulate is None else accumulate * line[span]


def _filter(
    reach: Reach, weights: Array, window: Array, count: Value, *, mirrored: bool = False
) -> Iterator[tuple[Span, Value]]:
    """Vectors of the first `count` results, each with its span. The mirrored filter gives dx, and has no bias."""
    step, whole = 1 if reach.dilation is None else reach.dilation, count & -(_BLOCK * lanes())
    blocks, rest = map(Span, loop(0, whole, _BLOCK * lanes())), (span + whole for span in spans(count - whole))
    for size, firsts in ((_BLOCK, blocks), (1, rest)):
        for first in firsts:
            totals = [Var(splat(0.0 if mirrored else weights[0])) for _ in range(size)]
            for tap in loop(reach.count):
                weight = splat(weights[reach.first + (reach.count - tap if mirrored else 1 + tap)])
                for index, total in enumerate(totals):
                    total.set(fma(weight, window[Span(first.start + tap * step + index * lanes())], total))
            for index, total in enumerate(totals):
                yield first + index * lanes(), total.get()


def _add_sums(reach: Reach, sums: Array, dz: Array, signal: Array, with_bias: bool) -> None:
    """`sums` has a vector for the bias, and then one for each tap."""
    step = 1 if reach.dilation is None else reach.dilation
    for start, stop, size in unrolled(reach.count):
        for tap in loop(start, stop, size):
            totals = [Var(splat(0.0)) for _ in range(size)]
            for span in spans(dz.shape[0]):
                own = span.where(dz[Span(span.start)])
                for index, total in enumerate(totals):
                    total.set(fma(own, signal[Span(span.start + (tap + index) * step)], total))
            for index, total in enumerate(totals, 1):
                sums[reach.first + tap + index, WHOLE] = sums[reach.first + tap + index, WHOLE] + total
    if with_bias:
        total = Var(splat(0.0))
        for span in spans(dz.shape[0]):
            total += span.where(dz[Span(span.start)])
        sums[0, WHOLE] = sums[0, WHOLE] + total


def along_time(
    tasks: Iterable[Value],
    x: Array,
    state: Array | None,
    weight: Array,
    bias: Array | None,
    out: Array,
    starts: Array | None,
    lengths: Array | None,
    extent: Extent,
    tiling: Tiling,
    sizes: BufferRows,
    taps: Taps,
    slope: Value,
    accumulate: Value | None,
    *,
    activation: Activation,
    nontemporal: bool,
) -> None:
    """Non-temporal stores must be aligned, and a stripe has gaps. Their results wait in the window's first times."""
    is_striped = tiling.striping is not None
    for group in _groups(tasks, tiling, sizes, weight, bias):
        sequences = Sequences(*extent, starts, lengths)
        for segment, own_taps in segments(sequences, group.tile, tiling, taps, has_state=state is not None):
            reach = Reach.of(own_taps, segment.length, has_state=state is not None)
            for t, stop in chunks(segment.start, segment.stop, tiling.chunk):
                live, results = minimum(stop, segment.length) - t, group.lines(out, segment)
                with simd.when(live > 0):
                    times = t - reach.before, t + live + reach.after
                    _read(group.window, group.lines(x, segment), group.state(state, segment), segment, *times)
                    for channel in loop(group.count):
                        window, upcoming = group.window.at(channel), group.upcoming(x, segment, stop).at(channel)
                        for span, z in _filter(reach, group.weights.at(channel), window, live):
                            if not is_striped:
                                upcoming.prefetch_vector(span.start)
                            y = activation.cpu.forward(simd, z, slope)
                            if nontemporal or is_striped:
                                window[Span(span.start)] = y
                            else:
                                put(results.at(channel), span + t, y, accumulate, False)
                if nontemporal or is_striped:
                    _write(results, group.window, segment, t, stop, accumulate, nontemporal)
                else:
                    _write_zeros(results, segment, t + maximum(live, 0), stop, accumulate)


def along_time_backward(
    tasks: Iterable[Value],
    x: Array,
    dy: Array,
    state: Array | None,
    weight: Array,
    bias: Array | None,
    dx: Array | None,
    dstate: Array | None,
    partials: Array | None,
    starts: Array | None,
    lengths: Array | None,
    extent: Extent,
    tiling: Tiling,
    sizes: BufferRows,
    taps: Taps,
    slope: Value,
    accumulate: Value | None,
    *,
    activation: Activation,
    nontemporal: bool,
) -> None:
    """All the gradients in one pass. `partials` is that of `filter_gradients`."""
    wants_rows, memory = dx is not None or dstate is not None, simd.local_array(SUMS_BYTES // 8, float64)
    reads_x = bool(activation) or partials is not None
    prefetched = () if tiling.striping is not None else (dy, x) if reads_x else (dy,)
    for group in _groups(tasks, tiling, sizes, weight, bias):
        shape, strides = (group.count, 1 + taps.context, lanes()), ((1 + taps.context) * lanes(), lanes(), 1)
        sums = Array(memory.pointer, float64, shape, strides).wide()
        for row in () if partials is None else loop(group.count * (1 + taps.context)):
            sums[0, row, WHOLE] = 0.0
        sequences = Sequences(*extent, starts, lengths)
        for segment, own_taps in segments(sequences, group.tile, tiling, taps, has_state=state is not None):
            reach = Reach.of(own_taps, segment.length, has_state=state is not None)
            # How far dz must reach beyond a chunk, and how far the times of the window's results do.
            behind, ahead = (reach.after, reach.before) if wants_rows else (0, 0)
            z_behind, z_ahead = (behind, ahead) if activation else (0, 0)
            first = segment.start if dstate is None else simd.where(segment.opens, -reach.before, segment.start)
            for t, stop in chunks(first, segment.stop, tiling.chunk):
                live = minimum(stop, segment.length) - t
                # These times of dz lie inside the sequence.
                low, high = maximum(behind - t, 0), minimum(live + ahead, segment.length - t) + behind
                with simd.when(live > 0):
                    _read(group.dz, group.lines(dy, segment), None, segment, t - behind, t + live + ahead)
                    if reads_x:
                        times = t - z_behind - reach.before, t + live + z_ahead + reach.after
                        _read(group.window, group.lines(x, segment), group.state(state, segment), segment, *times)
                    for channel in loop(group.count):
                        dz, signal, weights = group.dz.at(channel), group.window.at(channel), group.weights.at(channel)
                        inside = dz.narrow(0, low, maximum(high - low, 0))
                        for span, z in (
                            _filter(reach, weights, signal.narrow(0, low, 0), *inside.shape) if activation else ()
                        ):
                            gradient = activation.cpu.backward(simd, inside[Span(span.start)], z, slope)
                            inside[Span(span.start)] = span.where(gradient)
                        if partials is not None:
                            own = dz.narrow(0, behind, live)
                            _add_sums(reach, sums.at(channel), own, signal.narrow(0, z_behind, 0), bias is not None)
                        for span, value in _filter(reach, weights, dz, live, mirrored=True) if wants_rows else ():
                            for array in prefetched:
                                group.upcoming(array, segment, stop).at(channel).prefetch_vector(span.start)
                            dz[Span(span.start)] = value
                if (before := group.state(dstate, segment)) is not None:
                    _write(before, group.dz, segment, t, minimum(stop, 0), accumulate, False)
                if dx is not None:
                    start = maximum(t, 0)
                    _write(
                        group.lines(dx, segment),
                        group.dz.narrow(1, start - t, 0),
                        segment,
                        start,
                        stop,
                        accumulate,
                        nontemporal,
                    )
        if partials is not None:
            for channel in loop(group.count):
                vector, lane = (group.first + channel) // lanes(), (group.first + channel) % lanes()
                for row in loop(1 + taps.context):
                    partials[group.tile, vector, row, lane] = simd.across(operator.add, sums[channel, row, WHOLE])
