"""The backward kernels, which are element-wise once a row's statistics are known. See also gpu/gradient.cl."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from eaves.ops.loss.cpu.formula import LOWEST_GAP, Loss, Origin, Sizes, Target
from eaves.ops.loss.cpu.tiles import Tile
from eaves.ops.loss.problem import Formula, Scalars, Statistics
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    branches,
    exp,
    fma,
    interleaved,
    iota,
    lanes,
    loop,
    maximum,
    root_of_exp,
    spans,
    where,
)
from eaves.runtime.dtypes import int32

_PREFETCH_BYTES = 2048


class Inputs(NamedTuple):
    """The arrays with a few numbers for each row, and the one divisor of a reduction."""

    statistics: Array
    dy: Array
    dentropy: Array | None
    divisor: Array | None


class Gradient:
    """The gradient of one row, or of a row in each lane."""

    def __init__(self, inputs: Inputs, plane: list[Value], rows: Span | Value, loss: Loss, fields: int) -> None:
        self.formula, scalars = loss.formula, loss.scalars
        saved = Statistics(*(inputs.statistics[*plane, field, rows] for field in range(fields)))
        factor = scalars.sign * scalars.scale * inputs.dy[*plane, rows]
        factor = factor if inputs.divisor is None else factor / inputs.divisor[0]
        reciprocal = exp(-saved.log_sum)
        self.origin, self.level = Origin(saved.maximum, loss), factor * saved.mass * reciprocal
        if inputs.dentropy is not None:
            self.tilt = -scalars.scale * inputs.dentropy[*plane, rows] * reciprocal
            self.level += self.tilt * (saved.extra - saved.log_sum)
        self.hit, self.spread = factor * scalars.confidence, factor * saved.extra
        self.masked = saved.log_sum - saved.log_sum

    def at(self, x: Value, is_target: Value, weight: Value) -> Value:
        gap = self.origin.gap(x)
        root = root_of_exp(gap)
        level = fma(self.tilt, maximum(gap, LOWEST_GAP), self.level) if self.formula.entropy else self.level
        label = where(is_target, self.hit * weight, 0.0)
        label = fma(self.spread, weight, label) if self.formula.smooths else label
        return where(x == -math.inf, self.masked, self.origin.times_slope(x, fma(level * root, root, -label)))


def rows_backward(
    tasks: Iterable[Value],
    x: Array,
    dx: Array,
    target: Array,
    weight: Array | None,
    sizes: Sizes,
    scalars: Scalars,
    *,
    formula: Formula,
    fields: int,
    nontemporal: bool,
    **inputs: Array,
) -> None:
    """A task is one part of one row."""
    for task in tasks:
        tile = Tile.of(task, target, x.shape[-1], sizes)
        own = Target.of(target.at(*tile.plane), tile.first_row, sizes, tile.first_class, tile.classes)
        source, destination = tile.logits(x).at(tile.first_row), tile.logits(dx).at(tile.first_row)
        gradient = Gradient(Inputs(**inputs), tile.plane, tile.first_row, Loss(formula, scalars), fields)
        for is_ignored in branches(own.is_ignored):
            for span in spans(tile.classes, nontemporal=destination if nontemporal else None):
                if is_ignored:
                    destination[span] = 0.0
                else:
                    source.prefetch_vector(span.start + _PREFETCH_BYTES // x.dtype.itemsize)
                    is_target = iota() == (own.at - span.start).astype(int32)
                    destination[span] = gradient.at(source[span], is_target, tile.weight_at(weight, span))


def columns_backward(
    tasks: Iterable[Value],
    x: Array,
    dx: Array,
    target: Array,
    weight: Array | None,
    sizes: Sizes,
    scalars: Scalars,
    *,
    formula: Formula,
    fields: int,
    registers: int,
    nontemporal: bool,
    **inputs: Array,
) -> None:
    """A task is a tile, and each lane has a row of its own. A vector is `registers` wide."""
    with interleaved(registers):
        for task in tasks:
            tile = Tile.of(task, target, x.shape[-2], sizes)
            source, destination = tile.columns(x), tile.columns(dx)
            for span in (each + tile.first_row for each in spans(tile.rows)):
                own = Target.of(target.at(*tile.plane), span, sizes, tile.first_class, tile.classes)
                gradient = Gradient(Inputs(**inputs), tile.plane, span, Loss(formula, scalars), fields)
                for index in loop(tile.classes):
                    source.at(index).prefetch_vector(span.start + 2 * lanes())
                    is_target = own.at == index.astype(int32)
                    values = gradient.at(source[index, span], is_target, tile.weight_at(weight, index))
                    line = destination.at(index)
                    line[Span(span.start, span.mask, line if nontemporal else None)] = where(
                        own.is_ignored, 0.0, values
                    )
