"""NumPy arrays, and whatever NumPy can turn into one."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from eaves.runtime.arrays.kind import Allocator, Kind, Operand
from eaves.runtime.cpu import threads
from eaves.runtime.dtypes import FLOAT_NAMES, FLOATS, float64, native, uint8
from eaves.runtime.view import ALIGNMENT, View


class HostKind(Kind):
    def convert(self, name: str, value: Any, *, keep_integers: bool = False) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype in FLOATS:
            return value
        _refuse_masked(name, value)
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
        if array.dtype.kind in "iub":
            return array if keep_integers else array.astype(float64)
        if native(array.dtype)[0] not in FLOATS:
            came = f"an array of {array.dtype}" if array.ndim else repr(value)
            raise TypeError(f"{name} must be an array of {'numbers' if keep_integers else FLOAT_NAMES}, not {came}")
        return array.astype(float64, copy=False) if isinstance(value, (list, tuple)) else array

    def writable(self, name: str, value: Any) -> np.ndarray:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{name} is written to, so it must be an array, not a {type(value).__name__}")
        _refuse_masked(name, value)
        return value

    def identify(self, array: np.ndarray) -> tuple[int, Hashable]:
        address = array.ctypes.data
        return address, (array.dtype, array.shape, array.strides, address % ALIGNMENT, array.flags.writeable)

    def describe(self, name: str, array: np.ndarray) -> Operand:
        from eaves.runtime.cpu.device import processor

        dtype, swapped = native(array.dtype)
        return Operand(
            processor(), array.ctypes.data, dtype, array.shape, array.strides, array.flags.writeable, swapped
        )

    def allocator(self, lead: Any, view: View) -> Allocator:
        nbytes, strides = view.nbytes + ALIGNMENT, tuple(stride * view.itemsize for stride in view.strides)

        def allocate(lead: Any) -> tuple[np.ndarray, int]:
            # NumPy aligns to 16 bytes only, and streaming stores want whole cache lines.
            block = np.empty(nbytes, uint8)
            address = block.ctypes.data
            skip = -address % ALIGNMENT
            return np.ndarray(view.shape, view.dtype, block, skip, strides), address + skip

        return allocate

    def upload(self, name: str, array: np.ndarray, lead: Any) -> np.ndarray:
        return array

    def stream(self, arrays: list[Any], changed: list[int]) -> tuple[int, bool]:
        return threads.get_num_threads(), False

    def on_host(self, name: str, array: Any) -> np.ndarray:
        return self.convert(name, array, keep_integers=True)


def _refuse_masked(name: str, value: Any) -> None:
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain array, not a masked one: fill it first")


def packed(array: np.ndarray) -> np.ndarray:
    """A private copy in C order and native byte order, ready to be sent to a device."""
    return np.array(array, native(array.dtype)[0], order="C")


KIND = HostKind()
