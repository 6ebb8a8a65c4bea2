"""Element types. Every kind of array is described with NumPy's."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)

FLOATS = frozenset({float16, bfloat16, float32, float64})
FLOAT_NAMES = "float16, bfloat16, float32 or float64"
INTEGERS = frozenset(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS)}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}
"""NumPy works `dtype.name` out anew each time, which planning would feel."""


def compute_type(*dtypes: DType) -> DType:
    """The type that arithmetic on these types is done in."""
    return float64 if float64 in dtypes else float32


def promoted(first: DType, second: DType) -> DType:
    """The type of a sum of two floats. NumPy has none for float16 and bfloat16, and PyTorch gives float32."""
    return first if first == second else compute_type(first, second)


def native(dtype: DType) -> tuple[DType, bool]:
    """The type in this machine's byte order, and whether it was in the other."""
    return (dtype, False) if dtype.isnative else (dtype.newbyteorder(), True)


def float_type(name: str, value: Any) -> DType:
    """Read a float type as NumPy or PyTorch spells it."""
    try:
        dtype = BY_NAME.get(str(value).removeprefix("torch.")) or native(np.dtype(value))[0]
    except TypeError:
        dtype = None
    if dtype is None or dtype not in FLOATS:
        raise TypeError(f"{name} must be {FLOAT_NAMES}, not {value!r}")
    return dtype
