"""The CPU kernel that takes rows without gaps as one flat array, in which a tap is a shift by whole rows.

It stages nothing and fills its vectors at any width, which suits narrow rows and short sequences. But each multiply-add
takes two loads, so the other kernels are faster where they can spread their set-up over many rows and channels.
"""

from collections.abc import Iterable

from eaves.ops.common.activations import Activation
from eaves.ops.row_conv.cpu.correlation import Reach, Taps
from eaves.ops.row_conv.cpu.jobs import LOCAL_BYTES
from eaves.ops.row_conv.cpu.sequences import Extent, Sequences
from eaves.ops.row_conv.cpu.staging import put
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Span, Value, Var, branches, fma, lanes, loop, maximum, minimum, spans, when
from eaves.runtime.dtypes import int32

REGISTERS = 4
"""A vector is this many registers wide, so that they share the work of finding a tap's row."""


def flat(
    tasks: Iterable[Value],
    x: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    starts: Array | None,
    lengths: Array | None,
    extent: Extent,
    tile_rows: Value,
    taps: Taps,
    slope: Value,
    accumulate: Value | None,
    *,
    activation: Activation,
) -> None:
    """A task is a tile of whole rows. `x` and `out` are `(batch, time * width)`."""
    width = weight.shape[1]
    step = width if taps.dilation is None else width * taps.dilation
    table = _repeated_filter(weight, bias)
    with simd.interleaved(REGISTERS):
        for tile in tasks:
            for segment in Sequences(*extent, starts, lengths).segments(tile, tile_rows):
                reach = Reach.of(taps, segment.length, has_state=False)
                sequence = x.at(segment.sequence).narrow(0, segment.origin * width, segment.length * width)
                start, size = segment.start * width, (segment.stop - segment.start) * width
                result = out.at(segment.sequence).narrow(0, segment.origin * width + start, size)
                live = minimum(maximum(sequence.shape[0] - start, 0), size)
                for span in spans(live):
                    # A tile is small, and a division of 64 bits would cost more than a short filter.
                    channels = Span(span.start.astype(int32) % width.astype(int32))
                    total = Var(table[0, channels])
                    for tap in loop(reach.count):
                        source = start + span.start - reach.before * width + tap * step
                        _add_tap(total, table[1 + reach.first + tap, channels], sequence, source)
                    put(result, span, activation.cpu.forward(simd, total.get(), slope), accumulate, False)
                for span in spans(size - live):
                    put(result, span + live, simd.splat(0.0), accumulate, False)


def _repeated_filter(weight: Array, bias: Array | None) -> Array:
    """The bias and then the taps. Each goes on with its first channels, so that a vector may start at any of them."""
    (context, width), memory = weight.shape, simd.local_array(LOCAL_BYTES // simd.real_type().itemsize)
    pitch = simd.ceil_div(width, lanes()) * lanes() + REGISTERS * lanes()
    table = Array(memory.pointer, memory.dtype, (1 + context, pitch), (pitch, 1))
    for span in spans(width):
        table[0, Span(span.start)] = 0.0 if bias is None else bias[span]
        for tap in loop(context):
            table[1 + tap, Span(span.start)] = weight[tap, span]
    for row in loop(1 + context):
        for column in loop(width, pitch):
            table[row, column] = table[row, column - width]
    return table


def _add_tap(total: Var, weights: Value, sequence: Array, start: Value) -> None:
    """What lies outside the sequence counts as zeros."""
    size = sequence.shape[0]
    for is_inside in branches((start >= 0) & (start + lanes() <= size)):
        if is_inside:
            total.set(fma(weights, sequence[Span(start)], total))
            continue
        with when((start + lanes() > 0) & (start < size)):
            first, stop = maximum(-start, 0).astype(int32), minimum(size - start, lanes()).astype(int32)
            span = Span(start, (simd.iota() >= first) & (simd.iota() < stop))
            total.set(fma(weights, sequence[span], total))
