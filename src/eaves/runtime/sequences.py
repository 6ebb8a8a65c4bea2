"""Checks of sequence lengths and offsets. Only those on the host are read; a kernel must survive any on a device."""

from typing import Any

import numpy as np

from eaves.runtime.arrays import kinds
from eaves.runtime.dtypes import int64


def checked_lengths(lengths: Any, longest: int) -> Any:
    """`lengths`, ready to be an operand. The planner checks its shape."""
    values = _host_integers("lengths", lengths)
    if values is None:
        return lengths
    wrong = values[(values < 0) | (values > longest)]
    if wrong.size:
        raise ValueError(f"lengths must lie between 0 and the {longest} time steps of x, but holds {wrong[0]}")
    return values


def checked_starts(starts: Any, rows: int) -> Any:
    """`starts`, ready to be an operand. The planner checks its shape."""
    values = _host_integers("starts", starts)
    if values is None:
        return starts
    if not values.size or values[0] != 0 or values[-1] != rows or (values[1:] < values[:-1]).any():
        raise ValueError(f"starts must begin at 0, never fall, and end at the {rows} rows of x, not be {values}")
    return values


def _host_integers(name: str, array: Any) -> np.ndarray | None:
    values = None if array is None else kinds[type(array)].on_host(array)
    if values is None:
        return None
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {values.shape}")
    # A private copy: the caller cannot change what has been checked.
    return values.astype(int64)
