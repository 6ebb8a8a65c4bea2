"""The end of every forward kernel: from a row's sums to its results. gpu/results.cl is the counterpart."""

import math
from operator import add
from typing import NamedTuple

from eaves.ops.loss.cpu.formula import Loss, Origin
from eaves.ops.loss.cpu.partial import Sums, TargetEntry
from eaves.ops.loss.problem import Statistics
from eaves.runtime.cpu.simd import Array, Span, Value, Var, across, log1p, real, splat, where


class Outputs(NamedTuple):
    """A kernel writes `partials` if those are given, and otherwise the others. The last axis of each counts rows."""

    y: Array | None = None
    entropy: Array | None = None
    statistics: Array | None = None
    partials: Array | None = None

    def at(self, *plane: Value) -> "Outputs":
        return Outputs(*(array and array.at(*plane) for array in self))

    def write_partial(self, part: Value | int, rows: Span | Value, sums: Sums, entry: TargetEntry) -> None:
        assert self.partials is not None
        for field, value in enumerate((*sums, *entry)):
            self.partials[part, field, rows] = value


class Finisher:
    """Finishes the rows of one task, a vector of them at a time, and keeps the total of their losses."""

    def __init__(self, outputs: Outputs, loss: Loss, fields: int) -> None:
        self.outputs, self.loss, self.fields = outputs, loss, fields
        self.total_loss, self.total_weight = Var(splat(0.0)), Var(splat(0.0))

    def write(self, part: Value | int, rows: Span, is_ignored: Value, sums: Sums, entry: TargetEntry) -> None:
        y, entropy, saved, partials = self.outputs
        if partials is not None:
            return self.outputs.write_partial(part, rows, sums, entry)
        weight = entry.weight if self.loss.formula.weighted else 1.0
        loss, statistics = _finish(sums, entry, weight, self.loss)
        self.total_loss += rows.where(where(is_ignored, 0.0, loss))
        self.total_weight += rows.where(where(is_ignored, 0.0, weight))
        if y is not None:
            y[rows] = where(is_ignored, 0.0, self.loss.scalars.sign * loss)
        if entropy is not None:
            entropy[rows] = where(is_ignored, 0.0, statistics.extra)
        if saved is not None:
            for field, value in enumerate(statistics[: self.fields]):
                saved[field, rows] = where(is_ignored, 0.0, value)
        return None

    def write_total(self, pairs: Array | None, task: Value) -> None:
        if pairs is not None:
            pairs[0, task], pairs[1, task] = across(add, self.total_loss), across(add, self.total_weight)


def _finish(sums: Sums, entry: TargetEntry, weight: Value | float, loss: Loss) -> tuple[Value, Statistics]:
    formula, scalars, origin = loss.formula, loss.scalars, Origin(sums.maximum, loss)
    log_sum = where(entry.hits == 1, log1p(sums.excess), math.nan)
    mass, extra = scalars.confidence * weight, real(0)
    value = mass * (log_sum - origin.gap(entry.x))
    if formula.smooths:
        extra = scalars.label_smoothing / entry.classes
        value = where(scalars.confidence == 0, 0.0, value) + extra * (sums.weight_sum * log_sum + sums.depth)
        mass += extra * sums.weight_sum
    if formula.entropy:
        extra = log_sum + sums.depth / (1 + sums.excess)
    # z is odd in x, so it can be measured down from 0.
    below = Origin(real(0), loss).gap(-abs(origin.shift))
    lse = where(scalars.z_loss == 0, 0.0, where(origin.shift < 0, below, -below) + log_sum)
    value, mass = value + scalars.z_loss * lse * lse, mass + 2 * scalars.z_loss * lse
    return value, Statistics(sums.maximum, log_sum, mass, extra)
