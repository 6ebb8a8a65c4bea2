"""The arithmetic of softmax on the CPU, which every kernel shares. gpu/formula.cl is its counterpart.

A row is summarised by its `shift` (the maximum, where the formula subtracts it) and its `total`. In backward, x is the
forward result.
"""

from dataclasses import dataclass
from operator import add

from eaves.ops.common.exp_sum import ExpSum, Fold
from eaves.ops.softmax.problem import Formula
from eaves.runtime.cpu.simd import Array, Span, Value, Var, exp, fma, log1p, when, where


@dataclass(frozen=True)
class Softmax:
    """The formula with its run-time options, and the last pass over a row."""

    formula: Formula
    empty_scale: Value
    scale: Value
    out_scale: Value
    accumulate: Value

    def scaled(self, value: Value) -> Value:
        """Forward scales after it has subtracted the maximum, so that large logits keep their digits."""
        return value * self.scale if self.formula.scales else value

    def normaliser(self, total: Value) -> Value:
        if self.formula.backward:
            return total
        # An infinite total, which only the fast algorithm meets, must spoil the whole row.
        return log1p(total) if self.formula.log else where(total == 0, self.empty_scale, 1 / total + (total - total))

    def write(
        self,
        out: Array,
        span: Span,
        x: Value,
        dy: Value,
        shift: Value,
        normaliser: Value,
        *,
        is_exponential: bool = False,
    ) -> None:
        """With `is_exponential`, `x` is what `Total.add_terms` returned."""
        formula = self.formula
        if formula.backward:
            result = self.scaled(fma(exp(x), -normaliser, dy) if formula.log else x * (dy - normaliser))
        elif formula.log:
            result = self.scaled(x - shift) - normaliser
        else:
            power = x if is_exponential else exp(self.scaled(x - shift), nonpositive=formula.subtracts_max)
            result = power * normaliser
        if formula.blends:
            result = Var(result * self.out_scale)
            with when(self.accumulate != 0):
                result += self.accumulate * out[span]
        out[span] = result


class Total(ExpSum):
    """The running total of a row. Only log-softmax counts ties, and its total is the sum's excess over 1."""

    def __init__(self, softmax: Softmax, *, wide: bool = False) -> None:
        super().__init__(wide=wide)
        self.formula, self.scaled = softmax.formula, softmax.scaled
        self.counts_ties = self.formula.log and not self.formula.backward

    def add_terms(self, x: Value, dy: Value, shift: Value) -> Value:
        """Add one vector's terms, and return what `Softmax.write` can take with `is_exponential`."""
        if self.formula.backward:
            self.sum += dy if self.formula.log else dy * x
        elif self.counts_ties:
            self.add(self.scaled(x - shift))
        else:
            x = exp(self.scaled(x - shift), nonpositive=self.formula.subtracts_max)
            self.sum += x
        return x

    def add_summaries(self, maxima: Value, totals: Value, shift: Value) -> None:
        """Add one part of the row in each lane."""
        gaps = self.scaled(maxima - shift)
        if self.counts_ties:
            self.add(gaps, totals)
        else:
            self.sum += totals * exp(gaps) if self.formula.subtracts_max else totals

    def value(self, fold: Fold) -> Value:
        return self.excess(fold) if self.counts_ties else fold(add, self.sum.get())
