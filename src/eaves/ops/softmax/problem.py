"""A softmax call in canonical form: its options, its formula, and its arrays as rows.

Forward and backward go through memory alike, so one problem describes both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from eaves.runtime import checks
from eaves.runtime.view import View, merge_axes


class Options(NamedTuple):
    """The checked options of a call. They travel as one value from the public function to the problem."""

    axes: tuple[int, ...] | None
    """The axes that run along a row, or None for all."""
    log: bool = False
    fast: bool = False
    """Whether the row's maximum is left out of the formula."""
    zero_masked_rows: bool = False
    scale: float = 1.0

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes, counted from the front. As in PyTorch, a scalar answers to axis 0 and -1."""
        counted = tuple(range(ndim)) if self.axes is None else checks.axes("axis", tuple(self.axes), max(ndim, 1))
        return counted if ndim else ()


@dataclass(frozen=True)
class Formula:
    """The options that are compiled into a kernel. On a GPU, each field is a macro in capitals."""

    backward: bool
    log: bool
    subtracts_max: bool
    blends: bool
    scales: bool

    @property
    def reuses_exponentials(self) -> bool:
        """Whether the last pass needs the very exponentials that the total did."""
        return not (self.log or self.backward)


@dataclass(frozen=True)
class Problem:
    """Each view has `outer` axes that count rows, and then the axes that run along one row."""

    x: View
    """In backward, this is the forward result."""
    dy: View | None
    out: View
    outer: int
    options: Options
    blend: tuple[float, float]
    """The factors `out_scale` and `accumulate`."""

    @staticmethod
    def of(
        x: View,
        dy: View | None,
        out: View,
        options: Options,
        order: Sequence[int],
        blend: tuple[float, float] = checks.NO_BLEND,
    ) -> "Problem":
        """Merge axes wherever all the views allow. Rows, and the elements of a row, are taken in `order`."""
        axes = options.row_axes(x.ndim)
        groups = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
        (x, merged_dy, out), (outer, _) = merge_axes([x, dy or x, out], *groups)
        return Problem(x, dy and merged_dy, out, outer, options, blend)

    @property
    def formula(self) -> Formula:
        backward, options = self.dy is not None, self.options
        subtracts_max = not (backward or options.fast)
        return Formula(
            backward, options.log, subtracts_max, blends=self.blend != checks.NO_BLEND, scales=options.scale != 1
        )

    @property
    def scalars(self) -> dict[str, float]:
        """The options that kernels take at run time. A row without any mass is multiplied by `empty_scale`."""
        empty_scale = 0.0 if self.options.zero_masked_rows else math.nan
        out_scale, accumulate = self.blend
        return {
            "empty_scale": empty_scale,
            "scale": self.options.scale,
            "out_scale": out_scale,
            "accumulate": accumulate,
        }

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
        """How many axes run along a row."""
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

    def permute(self, axes: list[int]) -> "Problem":
        return replace(self, x=self.x.permute(axes), dy=self.dy and self.dy.permute(axes), out=self.out.permute(axes))
