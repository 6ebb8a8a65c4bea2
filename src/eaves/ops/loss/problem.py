"""A loss in canonical form: its options, its formula, and its arrays as rows of classes.

Cross entropy and the log-probability are one problem, since the second is the first without options, negated.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaves.runtime import checks
from eaves.runtime.view import Shape, View, contiguous_strides, memory_order, merge_axes

SATURATION = 20.0
"""From here on, tanh is 1 even in float64."""


class Options(NamedTuple):
    """The checked options of a call. They travel as one value from the public function to the problem."""

    axis: int | None
    ignore_index: int
    scale: float
    softcap: float | None
    reduction: str = "none"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    is_log_prob: bool = False
    returns_entropy: bool = False
    offset: int = 0
    """The class of the first element of a row, where x is one shard of the logits."""

    def class_axis(self, ndim: int) -> int:
        """The axis of the classes, counted from the front."""
        if ndim == 0:
            raise ValueError("x must have an axis of classes, not be a scalar")
        if self.axis is None and ndim > 2:
            raise ValueError(
                f"axis must be given for an x with {ndim} axes: 1 as in PyTorch, or -1 as in a language model"
            )
        (axis,) = checks.axes("axis", (-1 if self.axis is None else self.axis,), ndim)
        return axis

    def target_name(self) -> str:
        return "index" if self.is_log_prob else "target"

    def statistics_fields(self, is_weighted: bool) -> int:
        """How many of the fields of `Statistics` backward needs."""
        return 4 if is_weighted or self.label_smoothing or self.z_loss or self.returns_entropy else 2

    def statistics_size(self, rows: int, is_weighted: bool) -> int:
        """The saved array holds one field of all rows after another, and last the divisor of a reduction."""
        return self.statistics_fields(is_weighted) * rows + (0 if self.reduction == "none" else 1)


class Statistics(NamedTuple):
    """What forward saves of each row. The last two are saved only where an option needs them."""

    maximum: Any
    """The largest element of the row of x."""
    log_sum: Any
    """The logarithm of the sum of `exp(z - max(z))`. It is NaN where the target is no class."""
    mass: Any = 1.0
    """The factor of the probabilities in the loss's gradient."""
    extra: Any = 0.0
    """The entropy, or under label smoothing each class's share of the target."""


PARTIAL_FIELDS = 8
"""How many numbers describe a part of a row: see `Partial` in gpu/partial.cl."""
MAXIMUM, EXCESS, HITS = 0, 1, 6
"""The positions of three of those numbers."""


@dataclass(frozen=True)
class Formula:
    """The options that are compiled into a kernel. On a GPU, each field is a macro in capitals."""

    capped: bool
    weighted: bool
    smooths: bool
    entropy: bool
    reduces: bool


class Scalars(NamedTuple):
    """The options that kernels take at run time."""

    scale: Any
    softcap: Any
    rate: Any
    """Under a soft cap, `z = softcap * tanh(rate * x / 2)`."""
    saturation: Any
    """The x at which z has reached the cap."""
    confidence: Any
    """One less the label smoothing."""
    label_smoothing: Any
    z_loss: Any
    sign: Any
    """The sign of the result: 1 for a loss, and -1 for a log-probability."""


class Results(NamedTuple):
    """The contiguous arrays that forward writes."""

    y: View
    entropy: View | None
    statistics: View | None


@dataclass(frozen=True)
class Problem:
    """The axes that count rows are merged, and in the order of x's memory. x and dx have the classes after those."""

    x: View
    target: View
    weight: View | None
    options: Options
    result_strides: Shape
    """Along the same axes, those of an array with one number for each row. Its order does not depend on x's."""
    dx: View | None = None
    dy: View | None = None
    dentropy: View | None = None

    @staticmethod
    def of(x: View, target: View, weight: View | None, options: Options, **gradients: View | None) -> "Problem":
        """Merge axes wherever all the views allow. `gradients` are dx, dy and dentropy. A reduced dy has no axes."""
        axis = options.class_axis(x.ndim)

        def along_rows(view: View) -> View:
            strides = view.strides or (0,) * target.ndim
            return view.with_axes(x.shape, (*strides[:axis], 0, *strides[axis:]))

        whole = {"x": x, "dx": gradients.pop("dx", None)}
        per_row = {"target": target, "result": target.with_axes(target.shape, contiguous_strides(target.shape))}
        views = {name: view for name, view in whole.items() if view}
        views |= {name: along_rows(view) for name, view in (per_row | gradients).items() if view}
        rows = [each for each in memory_order(x.shape, x.strides) if each != axis]
        merged, _ = merge_axes(list(views.values()), rows, [axis])
        found = {name: view if name in whole else view.select(-1, 0) for name, view in zip(views, merged, strict=True)}
        return Problem(weight=weight, options=options, result_strides=found.pop("result").strides, **found)

    @property
    def formula(self) -> Formula:
        options = self.options
        return Formula(
            capped=options.softcap is not None,
            weighted=self.weight is not None,
            smooths=options.label_smoothing != 0,
            entropy=options.returns_entropy if self.dx is None else self.dentropy is not None,
            reduces=options.reduction != "none",
        )

    @property
    def scalars(self) -> Scalars:
        options, softcap = self.options, self.options.softcap or 1.0
        return Scalars(
            scale=options.scale,
            softcap=softcap,
            rate=2 * options.scale / softcap,
            saturation=SATURATION * softcap / options.scale,
            confidence=1 - options.label_smoothing,
            label_smoothing=options.label_smoothing,
            z_loss=options.z_loss,
            sign=-1.0 if options.is_log_prob else 1.0,
        )

    @property
    def fields(self) -> int:
        return self.options.statistics_fields(self.weight is not None)

    @property
    def views(self) -> list[View]:
        """The views that have an axis of classes: x, and in backward dx."""
        return [self.x] if self.dx is None else [self.x, self.dx]

    @property
    def rows(self) -> int:
        return math.prod(self.target.shape)

    @property
    def classes(self) -> int:
        return self.x.shape[-1]

    @property
    def has_unit_rows(self) -> bool:
        """Whether each row is one gapless run."""
        return all(view.strides[-1] == 1 for view in self.views)

    @property
    def is_columns(self) -> bool:
        """Whether neighbours in memory belong to neighbouring rows, as with the channel axis of NCHW."""
        return self.rows > 1 and 0 < abs(self.x.strides[-2]) < abs(self.x.strides[-1])

    def divisor(self, statistics: View | None) -> View | None:
        """Where the saved array holds the divisor of a reduction."""
        return statistics.narrow(0, statistics.size - 1, 1) if statistics and self.formula.reduces else None
