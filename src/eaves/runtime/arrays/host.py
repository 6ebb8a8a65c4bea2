"""NumPy arrays, and whatever NumPy can turn into one, by its own protocols or through DLPack."""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np

from eaves.runtime.arrays.kind import Allocator, Kind, Operand, derives_from
from eaves.runtime.cpu import threads
from eaves.runtime.dtypes import FLOAT_NAMES, FLOATS, float64, native, uint8
from eaves.runtime.view import ALIGNMENT, View

_NUMPY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_READ_ERRORS = (TypeError, ValueError, RuntimeError, BufferError, AttributeError)


class HostKind(Kind):
    def convert(self, name: str, value: Any, *, keep_integers: bool = False) -> np.ndarray:
        """The value as a NumPy array of floats. Lists become float64, and so do integers unless they are kept."""
        if type(value) is np.ndarray and value.dtype in FLOATS:
            return value
        _refuse_masked(name, value)
        array = _read(name, value)
        if array.dtype.kind in "iub":
            return array if keep_integers else array.astype(float64)
        if native(array.dtype)[0] not in FLOATS:
            came = f"an array of {array.dtype}" if array.ndim else repr(value)
            raise TypeError(f"{name} must be an array of {'numbers' if keep_integers else FLOAT_NAMES}, not {came}")
        return array.astype(float64, copy=False) if isinstance(value, (list, tuple)) else array

    def writable(self, name: str, value: Any) -> np.ndarray:
        if not isinstance(value, np.ndarray):
            came = type(value).__name__
            raise TypeError(f"{name} is written to, so it must be a writable array, such as NumPy's, not this {came}")
        _refuse_masked(name, value)
        return value

    def identify(self, array: np.ndarray) -> tuple[int, Hashable]:
        address = _address(array)
        return address, (array.dtype, array.shape, array.strides, address % ALIGNMENT, array.flags.writeable)

    def describe(self, name: str, array: np.ndarray) -> Operand:
        from eaves.runtime.cpu.device import processor

        dtype, swapped = native(array.dtype)
        return Operand(processor(), _address(array), dtype, array.shape, array.strides, array.flags.writeable, swapped)

    def allocator(self, x: Any, view: View) -> Allocator:
        nbytes, strides = view.nbytes + ALIGNMENT, tuple(stride * view.itemsize for stride in view.strides)

        def allocate(x: Any) -> tuple[np.ndarray, int]:
            # NumPy aligns to 16 bytes only, and non-temporal stores need whole cache lines.
            block = np.empty(nbytes, uint8)
            address = _address(block)
            skip = -address % ALIGNMENT
            return np.ndarray(view.shape, view.dtype, block, skip, strides), address + skip

        return allocate

    def upload(self, name: str, array: np.ndarray, x: Any) -> np.ndarray:
        return array

    def stream(self, arrays: list[Any], changed: list[int]) -> tuple[int, bool]:
        return threads.get_num_threads(), False

    def on_host(self, name: str, array: Any) -> np.ndarray:
        return self.convert(name, array, keep_integers=True)


def _address(array: np.ndarray) -> int:
    """NumPy's ABI puts the data pointer right after the object's header. `array.ctypes` takes ten times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _read(name: str, value: Any) -> np.ndarray:
    """NumPy's own protocols come first, since DLPack carries neither bfloat16 to NumPy nor the other byte order."""
    offers_dlpack = hasattr(value, "__dlpack__")
    # NumPy would take an object without those protocols for a scalar or a sequence.
    if not offers_dlpack or any(hasattr(value, protocol) for protocol in _NUMPY_PROTOCOLS):
        try:
            return np.asarray(value)
        except _READ_ERRORS as error:
            if not offers_dlpack and isinstance(error, ValueError):
                raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
            if not offers_dlpack:
                raise _unreadable(name, value, error) from error
    try:
        return np.from_dlpack(value)
    except _READ_ERRORS as error:
        raise _unreadable(name, value, error) from error


def _unreadable(name: str, value: Any, error: Exception) -> TypeError:
    return TypeError(
        f"{name} must be an array that NumPy can read, directly or through DLPack on the CPU, "
        f"but this {type(value).__name__} cannot be read: {error}"
    )


def _refuse_masked(name: str, value: Any) -> None:
    is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
    if is_subclass and derives_from(type(value), "numpy", "MaskedArray"):
        raise TypeError(f"{name} must be a plain array, not a masked one: fill it first")


def packed(array: np.ndarray) -> np.ndarray:
    """A private copy in C order and native byte order, ready to be sent to a device."""
    return np.array(array, native(array.dtype)[0], order="C")


KIND = HostKind()
