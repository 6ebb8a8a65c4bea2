"""How far a logit lies below its row's maximum, and which class is a row's target. gpu/formula.cl explains the method.

Every value here may be a scalar for one row, or a vector with a row or a part of one in each lane.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.ops.common.exp_sum import shift_below
from eaves.ops.loss.problem import Formula, Scalars
from eaves.runtime.cpu.simd import Array, Span, Value, exp, expm1, fma, maximum, minimum, where
from eaves.runtime.dtypes import int32

LOWEST_GAP = -2000.0


class Sizes(NamedTuple):
    """The integers that every kernel takes."""

    offset: Any
    ignore_index: Any
    parts: Any
    part_length: Any
    """A long row is cut into parts of this many classes."""
    tile_rows: Any
    """How many neighbouring rows a task takes, where each has a lane."""


@dataclass(frozen=True, eq=False)
class Loss:
    """The options of a kernel: those that are compiled in, and those that it takes at run time."""

    formula: Formula
    scalars: Scalars


class Origin:
    """The point from which the logits of a row are measured."""

    def __init__(self, row_max: Value, loss: Loss) -> None:
        self.is_capped, self.scalars, self.shift = loss.formula.capped, loss.scalars, shift_below(row_max)
        if self.is_capped:
            self.shift = minimum(self.shift, self.scalars.saturation)
            power = exp(-abs(self.shift * self.scalars.rate), nonpositive=True)
            larger = 1 / (1 + power)
            self.rising = where(self.shift < 0, power * larger, larger)
            self.falling = where(self.shift < 0, larger, power * larger)
            self.height = 2 * self.scalars.softcap * self.rising * self.falling

    def gap(self, x: Value) -> Value:
        """z less the origin's z."""
        if not self.is_capped:
            return (x - self.shift) * self.scalars.scale
        d, power, reciprocal = self._capped(x)
        return where(x > -math.inf, self.height * reciprocal * expm1(d, power), x)

    def times_slope(self, x: Value, dz: Value) -> Value:
        """`dz` times the derivative of z by `scale * x`. LLVM computes once what this shares with `gap`."""
        if not self.is_capped:
            return dz
        _, power, reciprocal = self._capped(x)
        return dz * (4 * (self.falling * reciprocal) * (self.rising * power * reciprocal))

    def _capped(self, x: Value) -> tuple[Value, Value, Value]:
        d = (minimum(x, self.scalars.saturation) - self.shift) * self.scalars.rate
        power = exp(d, nonpositive=True)
        return d, power, 1 / fma(self.rising, power, self.falling)


class Target(NamedTuple):
    """The target of a row, as one part of that row sees it."""

    is_ignored: Value
    at: Value
    """The position of the target in this part of the row, in 32 bits, or -1 if the part does not hold it."""

    @staticmethod
    def of(targets: Array, row: Span | Value, sizes: Sizes, start: Any = 0, length: Any = 0) -> "Target":
        """`targets` has one axis. The part has `length` classes from `start`."""
        target = targets.load_integers(row) if isinstance(row, Span) else targets.at(row).load_integers()
        at, is_ignored = target - sizes.offset - start, target == sizes.ignore_index
        return Target(is_ignored, where((at < length) & ~is_ignored, maximum(at, -1), -1).astype(int32))
