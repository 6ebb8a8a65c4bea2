"""The CPU kernels round the passes over x: mostly the work on channels between them."""

from collections.abc import Iterable
from typing import Any

from eaves.ops.batch_norm.cpu_formula import Channels, Tally, assign, passes_relu, publish, wide
from eaves.runtime.cpu.simd import Array, Span, Value, Var, bitmask, lanes, loop, minimum, spans, splat, when

# The size of a task.
CHANNELS = 1024
MASK_BYTES = 8192


def settle(
    tasks: Iterable[Value],
    sums: Array | None,
    counts: Array | None,
    pooled: Array | None,
    pooled_counts: Array | None,
    size: Value,
    **arrays: Any,
) -> None:
    """Merge each channel's tallies. Pass the result on in `pooled`, or work out and record what follows from it."""
    channels = Channels(**arrays)
    for task in tasks:
        for within in spans(minimum(size - task * CHANNELS, CHANNELS)):
            channel = within + task * CHANNELS
            if sums is None:
                channels.settle_given(channel)
                continue
            total, count = [Var(wide(splat(0.0))) for _ in range(2 if counts is None else 4)], Var(0)
            for source in loop(sums.shape[0]):
                part = [sums.wide()[source, row, channel] for row in range(2 if counts is None else 3)]
                if counts is None:
                    assign(total, [total[0] + part[0], total[1] + part[1]])
                else:
                    assign(total, Tally(*total).merged(Tally(part[0], part[1], part[2], wide(counts[source, 0]))))
                    count += counts[source, 0]
            if pooled is not None:
                publish(pooled, pooled_counts, 0, channel, total if counts is None else [*total[:3], count])
            if counts is None:
                channels.settle_gradients(channel, *total)
            elif pooled is None:
                channels.settle_batch(channel, Tally(*total), wide(count))


def count_batch(tasks: Iterable[Value], batches: Array) -> None:
    for _ in tasks:
        batches[0] += 1


def pack_mask(tasks: Iterable[Value], out: Array, mask: Array) -> None:
    """ReLU's mask from the result, for shapes whose vectors do not fill whole bytes."""
    step = max(lanes(), 8)
    for task in tasks:
        for start in loop(task * MASK_BYTES * 8, minimum((task + 1) * MASK_BYTES * 8, out.shape[0]), step):
            vectors = ((lane, out[Span.within(start + lane, out.shape[0])]) for lane in range(0, step, lanes()))
            bits = sum(bitmask(passes_relu(values)) << lane for lane, values in vectors)
            for byte in range(step // 8):
                with when((start >> 3) + byte < mask.shape[0]):
                    mask[(start >> 3) + byte] = bits >> 8 * byte
