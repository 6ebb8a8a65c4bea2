"""From arrays as users hold them to views that kernels can take: checked, aligned, and free of overlap."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from eaves.runtime.arrays.kind import Operand
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import FLOAT_NAMES, FLOATS, INTEGERS, uint8
from eaves.runtime.plan import Plan
from eaves.runtime.view import ALIGNMENT, View, is_dense, memory_order


@dataclass(frozen=True)
class Roles:
    """What a planner says of its array parameters, by name."""

    writes: Collection[str] = ()
    integers: Collection[str] = ()
    """These may hold integers, and the planner checks their type. All others must hold floats."""
    in_place: Collection[tuple[str, str]] = ()
    """Pairs (written, read) that the kernels get right when the two are the very same elements."""
    scalars: Collection[str] = ()
    """These are no arrays but floats, of which the planner sees only a `Scalar`."""
    unversioned: Collection[str] = ()
    """These are written without a bump of their version."""


class Extent(NamedTuple):
    """The bytes that an operand spans, counted from its first element."""

    start: int
    stop: int


def check(operands: Mapping[str, Operand], roles: Roles) -> None:
    """Refuse an operand that is on another device than the first, has a wrong type, or cannot be written."""
    x_name, x = next(iter(operands.items()))
    written: dict[str, Operand] = {}
    for name, operand in operands.items():
        if operand.device is not x.device:
            raise ValueError(f"{name} must be where {x_name} is, on {x.device}, not on {operand.device}")
        if operand.dtype not in FLOATS and not (name in roles.integers and operand.dtype in INTEGERS):
            wanted = "int32 or int64 (int8 for quantized data)" if name in roles.integers else FLOAT_NAMES
            raise TypeError(f"{name} must have dtype {wanted}, not {operand.dtype}")
        if name not in roles.writes:
            continue
        if not operand.writable:
            raise ValueError(f"{name} must be writable, but is read-only")
        if _overlaps_itself(operand):
            raise ValueError(
                f"{name} must not overlap itself, but has shape {operand.shape} and byte strides {operand.strides}"
            )
        for other_name, other in written.items():
            if _share_memory(operand, other):
                raise ValueError(f"{name} and {other_name} are both written, so they must not overlap")
        written[name] = operand


def read(plan: Plan, slot: int, name: str, operands: Mapping[str, Operand], roles: Roles) -> View:
    """The view that the planner gets for an operand: the operand itself if kernels can take it, else a copy."""
    operand = operands[name]
    if not _is_native(operand):
        clean = plan.empty(operand.shape, operand.dtype, memory_order(operand.shape, operand.strides))
        copy(plan, clean.as_bytes(), _bytes(slot, operand))
        return clean
    strides = tuple(stride // operand.dtype.itemsize for stride in operand.strides)
    view = View(slot, operand.dtype, operand.shape, strides, base_misalignment=operand.address % ALIGNMENT)
    overwritten = name not in roles.writes and any(
        _share_memory(operand, operands[written])
        and not ((written, name) in roles.in_place and _same_elements(operand, operands[written]))
        for written in roles.writes
        if written in operands
    )
    return copy_of(plan, view) if overwritten else view


def write_back(plan: Plan, slot: int, operand: Operand, view: View) -> None:
    """If `read` gave the planner a copy of a written operand, copy it back."""
    if view.slot != slot:
        copy(plan, _bytes(slot, operand), view.as_bytes())


def extent(operand: Operand) -> Extent:
    if 0 in operand.shape:
        return Extent(0, 0)
    reaches = [(n - 1) * stride for n, stride in zip(operand.shape, operand.strides, strict=True)]
    last = sum(max(reach, 0) for reach in reaches)
    return Extent(sum(min(reach, 0) for reach in reaches), last + operand.dtype.itemsize)


def _is_native(operand: Operand) -> bool:
    steps = (stride for n, stride in zip(operand.shape, operand.strides, strict=True) if n > 1)
    is_aligned = all(step % operand.dtype.itemsize == 0 for step in (operand.address, *steps))
    return is_aligned and operand.knows_alignment and not operand.swapped


def _bytes(slot: int, operand: Operand) -> View:
    view = View(slot, uint8, (*operand.shape, operand.dtype.itemsize), (*operand.strides, 1))
    return view.flip(-1) if operand.swapped else view


def _same_elements(a: Operand, b: Operand) -> bool:
    return (a.address, a.shape, a.strides, a.dtype.itemsize) == (b.address, b.shape, b.strides, b.dtype.itemsize)


_NO_DATA = np.zeros(1, uint8)


def _address_pattern(operand: Operand, origin: int) -> np.ndarray:
    """A NumPy array with the operand's pattern of addresses, for NumPy's overlap solver. It is never read."""
    shape = (2, *operand.shape, operand.dtype.itemsize)
    return as_strided(_NO_DATA, shape, (operand.address - origin, *operand.strides, 1), writeable=False)[1]


def _share_memory(a: Operand, b: Operand) -> bool:
    a_extent, b_extent = extent(a), extent(b)
    if not a_extent.start - b_extent.stop < b.address - a.address < a_extent.stop - b_extent.start:
        return False
    origin = min(a.address, b.address)
    return np.shares_memory(_address_pattern(a, origin), _address_pattern(b, origin))


def _overlaps_itself(operand: Operand) -> bool:
    if 0 in operand.shape or is_dense((*operand.shape, operand.dtype.itemsize), (*operand.strides, 1)):
        return False
    # Two elements that coincide first differ along some axis, and can be shifted until one has index 0 there.
    rest = _address_pattern(operand, operand.address)
    while rest.ndim > 1:
        if np.shares_memory(rest[:1], rest[1:]):
            return True
        rest = rest[0]
    return False
