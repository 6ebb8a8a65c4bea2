"""A softmax call in canonical form. Forward and backward walk memory alike, so one problem describes both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from eaves.runtime.checks import NO_BLEND
from eaves.runtime.view import View, merge_axes


@dataclass(frozen=True)
class Formula:
    """Which function of a row is computed."""

    backward: bool = False
    log: bool = False
    subtracts_peak: bool = False
    blends: bool = False


@dataclass(frozen=True)
class Problem:
    """Each view has `outer` axes that count rows, and then the axes that run along one row."""

    x: View
    """In backward, the forward result."""
    dy: View | None
    out: View
    outer: int
    formula: Formula
    zero_masked_rows: bool = False
    blend: tuple[float, float] = NO_BLEND

    @staticmethod
    def of(views: list[View], axes: Sequence[int], order: Sequence[int], formula: Formula, *options: Any) -> "Problem":
        """From x, dy (in backward) and out, with rows along `axes`. Rows and their elements are taken in `order`."""
        groups = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
        merged, (outer, _) = merge_axes(views, *groups)
        return Problem(merged[0], merged[1] if formula.backward else None, merged[-1], outer, formula, *options)

    @property
    def views(self) -> list[View]:
        return [view for view in (self.x, self.dy, self.out) if view is not None]

    @property
    def rows(self) -> int:
        return math.prod(self.x.shape[: self.outer])

    @property
    def width(self) -> int:
        return math.prod(self.x.shape[self.outer :])

    @property
    def along(self) -> int:
        return self.x.ndim - self.outer

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self.views)

    @property
    def has_unit_rows(self) -> bool:
        """Whether each row is one gapless run in every view."""
        return self.along == 1 and all(view.strides[-1] == 1 for view in self.views)

    @property
    def is_packed(self) -> bool:
        """Whether the rows follow one another without gaps too."""
        return self.has_unit_rows and all(view.is_contiguous for view in self.views)

    @property
    def is_columns(self) -> bool:
        """Whether neighbours in memory belong to neighbouring rows, as with the channel axis of NCHW."""
        return self.along == 1 and self.rows > 1 and abs(self.out.strides[-2]) < abs(self.out.strides[-1])

    @property
    def scalars(self) -> dict[str, float]:
        """The arguments that every kernel takes. A row without any mass is scaled by `empty_scale`."""
        empty_scale = 0.0 if self.zero_masked_rows else math.nan
        return {"empty_scale": empty_scale, "out_scale": self.blend[0], "accumulate": self.blend[1]}

    def permute(self, axes: list[int]) -> "Problem":
        return replace(self, x=self.x.permute(axes), dy=self.dy and self.dy.permute(axes), out=self.out.permute(axes))
