"""The CPU kernel for tensors whose neighbours in memory belong to neighbouring channels, as in NHWC."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eaves.ops.batch_norm.cpu_formula import Coefficients, Tally, publish, wide
from eaves.ops.batch_norm.cpu_lines import GATHER, Formula, Lines, runs
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    ceil_div,
    fma,
    lanes,
    loop,
    maximum,
    minimum,
    real,
    spans,
    splat,
    stack,
    unravel,
    where,
)
from eaves.runtime.dtypes import float64

TILE = 1024
"""The most columns in a task."""

_BLOCK_ROWS = 16
"""How many values are added up in the compute type, and about one pivot."""
_BACKWARD_BLOCK_ROWS = 4
"""With two inputs, more rows at a time disturb the processor's own prefetching."""
_PREFETCH_BYTES = 2048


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
    """Tensors are (outer, groups, middle, width). A task is one part of a tile's rows.

    Rows that are several `folds` side by side make one tile, and there is one group.
    """
    lines, others = Lines.among(arrays, formula, mask)
    _, groups, _, width = lines.x.shape
    tiles = ceil_div(width, TILE)
    for task in tasks:
        order = parts * groups * tiles - 1 - task if phase == GATHER else task
        index, group, tile = unravel(order, (parts, groups, tiles))
        left, right = tile * TILE, minimum((tile + 1) * TILE, width)
        part = _Part(lines, lengths, index, parts, group, left, right)
        first_channel, distinct = group * width + left, (right - left) // folds

        table = None
        if others["saved"] is not None:
            table = _spread(others["saved"], None if phase == GATHER else sums, first_channel, distinct, folds)
        if phase != GATHER:
            for sample, start, stop in part.stretches(clears_padding=True):
                for row in loop(start, stop):
                    line = part.row(sample, row)
                    for span in line.spans():
                        line.write(span, Coefficients(*_read(table, span)))
            continue
        fields, count = _gather(part, table)
        for fold in loop(folds):
            for span in spans(distinct):
                tally = [*_read(fields, span + fold * distinct), count]
                publish(sums, counts, index * folds + fold, span + first_channel, tally)


@dataclass(frozen=True, eq=False)
class _Part:
    lines: Lines
    lengths: Array | None
    index: Value
    parts: Value
    group: Value
    left: Value
    right: Value

    @property
    def block_rows(self) -> int:
        return _BACKWARD_BLOCK_ROWS if self.lines.is_backward else _BLOCK_ROWS

    def row(self, sample: Value, row: Value) -> Lines:
        return self.lines.line(sample, self.group, row, start=self.left, stop=self.right)

    def stretches(self, *, clears_padding: bool) -> Iterator[tuple[Value, Value, Value]]:
        """Each as its sample, its first row, and the row after its last."""
        outer, _, middle, _ = self.lines.x.shape
        for sample, start, padding, stop in runs(self.index, self.parts, outer, middle, self.lengths):
            yield sample, start, padding
            if clears_padding and self.lengths is not None:
                for row in loop(padding, stop):
                    self.row(sample, row).clear()

    def strip(self, sample: Value, first: Value, last: Value, span: Span) -> Iterator[Lines]:
        """The rows of a block, to read one span of each. Meanwhile the next block is fetched in the order of memory."""
        top = self.row(sample, first)
        rows = self.block_rows
        ahead = maximum(rows * self.lines.x.strides[2], _PREFETCH_BYTES // top.x.dtype.itemsize) + span.start * rows
        for row in loop(first, last):
            top.prefetch(ahead + (row - first) * lanes())
            yield self.row(sample, row)


def _spread(saved: Array, sums: Array | None, first_channel: Value, distinct: Value, folds: Value) -> Array:
    """The coefficients of each column of a tile."""
    table = stack((3 if sums is None else 5, TILE))
    for span in spans(distinct):
        channel = span + first_channel
        coefficients = Coefficients.of(saved, channel)
        if sums is not None:
            coefficients = coefficients.coupled(saved, channel, sums[0, 0, channel], sums[0, 1, channel])
        for fold in loop(folds):
            _write(table, span + fold * distinct, coefficients)
    return table


def _gather(part: _Part, table: Array | None) -> tuple[Array, Value]:
    """Each column's tally, and their common count. A block of rows is added one strip at a time, in registers."""
    is_backward, is_coupled = part.lines.is_backward, part.lines.formula.is_coupled
    fields, count = stack((2 if is_backward else 3, TILE), float64).wide(), Var(0)
    for span in spans(part.right - part.left):
        _write(fields, span, [0.0] * 3)
    for sample, start, stop in part.stretches(clears_padding=is_backward and not is_coupled):
        for first in loop(start, stop, part.block_rows):
            last, top = minimum(first + part.block_rows, stop), part.row(sample, first)
            for span in top.spans():
                old, partials = _read(fields, span), [Var(splat(0.0)) for _ in range(2)]
                if is_backward:
                    coefficients = Coefficients(*_read(table, span))
                    for line in part.strip(sample, first, last, span):
                        line.add_gradient(partials, span, coefficients)
                    _write(fields, span, [old[0] + partials[0], old[1] + partials[1]])
                    continue
                tally = Tally._make([*old, wide(count)])
                pivot = where(count == 0, top.x[span], real(tally.pivot))
                for line in part.strip(sample, first, last, span):
                    gap = line.x[span] - pivot
                    partials[0] += gap
                    partials[1].set(fma(gap, gap, partials[1]))
                _write(fields, span, tally.extended(partials[0], partials[1], pivot, last - first))
            count += last - first
    return fields, count


def _read(table: Any, span: Span) -> list[Value]:
    return [table[row, span] for row in range(table.shape[0])]


def _write(table: Array, span: Span, values: Sequence[Any]) -> None:
    for row in range(table.shape[0]):
        table[row, span] = values[row]
