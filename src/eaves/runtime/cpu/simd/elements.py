"""Converts between elements as they are stored and the numbers that kernels compute with."""

import math
from typing import Any

from llvmlite import ir

from eaves.runtime.cpu.machine import machine
from eaves.runtime.cpu.simd.value import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    intrinsic,
    maximum,
    minimum,
    scalar_type,
    shaped,
    where,
)
from eaves.runtime.dtypes import FLOATS, DType, bfloat16, float16, int8

_HALF = ir.HalfType()


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def decode(stored: Value, dtype: DType, element: Any) -> Value:
    """Floats and int8 become `element`. Other integers become 64 bits wide."""
    if dtype == bfloat16:
        return (stored.cast(I32, signed=False) << 16).bitcast(F32).cast(element)
    if dtype == float16:
        return _from_float16(stored).cast(element)
    return stored.cast(element) if dtype in FLOATS or dtype == int8 else stored.cast(I64, signed=dtype.kind == "i")


def encode(value: Value, dtype: DType) -> Value:
    """Rounds half to even. int8 then saturates, and takes NaN to 0."""
    if dtype == bfloat16:
        return _to_bfloat16(value.cast(F32))
    if dtype == float16:
        return _to_float16(value.cast(F32))
    if dtype == int8:
        saturated = minimum(maximum(where(value == value, value, 0.0), -128.0), 127.0)
        return intrinsic("llvm.rint", saturated.type, saturated).cast(I32).cast(I8)
    return value.cast(scalar_type(dtype))


def _to_bfloat16(value: Value) -> Value:
    if value.count == 16 and "avx512bf16" in machine().features:
        return intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", shaped(_BFloat(), 16), value).bitcast(I16)
    bits = value.bitcast(I32)
    return where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).cast(I16)


def _from_float16(stored: Value) -> Value:
    if machine().converts_float16:
        return Value(Emitter.builder.fpext(stored.bitcast(_HALF).ir, shaped(F32, stored.count)))
    bits = stored.cast(I32)
    shifted = (bits & 0x7FFF) << 13
    # The product moves the exponent's bias, and normalizes subnormals.
    finite = (shifted.bitcast(F32) * 2.0**112).bitcast(I32)
    return (where((bits & 0x7C00) == 0x7C00, shifted | 0x7F800000, finite) | (bits & 0x80000000)).bitcast(F32)


def _to_float16(value: Value) -> Value:
    if machine().converts_float16:
        return Value(Emitter.builder.fptrunc(value.ir, shaped(_HALF, value.count))).bitcast(I16)
    size = abs(value)
    bits = size.bitcast(I32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Beside 0.5, float32's last place is float16's smallest subnormal, so the addition does the rounding.
    subnormal = (size + 0.5).bitcast(I32) & 0x7FF
    special = where(size <= math.inf, 0x7C00, 0x7E00).cast(I32)
    magnitude = where(size < 2.0**-14, subnormal, where(size < 65520.0, normal, special))
    return (magnitude | (value.bitcast(I32) >> 16 & 0x8000)).cast(I16)
