"""Local response normalization and its gradient in float64: the definition that every kernel is judged against."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from eaves.runtime.accuracy import Expected, Floats, as_float64

Size = int | tuple[int, int]


class WithScale(NamedTuple):
    y: Expected
    scale: Expected


@np.errstate(all="ignore")
def lrn(
    x: ArrayLike,
    size: Size = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "across",
    channel_axis: int = 1,
    return_scale: bool = False,
) -> Expected | WithScale:
    x = as_float64(x)
    window = _Window.of(size, region, channel_axis, x.ndim)
    scale = k + alpha / window.volume * window.sum(x**2)
    y = x * scale**-beta
    expected = Expected(y, np.abs(y))
    return WithScale(expected, Expected(scale, np.abs(scale))) if return_scale else expected


@np.errstate(all="ignore")
def lrn_backward(
    dy: ArrayLike,
    x: ArrayLike,
    size: Size = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "across",
    channel_axis: int = 1,
) -> Expected:
    dy, x = as_float64(dy), as_float64(x)
    window = _Window.of(size, region, channel_axis, x.ndim)
    mirrored = window._replace(before=window.after, after=window.before)
    a = alpha / window.volume
    scale = k + a * window.sum(x**2)
    direct = dy * scale**-beta
    shared = direct * x / scale
    return Expected(
        direct - 2 * a * beta * x * mirrored.sum(shared),
        np.abs(direct) + np.abs(2 * a * beta * x) * mirrored.sum(np.abs(shared)),
    )


class _Window(NamedTuple):
    """The definition's own window. It shares no code with the planners' one, so a fault there cannot hide."""

    before: int
    after: int
    axes: list[int]

    @staticmethod
    def of(size: Size, region: str, channel_axis: int, ndim: int) -> "_Window":
        before, after = size if isinstance(size, tuple | list) else ((size - 1) // 2, size // 2)
        spatial = [axis for axis in range(1, ndim) if axis != channel_axis % ndim]
        return _Window(before, after, {"across": [channel_axis], "within": spatial}[region])

    @property
    def volume(self) -> int:
        return (self.before + self.after + 1) ** len(self.axes)

    def sum(self, terms: Floats) -> Floats:
        for axis in self.axes:
            lines = np.moveaxis(terms, axis, 0)
            total = lines.copy()
            for distance in range(1, min(self.before + 1, len(lines))):
                total[distance:] += lines[:-distance]
            for distance in range(1, min(self.after + 1, len(lines))):
                total[:-distance] += lines[distance:]
            terms = np.moveaxis(total, 0, axis)
        return terms
