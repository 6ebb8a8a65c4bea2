"""An LRN call in canonical form. Forward and backward walk memory alike, so one problem describes both."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from eaves.runtime import checks
from eaves.runtime.view import View

Options = tuple[int, int, float, float, float, str, int]
"""before, after, alpha, beta, k, region and channel_axis."""

ANY_BETA = -1

# The longest window that is unrolled in one kernel, by the number of its axes.
_LONGEST_SMALL = (1, 15, 9, 5)


@dataclass(frozen=True)
class Window:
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
        return Window(self.axes, self.after, self.before)

    def within(self, length: int) -> "Window":
        """Cut back to the window that just covers an axis of this length."""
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
    before, after, alpha, beta, k, region, channel_axis = options
    if ndim == 0:
        raise ValueError("x must have at least one dimension, not be a scalar")
    axes = checks.axes("channel_axis", (channel_axis,), ndim)
    if region == "within":
        axes = tuple(axis for axis in range(1, ndim) if axis != axes[0])
        if not 1 <= len(axes) <= 3:
            raise ValueError(
                f'with region="within", x must have one to three spatial axes beside axis 0 and '
                f"channel_axis={channel_axis}, not {len(axes)}"
            )
    window = Window(axes, before, after)
    return window, Formula(alpha / window.size ** len(axes), beta, k)


@dataclass(frozen=True)
class Problem:
    """The axes run from slowest to fastest in `out`."""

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

    def with_views(self, change: Callable[[View], View]) -> "Problem":
        x, dy, out, scale = self.x, self.dy, self.out, self.scale
        return replace(self, x=change(x), dy=dy and change(dy), out=change(out), scale=scale and change(scale))
