"""The CPU kernel for tensors whose neighbours in memory belong to neighbouring channels, as in NHWC.

A task is one part of the rows of a tile of columns, in each of a few samples. It reduces each column, and then each
group's columns. A tile is several whole groups, or a piece of one. Very short planes pass for a single row.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.common.cpu.columns import (
    TILE,
    Part,
    between,
    lane_sum,
    merge_columns,
    read_rows,
    reduce_columns,
    wide_zeros,
    write_rows,
)
from eaves.ops.common.cpu.epilogue import GradientSums
from eaves.ops.common.cpu.lines import Formula, Lines
from eaves.ops.common.cpu.moments import assign, wide
from eaves.ops.common.norm import Phase
from eaves.ops.group_norm.cpu.formula import GroupCoefficients, Groups
from eaves.runtime.cpu.simd import (
    Array,
    Value,
    ceil_div,
    local_array,
    loop,
    maximum,
    minimum,
    spans,
    unravel,
)


class Division(NamedTuple):
    """How the tasks divide the tensors."""

    group_width: Any
    band_width: Any
    """A band is the whole groups that one tile has, or the one group that `pieces` tiles share."""
    pieces: Any
    parts: Any
    samples: Any
    """Of one task."""


def columns(
    tasks: Iterable[Value],
    weight: Array,
    bias: Array,
    terms: Array | None,
    division: Division,
    *,
    formula: Formula,
    phase: Phase,
    **arrays: Any,
) -> None:
    """Tensors are (1, samples, rows, width). `terms` is (runs of samples * parts, 2, width)."""
    lines, others = Lines.among(arrays, formula, None)
    groups, (_, samples, _, width) = Groups(**others), lines.x.shape
    shape = ceil_div(samples, division.samples), division.parts, ceil_div(width, division.band_width), division.pieces
    for task in tasks:
        order = math.prod(shape) - 1 - task if phase == Phase.REDUCE else task
        run, index, band, piece = unravel(order, shape)
        left = band * division.band_width + piece * TILE
        right = minimum(minimum(left + TILE, (band + 1) * division.band_width), width)
        own_terms = (
            terms and terms.at(run * division.parts + index).narrow(0, 0, 2).narrow(1, left, right - left).wide()
        )
        if own_terms is not None:
            for span in spans(right - left):
                write_rows(own_terms, span, [0.0, 0.0])

        for sample in loop(run * division.samples, minimum((run + 1) * division.samples, samples)):
            part = Part(lines, None, index, division.parts, sample, left, right)
            tile = _Tile(
                part, groups, division.group_width, *(each.narrow(0, left, right - left) for each in (weight, bias))
            )
            if phase != Phase.APPLY:
                tile.reduce(piece * division.parts + index, own_terms)
            if phase != Phase.REDUCE:
                tile.apply()


@dataclass(frozen=True, eq=False)
class _Tile:
    """A task's share of one sample."""

    part: Part
    groups: Groups
    group_width: Value
    weight: Array
    bias: Array

    def reduce(self, source: Value, terms: Array | None) -> None:
        is_backward = self.part.lines.is_backward
        fields, count = reduce_columns(self.part, self._coefficients(corrected=False) if is_backward else None)
        for group, start, stop in self._groups():
            if is_backward:
                self.groups.record(group, source, self._gradient_sums(fields, group, start, stop, terms))
            else:
                self.groups.record(group, source, merge_columns(fields, wide(count), start, stop))

    def apply(self) -> None:
        table = self._coefficients(corrected=True)
        for outer, start, stop in self.part.stretches(clears_padding=False):
            for row in loop(start, stop):
                line = self.part.row(outer, row)
                for span in line.spans():
                    line.write(span, GroupCoefficients(*read_rows(table, span)))

    def _groups(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each group's number, and the bounds of its columns in the tile."""
        part, width = self.part, self.group_width
        first = part.group * (part.lines.x.shape[3] // width)
        for member in loop(part.left // width, ceil_div(part.right, width)):
            start, stop = maximum(member * width, part.left), minimum((member + 1) * width, part.right)
            yield first + member, start - part.left, stop - part.left

    def _coefficients(self, *, corrected: bool) -> Array:
        """The coefficients of each column."""
        table = local_array((5 if corrected and self.part.lines.is_backward else 3, TILE))
        for group, start, stop in self._groups():
            shared = self.groups.read(group, corrected=corrected)
            for span in between(start, stop):
                write_rows(table, span, shared.coefficients(self.weight[span], self.bias[span]))
        return table

    def _gradient_sums(
        self, fields: Array, group: Value, start: Value, stop: Value, terms: Array | None
    ) -> GradientSums:
        total, inverse_deviation = GradientSums(wide_zeros(), wide_zeros()), self.groups.read(group).inverse_deviation
        for span in between(start, stop):
            sums, weight = GradientSums(*read_rows(fields, span)), self.weight[span]
            assign(total, total.merged(GradientSums(sums.dz * weight, sums.products * weight)))
            if terms is not None:
                scaled = GradientSums(sums.dz, sums.products * inverse_deviation)
                write_rows(terms, span, GradientSums(*read_rows(terms, span)).merged(scaled))
        return GradientSums(*map(lane_sum, total))
