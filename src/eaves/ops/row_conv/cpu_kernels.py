"""The CPU kernels. Each sum that they need is a correlation down one vector of channels."""

from collections.abc import Iterable
from typing import Any

from eaves.ops.row_conv.cpu_jobs import BLOCK, chunks, jobs, read_window
from eaves.ops.row_conv.cpu_sequences import Cut
from eaves.ops.row_conv.cpu_staging import WHOLE, clear, put
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import Array, Span, Value, Var, fma, lanes, loop, maximum, minimum, splat, when
from eaves.runtime.dtypes import float64

RUN = 256
"""At most this many terms are added in a row."""

_UNROLL = 4


def _correlate(factors: Array, count: Any, window: Array, offset: Any, seed: Value, sums: int = BLOCK) -> list[Value]:
    """`seed + sum(factors[k] * window[offset + i + k] for k in range(count))`, for each i below `sums`."""
    totals = [Var(seed) for _ in range(sums)]
    whole = count & -_UNROLL
    for start, stop, step in ((0, whole, _UNROLL), (whole, count, 1)):
        for k in loop(start, stop, step):
            held, near = [factors[k + j, WHOLE] for j in range(step)], window.narrow(0, offset + k, 0)
            for place in range(sums + step - 1):
                value = near[place, WHOLE]
                for j in range(max(place - sums + 1, 0), min(place + 1, step)):
                    totals[place - j].set(fma(held[j], value, totals[place - j]))
    return [total.get() for total in totals]


def _filter_block(taps: Array, window: Array, row: Value, seed: Value, is_deep: bool) -> list[Value]:
    context = taps.shape[0]
    if not is_deep:
        return _correlate(taps, context, window, row, seed)
    totals = [Var(seed.astype(float64)) for _ in range(BLOCK)]
    for tap in loop(0, context, RUN):
        run = _correlate(taps.narrow(0, tap, RUN), minimum(context - tap, RUN), window, row + tap, splat(0.0))
        for total, part in zip(totals, run, strict=True):
            total += part
    return [total.get() for total in totals]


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
    workspace: Array | None,
    cut: tuple[Value, Value],
    tiling: tuple[Value, ...],
    sizes: tuple[Value, ...],
    tile_rows: Value,
    chunk: Value,
    context: Value,
    lookback: Value,
    accumulate: Value | None,
    *,
    silu: bool,
    turned: tuple[str, ...],
    is_deep: bool,
    streams: bool,
    is_direct: bool,
) -> None:
    """The results take the place of the window's first rows, which are no longer needed.

    With `is_direct`, only the ends of sequences go through the buffer. The rest is filtered where it lies.
    """
    for job in jobs(tasks, workspace, tiling, sizes, turned):
        job.read_filter(weight, bias, context)
        window = job.buffers[1]
        for segment in Cut(*cut, starts, lengths).segments(job.tile, tile_rows):
            rows, before = job.rows("x", x, segment), job.state(state, segment)
            result, inner = job.rows("out", out, segment), None
            if is_direct:
                first = minimum(maximum(segment.start, lookback), segment.stop)
                last = minimum(segment.stop, segment.length - (context - 1 - lookback))
                inner = first, first + (maximum(last - first, 0) & -BLOCK)
                for t in loop(*inner, BLOCK):
                    for vector in loop(job.vectors):
                        span = Span(vector * lanes())
                        for index in range(BLOCK):
                            rows.prefetch(vector, t - lookback + context - 1 + BLOCK + index)
                        column = rows.array.narrow(1, span.start, lanes())
                        block = _correlate(job.taps(vector, context), context, column, t - lookback, job.seed(vector))
                        for index, z in enumerate(block):
                            put(result.array.at(t + index), span, simd.silu(z) if silu else z, accumulate, streams)
            for t, stop in chunks(segment.start, segment.stop, chunk, inner):
                live = maximum(minimum(stop, segment.length) - t, 0)
                beyond = t - lookback + live + context - 1
                with when(live > 0):
                    read_window(window, rows, before, segment.length, t - lookback, beyond)
                for vector in loop(job.vectors):
                    column, taps = window.at(vector), job.taps(vector, context)
                    for row in loop(0, live, BLOCK):
                        for index in range(BLOCK):
                            rows.prefetch(vector, beyond + row + index)
                        _put_block(column, row, _filter_block(taps, column, row, job.seed(vector), is_deep))
                    for row in loop(live) if silu else ():
                        column[row, WHOLE] = simd.silu(column[row, WHOLE])
                clear(window, live, stop - t)
                result.write(window, t, t, stop, accumulate, streams)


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
    workspace: Array | None,
    cut: tuple[Value, Value],
    tiling: tuple[Value, ...],
    sizes: tuple[Value, ...],
    tile_rows: Value,
    chunk: Value,
    context: Value,
    lookback: Value,
    accumulate: Value | None,
    *,
    silu: bool,
    turned: tuple[str, ...],
    is_deep: bool,
    streams: bool,
) -> None:
    """All the gradients in one pass. `partials` is `(tiles, vectors, 1 + taps, lanes)`, with the bias first."""
    lookahead, wants_rows = context - 1 - lookback, dx is not None or dstate is not None
    # How far dz must reach beyond a chunk, and how far the times of the window's results do.
    behind, ahead = (lookahead, lookback) if wants_rows else (0, 0)
    z_behind, z_ahead = (behind, ahead) if silu else (0, 0)
    for job in jobs(tasks, workspace, tiling, sizes, turned):
        job.read_filter(weight, bias, context)
        window, dz = job.buffers[1:]
        sums = partials and partials.at(job.tile).narrow(0, job.channel // lanes(), job.vectors).wide()
        if sums is not None:
            clear(sums, 0, sums.shape[1])
        for segment in Cut(*cut, starts, lengths).segments(job.tile, tile_rows):
            rows, gradients = job.rows("x", x, segment), job.rows("dy", dy, segment)
            first = segment.start if dstate is None else simd.where(segment.opens, -lookback, segment.start)
            for t, stop in chunks(first, segment.stop, chunk):
                live = maximum(minimum(stop, segment.length) - t, 0)
                with when(live > 0):
                    read_window(dz, gradients, None, segment.length, t - behind, t + live + ahead)
                    if silu or sums is not None:
                        reach = t - z_behind - lookback, t + live + z_ahead + lookahead
                        read_window(window, rows, job.state(state, segment), segment.length, *reach)
                    for vector in loop(job.vectors):
                        column, signal = dz.at(vector), window.at(vector)
                        if silu:
                            inside = maximum(behind - t, 0), minimum(live + ahead, segment.length - t) + behind
                            _apply_slope(column, signal, job.taps(vector, context), job.seed(vector), *inside, is_deep)
                        if sums is not None:
                            own = column.narrow(0, behind, live)
                            _add_sums(sums.at(vector), own, signal.narrow(0, z_behind, 0), bias is not None)
                        for row in loop(0, live, BLOCK):
                            for index in range(BLOCK):
                                gradients.prefetch(vector, stop + ahead + row + index)
                                if silu or sums is not None:
                                    rows.prefetch(vector, stop + z_ahead + lookahead + row + index)
                            if wants_rows:
                                taps = job.taps(vector, context, mirrored=True)
                                _put_block(column, row, _filter_block(taps, column, row, splat(0.0), is_deep))
                if head := job.state(dstate, segment):
                    head.write(dz, t, t, minimum(stop, 0), accumulate, False)
                if dx is not None:
                    clear(dz, live, stop - t)
                    job.rows("dx", dx, segment).write(dz, t, maximum(t, 0), stop, accumulate, streams)


def _apply_slope(dz: Array, signal: Array, taps: Array, seed: Value, start: Value, stop: Value, is_deep: bool) -> None:
    z = simd.stack((BLOCK, lanes()))
    for row in loop(start, stop, BLOCK):
        _put_block(z, 0, _filter_block(taps, signal, row, seed, is_deep))
        for index in loop(minimum(stop - row, BLOCK)):
            dz[row + index, WHOLE] = dz[row + index, WHOLE] * simd.silu_slope(z[index, WHOLE])


def _add_sums(sums: Array, dz: Array, signal: Array, with_bias: bool) -> None:
    """The weights' gradient is the same correlation, with dz in the place of the taps. Their count is padded to 4."""
    count, taps = dz.shape[0], sums.shape[0] - 1
    whole = taps & -BLOCK
    for start, stop, step in ((0, whole, BLOCK), (whole, taps, BLOCK // 2)):
        for tap in loop(start, stop, step):
            for index, part in enumerate(_correlate(dz, count, signal, tap, splat(0.0), step), 1):
                sums[tap + index, WHOLE] = sums[tap + index, WHOLE] + part
    if with_bias:
        total = Var(splat(0.0))
        for row in loop(count):
            total += dz[row, WHOLE]
        sums[0, WHOLE] = sums[0, WHOLE] + total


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
    cut: tuple[Value, Value],
) -> None:
    """A task is one row of the new state."""
    sequences, (_, depth, width) = Cut(*cut, starts, lengths), kept.shape
    for task in tasks:
        sequence, row = simd.unravel(task, (sequences.count, depth))
        t = sequences.length(sequence) - depth + row
        for is_new in simd.branches(t >= 0):
            for span in simd.spans(width):
                if is_new:
                    kept[sequence, row, span] = x[sequence, sequences.origin(sequence) + t, span]
                else:
                    kept[sequence, row, span] = 0.0 if state is None else state[sequence, depth + t, span]
