"""The arithmetic of softmax on the CPU, apart from any order of walking memory. formula.cl is its twin.

A row is summed up by its `shift` (the maximum, where the formula subtracts it) and its `total`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from eaves.ops.softmax.problem import Formula
from eaves.runtime.cpu.simd import Array, Span, Value, Var, exp, fma, log1p, splat, when, where
from eaves.runtime.dtypes import float64

Fold = Callable[[Callable[[Value, Value], Value], Value], Value]
"""Reduces a vector over the lanes that belong to one row."""


def shift_of(peak: Value) -> Value:
    """Subtracting -inf from itself would make NaN of a part that holds nothing else."""
    return where(peak == -math.inf, 0.0, peak)


class Tally:
    """A running total. For log-softmax it leaves out the maximum's own term of 1, whose digits log1p then keeps."""

    def __init__(self, formula: Formula, *, wide: bool = False) -> None:
        zeros = splat(0.0).astype(float64) if wide else splat(0.0)
        self.formula = formula
        self.counts_ties = formula.log and not formula.backward
        self.sum, self.ties = Var(zeros), Var(zeros)

    def add(self, x: Value, dy: Value, shift: Value) -> Value:
        """Add one vector's terms. Returns what `Output.write` can take with `is_power`."""
        if self.formula.backward:
            self.sum += dy if self.formula.log else dy * x
        elif self.counts_ties:
            self._add_part(x - shift, splat(0.0), None)
        else:
            x = exp(x - shift, nonpositive=self.formula.subtracts_peak)
            self.sum += x
        return x

    def add_summaries(self, peak: Value, total: Value, shift: Value) -> None:
        if self.counts_ties:
            self._add_part(peak - shift, total, total + 1)
        else:
            self.sum += total * exp(peak - shift) if self.formula.subtracts_peak else total

    def add_tally(self, other: "Tally") -> None:
        self.sum += other.sum
        self.ties += other.ties

    def total(self, fold: Fold) -> Value:
        return (
            fold(add, self.sum.get()) + (fold(add, self.ties.get()) - 1)
            if self.counts_ties
            else fold(add, self.sum.get())
        )

    def _add_part(self, gap: Value, rest: Value, weight: Value | None) -> None:
        # As a square inside the addition, a term below the normal range still counts.
        root, is_peak = exp(gap * 0.5, nonpositive=True), gap == 0
        at_peak = self.sum if weight is None else self.sum + rest
        self.sum.set(where(is_peak, at_peak, fma(root, root if weight is None else root * weight, self.sum)))
        self.ties.set(where(is_peak, self.ties + 1, self.ties))


@dataclass(frozen=True)
class Output:
    """The last pass over a row."""

    formula: Formula
    empty_scale: Value
    out_scale: Value
    accumulate: Value

    def normaliser(self, total: Value) -> Value:
        if self.formula.backward:
            return total
        # An infinite total, which only the fast algorithm meets, must spoil the whole row.
        return log1p(total) if self.formula.log else where(total == 0, self.empty_scale, 1 / total + (total - total))

    def write(
        self, out: Array, span: Span, x: Value, dy: Value, shift: Value, normaliser: Value, *, is_power: bool = False
    ) -> None:
        """With `is_power`, `x` is what `Tally.add` returned."""
        formula = self.formula
        if formula.backward:
            result = fma(exp(x), -normaliser, dy) if formula.log else x * (dy - normaliser)
        elif formula.log:
            result = x - shift - normaliser
        else:
            result = (x if is_power else exp(x - shift, nonpositive=formula.subtracts_peak)) * normaliser
        if formula.blends:
            result = Var(result * self.out_scale)
            with when(self.accumulate != 0):
                result += self.accumulate * out[span]
        out[span] = result
