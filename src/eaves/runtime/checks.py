"""Argument checks that the layers share. Each error names the argument, what came and what would do."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any, Protocol

import numpy as np

# The sizes that an option may have in each compute type. The largest leave room for the factors that kernels add.
_SMALLEST_SINGLE, _LARGEST_SINGLE = 2.0**-126, 1e36
_SMALLEST_DOUBLE, _LARGEST_DOUBLE = 2.0**-1022, 1e306


class Shaped(Protocol):
    """A view or an array of any kind."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or _is_index(value)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _is_index(value: Any) -> bool:
    """Whether the value is an integer scalar. `__index__` alone does not say so, since every array has it."""
    is_array = hasattr(value, "ndim") and (value.ndim > 0 or "int" not in str(value.dtype))
    return hasattr(value, "__index__") and not is_array


def number(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, Real, np.bool_)):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit a float, but has hundreds of digits") from None


def finite(name: str, value: Any, x: Any = None) -> float:
    """A number that does not overflow the type that `x` is computed in, by default float32. It may round to 0 there."""
    checked = value if type(value) is float else number(name, value)
    if not -_LARGEST_SINGLE <= checked <= _LARGEST_SINGLE:
        _check_range(name, checked, x)
    return checked


def normal(name: str, value: Any, x: Any = None) -> float:
    """As `finite`, for an option whose smallest values still matter: unless it is 0, it must not round to 0 either."""
    checked = value if type(value) is float else number(name, value)
    if not (_SMALLEST_SINGLE <= checked <= _LARGEST_SINGLE or checked == 0):
        _check_range(name, checked, x)
    return checked


def positive(name: str, value: Any, x: Any = None) -> float:
    """As `normal`, for an option that must be above 0."""
    checked = value if type(value) is float else number(name, value)
    if not _SMALLEST_SINGLE <= checked <= _LARGEST_SINGLE:
        if not 0 < checked < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {checked}")
        _check_range(name, checked, x)
    return checked


def _check_range(name: str, value: float, x: Any) -> None:
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    is_double = isinstance(x, (list, tuple)) or getattr(getattr(x, "dtype", None), "itemsize", None) == 8
    smallest, largest = (_SMALLEST_DOUBLE, _LARGEST_DOUBLE) if is_double else (_SMALLEST_SINGLE, _LARGEST_SINGLE)
    if not smallest <= abs(value) <= largest:
        bound = f"at most {largest:g}" if abs(value) > largest else f"at least {smallest:.3g}"
        real = "float64" if is_double else "float32"
        raise ValueError(f"{name} must have a size of {bound} to be computed with in {real}, not be {value}")


def choice(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def subset(name: str, values: Any, allowed: tuple[str, ...]) -> tuple[str, ...]:
    """The members of `allowed` that `values` names, in the order of `allowed`."""
    values = (values,) if isinstance(values, str) else values
    if not isinstance(values, Collection):
        raise TypeError(f"{name} must be a collection of names from {allowed}, not {values!r}")
    if any(value not in allowed for value in values):
        raise ValueError(f"{name} must be a subset of {allowed}, not {values!r}")
    return tuple(member for member in allowed if member in values)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if type(value) is int:
        return (value,)
    return tuple(integer(name, item) for item in value) if isinstance(value, (tuple, list)) else (integer(name, value),)


def axes(name: str, values: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """Distinct axes of an array with `ndim` dimensions, counted from the front."""
    for axis in values:
        if not -ndim <= axis < ndim:
            raise ValueError(f"{name} must lie in [{-ndim}, {ndim - 1}] for {ndim} dimensions, not be {axis}")
    counted = tuple(axis % ndim for axis in values)
    if len(set(counted)) < len(counted):
        raise ValueError(f"{name} must name each axis once, not be {values}")
    return counted


def shape(name: str, array: Shaped | None, expected: Any) -> None:
    if array is not None and tuple(array.shape) != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)}, not {tuple(array.shape)}")


def dtype(name: str, array: Shaped | None, expected: Any) -> None:
    if array is not None and array.dtype != expected:
        raise TypeError(f"{name} must have dtype {expected}, not {array.dtype}")


def accumulate(value: Any, out: Any, x: Any = None) -> float:
    factor = normal("accumulate", value, x)
    if factor != 0 and out is None:
        raise ValueError(f"accumulate={value!r} needs an out to add to; without one it must be 0")
    return factor


NO_BLEND = (1.0, 0.0)


def blend(out_scale: Any, factor: Any, out: Any, x: Any = None) -> tuple[float, float]:
    """Check the factors of `out = out_scale * result + accumulate * out`, and return both as floats."""
    if type(out_scale) is type(factor) is float and out_scale == 1 and factor == 0:
        return NO_BLEND
    return normal("out_scale", out_scale, x), accumulate(factor, out, x)


def given(name: str, array: Any) -> None:
    if array is None:
        raise TypeError(f"{name} must be an array, not None")
