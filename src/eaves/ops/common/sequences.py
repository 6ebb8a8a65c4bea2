"""Sequence lengths and offsets. Only those on the host are read; a kernel must survive any on a device."""

from typing import Any

import numpy as np

from eaves.runtime.arrays import is_tensor, kinds
from eaves.runtime.copy import gapless
from eaves.runtime.dtypes import int32, int64
from eaves.runtime.plan import Plan
from eaves.runtime.view import View


def as_operand(name: str, bounds: Any, x: Any, time_axis: int) -> Any:
    """The argument `starts` or `lengths`. Host values are checked and uploaded here, once for forward and backward."""
    if bounds is None:
        return None
    if not is_tensor(x):
        return checked(name, bounds, x.shape[time_axis])
    import torch

    import eaves.runtime.arrays.tensor as tensors
    import eaves.runtime.pytorch.routing as routing

    if routing.is_dtensor(bounds):
        routing.refuse_dtensor("x" if routing.is_dtensor(x) else name, name)
    if is_tensor(bounds) and (x.is_cpu or not bounds.is_cpu or routing.route(x, bounds) != routing.KERNELS):
        return bounds
    if torch.compiler.is_compiling():
        return torch.as_tensor(bounds)
    return tensors.to_tensor(name, checked(name, bounds, x.shape[time_axis]), x.device)


def checked(name: str, bounds: Any, rows: int) -> Any:
    """`starts` or `lengths` for a time axis of so many rows, ready to be an operand. The planner checks the shape."""
    values = _host_integers(name, bounds)
    if values is None:
        return bounds
    if name == "lengths":
        wrong = values[(values < 0) | (values > rows)]
        if wrong.size:
            raise ValueError(f"lengths must lie between 0 and the {rows} time steps of x, but holds {wrong[0]}")
    elif not values.size or values[0] != 0 or values[-1] != rows or (values[1:] < values[:-1]).any():
        raise ValueError(f"starts must begin at 0, never fall, and end at the {rows} rows of x, not be {values}")
    return values


def for_kernels(plan: Plan, name: str, bounds: View | None) -> View | None:
    check_type(name, bounds)
    return bounds and gapless(plan, bounds)


def check_type(name: str, integers: View | None) -> None:
    if integers and integers.dtype not in (int32, int64):
        raise TypeError(f"{name} must have dtype int32 or int64, not {integers.dtype}")


def _host_integers(name: str, array: Any) -> np.ndarray | None:
    values = kinds[type(array)].on_host(name, array)
    if values is None:
        return None
    if values.size and values.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {values.shape}")
    # A private copy: the caller cannot change what has been checked.
    return values.astype(int64)
