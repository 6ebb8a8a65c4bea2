"""The CPU kernels. A task is one job of jobs.py, and each sum is a correlation down one vector of channels."""

from collections.abc import Iterable, Iterator
from typing import Any

from eaves.ops.common.activations import Activation
from eaves.ops.row_conv.cpu.correlation import Reach, Taps, add_sums, filter_block, links_for, round_down
from eaves.ops.row_conv.cpu.jobs import BufferRows, Tiling, chunks, jobs, read_window, segments
from eaves.ops.row_conv.cpu.sequences import Extent, Sequences
from eaves.ops.row_conv.cpu.staging import WHOLE, clear, put
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Span, Value, Var, lanes, loop, maximum, minimum, splat, when
from eaves.runtime.dtypes import float64


def _put_block(column: Array, row: Any, values: list[Value]) -> None:
    for index, value in enumerate(values):
        column[row + index, WHOLE] = value


def filter_rows(
    tasks: Iterable[Value],
    x: Array,
    state: Array | None,
    weight: Array,
    bias: Array | None,
    out: Array,
    starts: Array | None,
    lengths: Array | None,
    links: Array | None,
    workspace: Array | None,
    extent: Extent,
    tiling: Tiling,
    sizes: BufferRows,
    taps: Taps,
    slope: Value,
    accumulate: Value | None,
    *,
    activation: Activation,
    transposed: tuple[str, ...],
    block: int,
    is_deep: bool,
    nontemporal: bool,
    is_direct: bool,
) -> None:
    """The results take the place of the window's first rows, which are no longer needed.

    With `is_direct`, only the ends of sequences go through the buffer. The rest is filtered where it lies.
    """

    def activate(z: Value) -> Value:
        return activation.cpu.forward(simd, z, slope)

    for job in jobs(tasks, workspace, tiling, sizes, transposed):
        job.read_filter(weight, bias, taps.context)
        window = job.window
        sequences = Sequences(*extent, starts, lengths)
        for segment, own_taps in segments(sequences, job.tile, tiling, taps, has_state=state is not None):
            rows, before = job.rows("x", x, segment), job.state(state, segment)
            result, inner = job.rows("out", out, segment), None
            reach = Reach.of(own_taps, segment.length, has_state=state is not None, block=block, is_deep=is_deep)
            if is_direct:
                first = minimum(maximum(segment.start, reach.before), segment.stop)
                last = minimum(segment.stop, segment.length - reach.after)
                inner = first, first + round_down(maximum(last - first, 0), block)
                for t in loop(*inner, block):
                    for vector in loop(job.vectors):
                        span = Span(vector * lanes())
                        for index in range(block):
                            rows.prefetch(vector, t + reach.after + block + index)
                        column = rows.array.narrow(1, span.start, lanes())
                        sums = filter_block(reach, job.weights(vector), column, t - reach.before, job.bias(vector))
                        for index, z in enumerate(sums):
                            put(result.array.at(t + index), span, activate(z), accumulate, nontemporal)
            for t, stop in chunks(segment.start, segment.stop, tiling.chunk, inner):
                live = maximum(minimum(stop, segment.length) - t, 0)
                beyond = t + live + reach.after
                with when(live > 0):
                    read_window(window, rows, before, segment, t - reach.before, beyond, block)
                for linked in links_for(reach, links, segment.sequence, t, t + live):
                    for vector in loop(job.vectors):
                        column, weights = window.at(vector), job.weights(vector)
                        for row in loop(0, live, block):
                            for index in range(block):
                                rows.prefetch(vector, beyond + row + index)
                            _put_block(column, row, filter_block(linked, weights, column, row, job.bias(vector)))
                        for row in loop(live) if activation else ():
                            column[row, WHOLE] = activate(column[row, WHOLE])
                        linked.clear_padding(column, live)
                clear(window, live, stop - t)
                result.write(window, t, t, stop, accumulate, nontemporal)


def filter_gradients(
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
    links: Array | None,
    workspace: Array | None,
    extent: Extent,
    tiling: Tiling,
    sizes: BufferRows,
    taps: Taps,
    slope: Value,
    accumulate: Value | None,
    *,
    activation: Activation,
    transposed: tuple[str, ...],
    block: int,
    is_deep: bool,
    nontemporal: bool,
) -> None:
    """All the gradients in one pass. `partials` is `(tiles, vectors, 1 + taps, lanes)`, with the bias first."""
    wants_rows = dx is not None or dstate is not None
    for job in jobs(tasks, workspace, tiling, sizes, transposed):
        job.read_filter(weight, bias, taps.context)
        window, dz = job.window, job.dz
        sums = partials and partials.at(job.tile).narrow(0, job.channel // lanes(), job.vectors).wide()
        if sums is not None:
            clear(sums, 0, sums.shape[1])
        sequences = Sequences(*extent, starts, lengths)
        for segment, own_taps in segments(sequences, job.tile, tiling, taps, has_state=state is not None):
            rows, gradients = job.rows("x", x, segment), job.rows("dy", dy, segment)
            reach = Reach.of(own_taps, segment.length, has_state=state is not None, block=block, is_deep=is_deep)
            # How far dz must reach beyond a chunk, and how far the times of the window's results do.
            behind, ahead = (reach.after, reach.before) if wants_rows else (0, 0)
            z_behind, z_ahead = (behind, ahead) if activation else (0, 0)
            first = segment.start if dstate is None else simd.where(segment.opens, -reach.before, segment.start)
            for t, stop in chunks(first, segment.stop, tiling.chunk):
                live = maximum(minimum(stop, segment.length) - t, 0)
                # These rows of dz lie inside the sequence.
                low, high = maximum(behind - t, 0), minimum(live + ahead, segment.length - t) + behind
                with when(live > 0):
                    read_window(dz, gradients, None, segment, t - behind, t + live + ahead, block)
                    if activation or sums is not None:
                        times = t - z_behind - reach.before, t + live + z_ahead + reach.after
                        read_window(window, rows, job.state(state, segment), segment, *times, block)
                    # A filter with links is causal, so the rows of dz begin with the chunk's.
                    for linked in links_for(reach, links, segment.sequence, t, t + high, in_state=dstate is not None):
                        for vector in loop(job.vectors):
                            column, signal, weights = dz.at(vector), window.at(vector), job.weights(vector)
                            if activation:
                                for row, z in _recompute(linked, weights, signal, job.bias(vector), low, high):
                                    column[row, WHOLE] = activation.cpu.backward(simd, column[row, WHOLE], z, slope)
                            linked.clear_padding(column, high)
                            if sums is not None:
                                own = column.narrow(0, behind, live)
                                add_sums(linked, sums.at(vector), own, signal.narrow(0, z_behind, 0), bias is not None)
                            for row in loop(0, live, block):
                                for index in range(block):
                                    gradients.prefetch(vector, stop + ahead + row + index)
                                    if activation or sums is not None:
                                        rows.prefetch(vector, stop + z_ahead + reach.after + row + index)
                                if wants_rows:
                                    results = filter_block(linked, weights, column, row, splat(0.0), mirrored=True)
                                    _put_block(column, row, results)
                if state_rows := job.state(dstate, segment):
                    state_rows.write(dz, t, t, minimum(stop, 0), accumulate, False)
                if dx is not None:
                    clear(dz, live, stop - t)
                    job.rows("dx", dx, segment).write(dz, t, maximum(t, 0), stop, accumulate, nontemporal)


def _recompute(
    reach: Reach, weights: Array, signal: Array, bias: Value, start: Value, stop: Value
) -> Iterator[tuple[Value, Value]]:
    """Each row in [start, stop), with its z."""
    z = simd.local_array((reach.block, lanes()))
    for row in loop(start, stop, reach.block):
        _put_block(z, 0, filter_block(reach, weights, signal, row, bias))
        for index in loop(minimum(stop - row, reach.block)):
            yield row + index, z[index, WHOLE]


def sum_partials(
    tasks: Iterable[Value],
    partials: Array,
    dweight: Array | None,
    dbias: Array | None,
    width: Value,
    skipped: Value,
    kept: Value,
    accumulate: Value,
) -> None:
    """A task is one vector of channels. The first `skipped` taps reach no row, nor do those after the next `kept`."""

    def finish(line: Array, vector: Value, row: Any, tiles: Value) -> None:
        span, total = Span.within(vector * lanes(), width), Var(splat(0.0).astype(float64))
        for tile in loop(tiles):
            total += partials.wide()[tile, vector, row, WHOLE]
        with when(accumulate != 0):
            total += accumulate * line.wide()[span]
        line[span] = total

    for vector in tasks:
        if dweight is not None:
            for tap in loop(dweight.shape[0]):
                has_terms = (tap >= skipped) & (tap < skipped + kept)
                finish(dweight.at(tap), vector, 1 + tap - skipped, simd.where(has_terms, partials.shape[0], 0))
        if dbias is not None:
            finish(dbias, vector, 0, partials.shape[0])


def last_rows(
    tasks: Iterable[Value],
    x: Array,
    state: Array | None,
    kept: Array,
    starts: Array | None,
    lengths: Array | None,
    extent: Extent,
) -> None:
    """A task is one row of the new state."""
    sequences, (_, depth, width) = Sequences(*extent, starts, lengths), kept.shape
    for task in tasks:
        sequence, row = simd.unravel(task, (sequences.count, depth))
        t = sequences.length(sequence) - depth + row
        for is_new in simd.branches(t >= 0):
            for span in simd.spans(width):
                if is_new:
                    kept[sequence, row, span] = x[sequence, sequences.origin(sequence) + t, span]
                else:
                    kept[sequence, row, span] = 0.0 if state is None else state[sequence, depth + t, span]


def link(tasks: Iterable[Value], seq_idx: Array, links: Array, context: Value) -> None:
    """A task is one sample. The state, or the zeros in its place, has the number of the first row."""
    for sample in tasks:
        numbers = seq_idx.at(sample)
        for t in loop(numbers.shape[0]):
            own, bits = numbers.at(t).load_integers(), Var(0)
            for tap in loop(context):
                counts = numbers.at(maximum(t + tap - (context - 1), 0)).load_integers() == own
                bits.set(bits | simd.where(counts & (own >= 0), 1 << tap, 0))
            links.at(sample, t).store_bits(None, bits.astype(links.dtype))
