"""The accuracy rule: how far a result may lie from its float64 definition."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Floats = NDArray[np.float64]

SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@dataclass(frozen=True)
class Expected:
    """A float64 result, with what its error is measured against."""

    value: Floats
    size: Floats
    """What the tolerance is relative to: |value|, or the sum of the terms' sizes."""
    slack: Floats | float = 0.0
    """An absolute allowance on top of that, for an intermediate value that is rounded before it is used."""

    def blended(self, out: ArrayLike, out_scale: float = 1.0, accumulate: float = 0.0) -> "Expected":
        """What `out` should hold after `out = out_scale * result + accumulate * out`."""
        kept = accumulate * as_float64(out) if accumulate else np.zeros_like(self.value)
        scale = abs(out_scale)
        return Expected(out_scale * self.value + kept, scale * self.size + np.abs(kept), scale * self.slack)


def as_float64(array: ArrayLike) -> Floats:
    return np.asarray(array).astype(np.float64)


def tolerance(dtype: DTypeLike) -> float:
    """The error allowed in a result of this type, relative to its size."""
    return 1e-12 if np.dtype(dtype).type is np.float64 else 1e-5


def last_place(value: Floats, dtype: DTypeLike) -> Floats:
    """The gap between neighbouring numbers of `dtype` at `value`."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(value), float(info.smallest_normal)))
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def excess(actual: ArrayLike, expected: Expected, dtype: DTypeLike | None = None) -> float:
    """The worst error over its allowance: 1 or less passes.

    `dtype` picks the rule where it is not that of `actual`, as for a half result that was widened on its way here.
    """
    return float(_excesses(np.asarray(actual), expected, dtype).max(initial=0.0))


def assert_close(actual: ArrayLike, expected: Expected, dtype: DTypeLike | None = None) -> None:
    """Raise `AssertionError`, naming the worst element, unless `actual` obeys the rule."""
    actual = np.asarray(actual)
    excesses = _excesses(actual, expected, dtype)
    if wrong := np.count_nonzero(excesses > 1):
        worst = tuple(int(index) for index in np.unravel_index(excesses.argmax(), excesses.shape))
        raise AssertionError(
            f"{wrong} of {actual.size} {actual.dtype} values in shape {actual.shape} are out of tolerance. "
            f"The worst, at {worst}, is {float(actual[worst])!r} and should be {float(expected.value[worst])!r}: "
            f"{excesses[worst]:.3g} times the allowed error."
        )


@np.errstate(all="ignore")
def _excesses(actual: NDArray[Any], expected: Expected, dtype: DTypeLike | None) -> Floats:
    if actual.shape != np.shape(expected.value):
        raise AssertionError(f"The result has shape {actual.shape}, and should have {np.shape(expected.value)}.")
    stored = np.dtype(actual.dtype if dtype is None else dtype).type
    found, value = as_float64(actual), np.asarray(expected.value)

    # An infinite term must not excuse every error.
    allowance = np.nan_to_num(tolerance(stored) * expected.size + expected.slack, posinf=0.0)
    if stored is np.int8:
        value, allowance = np.clip(value, -128, 127), allowance + 0.5
    elif stored in (np.float16, ml_dtypes.bfloat16):
        allowance = allowance + last_place(value, stored)
    allowance = np.where(np.abs(value) < SMALLEST_NORMAL, np.maximum(allowance, np.abs(value)), allowance)

    overflowed = np.isinf(found) & (found == as_float64(value.astype(stored)))
    same = (found == value) | overflowed | (np.isnan(found) & np.isnan(value))
    return np.where(same, 0.0, np.nan_to_num(np.abs(found - value) / allowance, nan=np.inf, posinf=np.inf))
