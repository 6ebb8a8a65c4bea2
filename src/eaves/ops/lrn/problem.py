"""An LRN call in canonical form. Forward and backward move through memory alike, so one problem describes both."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from eaves.runtime import checks
from eaves.runtime.view import View

ANY_BETA = -1
"""What `Formula.quarters` is for a beta that needs the general power."""

_LONGEST_SMALL = {0: 1, 1: 15, 2: 9, 3: 5}
"""The longest window that is unrolled in one kernel, by the number of its axes."""


class Options(NamedTuple):
    """The checked arguments of `lrn` that are not arrays."""

    before: int
    after: int
    alpha: float
    beta: float
    k: float
    region: str
    channel_axis: int


@dataclass(frozen=True)
class Window:
    """Along each of `axes`, it reaches `before` elements back and `after` elements on."""

    axes: tuple[int, ...]
    before: int
    after: int

    @property
    def size(self) -> int:
        return self.before + self.after + 1

    @property
    def is_small(self) -> bool:
        return self.size <= _LONGEST_SMALL[len(self.axes)]

    def mirrored(self) -> "Window":
        """The window over which backward sums its terms."""
        return Window(self.axes, self.after, self.before)

    def within(self, length: int) -> "Window":
        """This window, cut back so that it just covers an axis of this length."""
        return Window(self.axes, min(self.before, length - 1), min(self.after, length - 1))


@dataclass(frozen=True)
class Formula:
    """y = x * (k + weight * the window's sum of squares) ** -beta"""

    weight: float
    beta: float
    k: float

    @property
    def quarters(self) -> int:
        """Beta in quarters, where the power needs no logarithm."""
        return int(4 * self.beta) if self.beta in (0, 0.5, 0.75, 1) else ANY_BETA

    @property
    def scalars(self) -> dict[str, float]:
        """The arguments that every kernel takes."""
        # The high part has 16 bits, so that its product with any float32 exponent is exact.
        mantissa, exponent = math.frexp(self.beta)
        high = math.ldexp(math.trunc(math.ldexp(mantissa, 16)), exponent - 16)
        # A negative scale has whole powers only.
        negative_sign = {0: 1.0, 1: -1.0}.get(self.beta % 2, math.nan)  # type: ignore[call-overload]
        parts = {"beta_high": high, "beta_low": self.beta - high, "negative_sign": negative_sign}
        return {"weight": self.weight, "k": self.k, **parts}


def interpret(options: Options, ndim: int) -> tuple[Window, Formula]:
    """What the options mean for an array with `ndim` dimensions."""
    if ndim == 0:
        raise ValueError("x must have at least one dimension, not be a scalar")
    axes = checks.axes("channel_axis", (options.channel_axis,), ndim)
    if options.region == "within":
        axes = tuple(axis for axis in range(1, ndim) if axis not in axes)
        if not 1 <= len(axes) <= 3:
            raise ValueError(
                f'with region="within", x must have one to three spatial axes beside axis 0 and '
                f"channel_axis={options.channel_axis}, not {len(axes)}"
            )
    window = Window(axes, options.before, options.after)
    return window, Formula(options.alpha / window.size ** len(axes), options.beta, options.k)


@dataclass(frozen=True)
class Problem:
    """Forward if `dy` is None, else backward. Once it is canonical, the axes run from slowest to fastest in `out`."""

    x: View
    dy: View | None
    out: View
    scale: View | None
    window: Window
    formula: Formula

    @property
    def named(self) -> dict[str, View | None]:
        return {"x": self.x, "dy": self.dy, "out": self.out, "scale": self.scale}

    @property
    def views(self) -> list[View]:
        return [view for view in self.named.values() if view is not None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def is_backward(self) -> bool:
        return self.dy is not None

    def with_merged(self, merged: Sequence[View]) -> "Problem":
        """With these in the place of `views`."""
        return self.with_views(lambda view: merged[self.views.index(view)])

    def with_views(self, change: Callable[[View], View]) -> "Problem":
        x, dy, out, scale = self.x, self.dy, self.out, self.scale
        return replace(self, x=change(x), dy=dy and change(dy), out=change(out), scale=scale and change(scale))


class Stage(IntEnum):
    """What a `Pass` makes of its sums. axis_pass.cl has the same values."""

    SUMS = 0
    """This stage writes the sums to `out`, for the pass along the window's next axis."""
    RESULT = 1
    """From `x`, it writes y to `out`, and the scale to `extra` if that is wanted."""
    TERMS = 2
    """From `x` and `dy`, it writes `dy * y / scale` to `out`, and `dy * scale**-beta` to `extra`."""
    GRADIENT = 3
    """From `x`, and the `extra` of TERMS as `dy`, it writes dx to `out`."""


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One pass over memory for a large window. It sums `source`, or its squares, along one axis."""

    stage: Stage
    axis: int
    window: Window
    formula: Formula
    squares: bool
    source: View
    out: View
    x: View | None = None
    dy: View | None = None
    extra: View | None = None

    @property
    def named(self) -> dict[str, View | None]:
        return {"source": self.source, "x": self.x, "dy": self.dy, "out": self.out, "extra": self.extra}
