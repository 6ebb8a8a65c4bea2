"""The CPU kernels: two ways of walking memory for either direction, and the work on channels between their passes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from eaves.ops.batch_norm.cpu_formula import Channels, Coefficients, Tally, passes_relu, wide
from eaves.ops.batch_norm.cpu_lines import TENSORS, Formula, Lines, runs
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    across,
    bitmask,
    ceil_div,
    fma,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    real,
    shuffle,
    spans,
    splat,
    stack,
    unravel,
    when,
    where,
)
from eaves.runtime.dtypes import float64

WHOLE, GATHER, APPLY = "whole", "gather", "apply"

TILE = 1024
"""The most columns, or channels, in a task."""
MASK_BYTES = 8192
"""In a task."""

_RUN = 32
"""About how many vectors are added up in the compute type, and about one pivot."""
_ROWS = 16
_PREFETCH_BYTES = 2048


def planes(
    tasks: Iterable[Value],
    lengths: Array | None,
    mask: Array | None,
    sums: Array | None,
    counts: Array | None,
    parts: Value,
    *,
    formula: Formula,
    phase: str,
    **arrays: Any,
) -> None:
    """Tensors are (outer, channels, middle). A task is a part of a channel, or all of it: then it stays cached."""
    lines, channels = _split(formula, mask, arrays)
    outer, count, middle = lines.x.shape
    for task in tasks:
        channel, part = unravel(count * parts - 1 - task if phase == GATHER else task, (count, parts))

        def stretches(clears: bool) -> Iterator[Lines]:
            for index, start, padding, stop in runs(part, parts, outer, middle, lengths):  # noqa: B023
                yield lines.line(index, channel, start=start, stop=padding)  # noqa: B023
                if clears and lengths is not None:
                    lines.line(index, channel, start=padding, stop=stop).clear()  # noqa: B023

        ahead = where(middle * lines.x.dtype.itemsize < _PREFETCH_BYTES, middle * 4, _ahead(lines))
        if lines.is_backward:
            coefficients = Coefficients.of(channels.saved, channel)
            if phase == APPLY:
                found = sums and (sums[0, 0, channel], sums[0, 1, channel])
            else:
                found = _plane_gradient_sums(stretches(not formula.is_coupled), coefficients, ahead)
            if phase == WHOLE:
                channels.settle_gradients(channel, *found)
            if phase != GATHER and formula.is_coupled:
                coefficients = coefficients.coupled(channels.saved, channel, *found)
        elif phase != APPLY:
            found = _plane_tally(stretches(False), ahead)
            if phase == WHOLE:
                channels.settle_batch(channel, found, found.count)
        if phase == GATHER:
            _publish(sums, counts, part, channel, found)
        elif phase == APPLY or formula.is_coupled or not lines.is_backward:
            if not lines.is_backward:
                coefficients = Coefficients.of(channels.saved, channel)
            for line in stretches(True):
                for span in line.spans():
                    line.prefetch(span.start + ahead, ("residual",) if phase == WHOLE else ("x", "dy", "residual"))
                    line.write(span, coefficients)


def _plane_tally(stretches: Iterator[Lines], ahead: Value) -> Tally:
    """Each lane keeps a tally of its own until the end."""
    total = [Var(wide(splat(0.0))) for _ in Tally._fields]
    pivot, seen, pending = Var(splat(0.0)), Var(splat(0.0)), Var(0)
    sums, products = ([Var(splat(0.0)) for _ in range(2)] for _ in range(2))

    def flush() -> None:
        more = Tally(total[0] + sums[0] + sums[1], total[1] + products[0] + products[1], wide(pivot), wide(seen))
        _assign(total, more._replace(count=total[3] + seen).centred())
        pivot.set(total[2])
        for partial in (*sums, *products, seen, pending):
            partial.set(0)

    for line in stretches:
        for start in loop(0, line.x.shape[0], _RUN * lanes()):
            run = line.line(start=start, stop=minimum(start + _RUN * lanes(), line.x.shape[0]))
            length = run.x.shape[0]
            pivot.set(where(real(total[3]) + seen == 0, run.x[Span.within(0, length)], pivot))
            for span in run.spans(unroll=2):
                run.prefetch(span.start + ahead)
                gap = span.where(run.x[span] - pivot)
                sums[span.turn] += gap
                products[span.turn].set(fma(gap, gap, products[span.turn]))
            seen += real((length + (lanes() - 1) - iota()) // lanes())
            pending += length
            with when(pending >= _RUN * lanes() // 2):
                flush()
    flush()
    tally, width = Tally(*(field.get() for field in total)), lanes()
    while width := width // 2:
        halves = ([shuffle(field, range(first, first + width)) for field in tally] for first in (0, width))
        tally = Tally(*next(halves)).merged(Tally(*next(halves)))
    return Tally(*(field[0] for field in tally))


def _plane_gradient_sums(stretches: Iterator[Lines], coefficients: Coefficients, ahead: Value) -> list[Value]:
    totals = [Var(wide(splat(0.0))) for _ in range(2)]
    for line in stretches:
        for start in loop(0, line.x.shape[0], _RUN * lanes()):
            run = line.line(start=start, stop=minimum(start + _RUN * lanes(), line.x.shape[0]))
            partials = [Var(splat(0.0)) for _ in totals]
            for span in run.spans():
                run.prefetch(span.start + ahead)
                _add_gradient(partials, run, span, coefficients)
            _assign(totals, [total + partial for total, partial in zip(totals, partials, strict=True)])
    return [across(Value.__add__, total.get()) for total in totals]


def columns(
    tasks: Iterable[Value],
    lengths: Array | None,
    mask: Array | None,
    sums: Array | None,
    counts: Array | None,
    parts: Value,
    folds: Value,
    *,
    formula: Formula,
    phase: str,
    **arrays: Any,
) -> None:
    """Tensors are (outer, groups, middle, width). A task is one part of a tile's rows: each lane has its own channel.

    Folded rows make one tile, and there is one group.
    """
    lines, channels = _split(formula, mask, arrays)
    outer, groups, middle, width = lines.x.shape
    tiles, is_coupled = ceil_div(width, TILE), formula.is_coupled and phase == APPLY
    table = stack((5 if is_coupled else 3, TILE))

    def coefficients_at(span: Span) -> Coefficients:
        return Coefficients(*(table[row, Span(span.start)] for row in range(table.shape[0])))

    for task in tasks:
        order = parts * groups * tiles - 1 - task if phase == GATHER else task
        part, group, tile = unravel(order, (parts, groups, tiles))
        left, right = tile * TILE, minimum((tile + 1) * TILE, width)
        first_channel, distinct = group * width + left, (right - left) // folds
        if phase == APPLY or lines.is_backward:
            for span in spans(distinct):
                channel = span + first_channel
                found = Coefficients.of(channels.saved, channel)
                if is_coupled and sums is not None:
                    found = found.coupled(channels.saved, channel, sums[0, 0, channel], sums[0, 1, channel])
                for fold in loop(folds):
                    for row in range(table.shape[0]):
                        table[row, span + fold * distinct] = found[row]

        def row_at(index: Value, row: Value) -> Lines:
            return lines.line(index, group, row, start=left, stop=right)  # noqa: B023

        gathered = _ColumnTallies(right - left, lines.is_backward) if phase == GATHER else None
        for index, start, padding, stop in runs(part, parts, outer, middle, lengths):
            if gathered is None:
                for row in loop(start, padding):
                    line = row_at(index, row)
                    for span in line.spans():
                        line.prefetch(span.start + _ahead(lines), ("x", "dy", "residual"))
                        line.write(span, coefficients_at(span))
            else:
                for first in loop(start, padding, _ROWS):
                    last, top = minimum(first + _ROWS, padding), row_at(index, first)
                    ahead = maximum(_ROWS * lines.x.strides[2], _ahead(lines))
                    for span in top.spans():
                        block = (row_at(index, row) for row in loop(first, last))
                        if lines.is_backward:
                            gathered.add_gradients(span, block, coefficients_at(span), ahead)
                        else:
                            gathered.add_values(span, block, top.x[span], last - first, ahead)
                    gathered.count += last - first
            if lengths is not None and (phase == APPLY or (lines.is_backward and not formula.is_coupled)):
                for row in loop(padding, stop):
                    row_at(index, row).clear()
        if gathered is not None:
            for fold in loop(folds):
                for span in spans(distinct):
                    tally = gathered.at(span + fold * distinct)
                    _publish(sums, counts, part * folds + fold, span + first_channel, tally)


class _ColumnTallies:
    """A tally for each column of a tile. A block of rows is added one strip at a time, in registers."""

    def __init__(self, width: Value, is_backward: bool) -> None:
        self.count = Var(0)
        self._fields = stack((2 if is_backward else 3, TILE), float64).wide()
        for start in loop(0, width, lanes()):
            self._store(Span(start), [0.0] * 3)

    def at(self, span: Span) -> Any:
        fields = [self._fields[row, span] for row in range(self._fields.shape[0])]
        return fields if len(fields) == 2 else Tally(*fields, wide(self.count))  # type: ignore[call-arg]

    def add_values(self, span: Span, block: Iterator[Lines], first: Value, rows: Value, ahead: Value) -> None:
        old = self.at(Span(span.start))
        pivot, total, products = where(self.count == 0, first, real(old.pivot)), Var(splat(0.0)), Var(splat(0.0))
        for line in block:
            line.prefetch(span.start + ahead)
            gap = line.x[span] - pivot
            total += gap
            products.set(fma(gap, gap, products))
        self._store(span, Tally(old.sum + total, old.products + products, wide(pivot), old.count + rows).centred())

    def add_gradients(self, span: Span, block: Iterator[Lines], coefficients: Coefficients, ahead: Value) -> None:
        partials = [Var(splat(0.0)) for _ in range(2)]
        for line in block:
            line.prefetch(span.start + ahead)
            _add_gradient(partials, line, span, coefficients)
        self._store(span, [old + new for old, new in zip(self.at(Span(span.start)), partials, strict=True)])

    def _store(self, span: Span, fields: Sequence[Any]) -> None:
        for row in range(self._fields.shape[0]):
            self._fields[row, Span(span.start)] = fields[row]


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
        for within in spans(minimum(size - task * TILE, TILE)):
            channel = within + task * TILE
            if sums is None:
                channels.settle_given(channel)
                continue
            total, count = [Var(wide(splat(0.0))) for _ in range(2 if counts is None else 4)], Var(0)
            for source in loop(sums.shape[0]):
                part = [sums.wide()[source, row, channel] for row in range(2 if counts is None else 3)]
                if counts is None:
                    _assign(total, [total[0] + part[0], total[1] + part[1]])
                else:
                    _assign(total, Tally(*total).merged(Tally(part[0], part[1], part[2], wide(counts[source, 0]))))
                    count += counts[source, 0]
            if pooled is not None:
                _publish(pooled, pooled_counts, 0, channel, total if counts is None else [*total[:3], count])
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


def _split(formula: Formula, mask: Array | None, arrays: dict[str, Any]) -> tuple[Lines, Channels]:
    tensors = {name: arrays.pop(name) for name in TENSORS if name in arrays}
    return Lines(formula, tensors, mask), Channels(**arrays)


def _ahead(lines: Lines) -> int:
    return _PREFETCH_BYTES // lines.x.dtype.itemsize


def _add_gradient(partials: list[Var], line: Lines, span: Span, coefficients: Coefficients) -> None:
    """Where dx does not wait for the sums, it is written in the same pass."""
    dz, centred = line.gradient(span, coefficients)
    _assign(partials, [partials[0] + dz, fma(dz, centred, partials[1])])
    if not line.formula.is_coupled:
        line.write_gradients(span, coefficients, dz, centred)


def _publish(sums: Any, counts: Array | None, source: Any, channel: Any, fields: Sequence[Value]) -> None:
    for row, field in enumerate(fields[:3]):
        sums[source, row, channel] = field
    if counts is not None:
        with when((channel.start if isinstance(channel, Span) else channel) == 0):
            counts[source, 0] = fields[3]


def _assign(variables: Sequence[Var], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
