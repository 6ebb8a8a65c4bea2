"""Strided arrays in memory, and loops over them a vector at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from eaves.runtime.cpu.simd.control import loop, when
from eaves.runtime.cpu.simd.elements import decode, encode
from eaves.runtime.cpu.simd.value import (
    BOOL,
    F64,
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Trace,
    Value,
    convert,
    intrinsic,
    iota,
    lanes,
    maximum,
    minimum,
    scalar_type,
    shaped,
    unify,
    where,
)
from eaves.runtime.dtypes import DType
from eaves.runtime.view import ALIGNMENT, contiguous_strides

Index = Any
"""A Python integer or a run-time one."""


@dataclass(frozen=True, eq=False)
class Span:
    """One vector's worth of an array's last axis. Lanes outside the mask are neither read nor written."""

    start: Index
    mask: Value | None = None
    streams: Array | None = None
    """Where this span is aligned, so that stores to it can go round the cache."""
    turn: int = 0
    """Its place in an unrolled loop, to choose an accumulator by."""

    @staticmethod
    def within(start: Index, stop: Index) -> Span:
        """The lanes from `start` that lie before `stop`: possibly all, or none."""
        return Span(start, iota() < minimum(maximum(stop - start, 0), lanes()).cast(I32))

    def where(self, value: Operand, fill: Operand = 0.0) -> Any:
        return value if self.mask is None else where(self.mask, value, fill)

    def __add__(self, shift: Index) -> Span:
        return Span(self.start + shift, self.mask)


@dataclass(frozen=True, eq=False)
class Array:
    """Indexed as in NumPy, by integers and a last `Span`. Loads give reals, and stores round to the array's type.

    Whether the last stride is 1 is known at compile time. If it is not, vectors are gathered and scattered.
    """

    pointer: Any
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    loads_as: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def has_unit_stride(self) -> bool:
        return isinstance(self.strides[-1], int) and self.strides[-1] == 1

    def wide(self) -> Array:
        """The same array, with loads that give float64."""
        return replace(self, loads_as=F64)

    def at(self, *indices: Index) -> Array:
        """The sub-array at these leading indices."""
        offset = sum(index * stride for index, stride in zip(indices, self.strides, strict=False))
        rest = slice(len(indices), None)
        return replace(self, pointer=self._address(offset), shape=self.shape[rest], strides=self.strides[rest])

    def narrow(self, axis: int, start: Index, length: Index) -> Array:
        shape = list(self.shape)
        shape[axis] = length
        return replace(self, pointer=self._address(start * self.strides[axis]), shape=tuple(shape))

    def __getitem__(self, key: Any) -> Any:
        *leading, last = key if isinstance(key, tuple) else (key,)
        if isinstance(last, Span):
            return self.at(*leading).load(last)
        part = self.at(*leading, last)
        return part if part.ndim else part.load()

    def __setitem__(self, key: Any, value: Operand) -> None:
        *leading, last = key if isinstance(key, tuple) else (key,)
        (value,) = unify(value)
        if isinstance(last, Span):
            target = self.at(*leading) if leading else self
            target.store_bits(last, encode(convert(value, value.element, value.count or lanes()), self.dtype))
        else:
            self.at(*leading, last).store_bits(None, encode(value, self.dtype))

    def load(self, span: Span | None = None, fill: float = 0.0) -> Value:
        value = decode(self.load_bits(span), self.dtype, self.loads_as or scalar_type(Trace.real))
        return value if span is None or fill == 0 else span.where(value, fill)

    def load_bits(self, span: Span | None) -> Value:
        """Elements as they are stored: the one of an array without axes, or a span of one with a single axis."""
        assert self.ndim == (span is not None)
        element = scalar_type(self.dtype)
        if span is None:
            return Value(Trace.builder.load(self.pointer, typ=element))
        vector = shaped(element, lanes())
        if span.mask is None and self.has_unit_stride:
            return Value(Trace.builder.load(self.at(span.start).pointer, typ=vector, align=self.dtype.itemsize))
        name = "llvm.masked.load" if self.has_unit_stride else "llvm.masked.gather"
        return intrinsic(name, vector, *self._lanes(span, lanes()), Value(ir.Constant(vector, None)))

    def store_bits(self, span: Span | None, bits: Value) -> None:
        assert self.ndim == (span is not None)
        builder = Trace.builder
        if span is None:
            builder.store(bits.ir, self.pointer)
        elif span.mask is None and self.has_unit_stride:
            store = builder.store(bits.ir, self.at(span.start).pointer, align=self.dtype.itemsize)
            if span.streams is self:
                store.align = min((bits.count or 1) * self.dtype.itemsize, ALIGNMENT)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        else:
            name = "llvm.masked.store" if self.has_unit_stride else "llvm.masked.scatter"
            intrinsic(name, VOID, bits, *self._lanes(span, bits.count or 1))

    def prefetch(self, *indices: Index) -> None:
        """Start to bring an element's cache line in. The indices may lie outside the array."""
        intrinsic("llvm.prefetch", VOID, Value(self.at(*indices).pointer), *(Value(I32(n)) for n in (0, 3, 1)))

    def to_alignment(self) -> Value:
        """How many elements lie before the first that starts an aligned vector."""
        address = Value(Trace.builder.ptrtoint(self.pointer, I64))
        return (-address & (lanes() * self.dtype.itemsize - 1)) // self.dtype.itemsize

    def _address(self, offset: Index) -> Any:
        return Trace.builder.gep(self.pointer, [convert(offset, I64, None).ir], source_etype=scalar_type(self.dtype))

    def _lanes(self, span: Span, count: int) -> tuple[Value, Value, Value]:
        """The address or addresses, alignment and mask that LLVM's masked intrinsics take."""
        address = Value(self.at(span.start).pointer)
        if not self.has_unit_stride:
            offsets = iota(count).cast(I64) * (self.strides[0] * self.dtype.itemsize)
            numbers = offsets + Value(Trace.builder.ptrtoint(address.ir, I64))
            address = Value(Trace.builder.inttoptr(numbers.ir, shaped(POINTER, count)))
        return address, Value(I32(self.dtype.itemsize)), convert(1, BOOL, count) if span.mask is None else span.mask


def stack(shape: int | Sequence[int], dtype: DType | None = None) -> Array:
    """An array of reals on the thread's stack. Keep a kernel's arrays under 256 KB in all."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    dtype = Trace.real if dtype is None else dtype
    memory = Trace.allocations.alloca(ir.ArrayType(scalar_type(dtype), math.prod(shape)))
    memory.align, memory.type = ALIGNMENT, POINTER
    return Array(memory, dtype, shape, contiguous_strides(shape))


def spans(length: Index, *, streams: Array | None = None, unroll: int = 1) -> Iterator[Span]:
    """Cover `length` elements. The body is emitted for whole vectors, and again for a masked tail.

    `unroll` is a power of two.

    With `streams`, a masked head first brings that one-axis array to alignment, and `streams[span] = ...` goes round
    the cache. That pays for long runs of an output that is too large to stay there.
    """
    start: Index = 0
    if streams is not None and streams.has_unit_stride:
        start = minimum(streams.to_alignment(), length)
        with when(start > 0):
            yield Span.within(0, start)
    for turns in sorted({unroll, 1}, reverse=True):
        step = turns * lanes()
        stop = length - ((length - start) & (step - 1))
        for index in loop(start, stop, step):
            for turn in range(turns):
                yield Span(index + turn * lanes(), streams=streams, turn=turn)
        start = stop
    with when(unify(start)[0] < length):
        yield Span.within(start, length)


def unravel(index: Index, shape: Sequence[Index]) -> list[Index]:
    """The position of a flat index in a shape. The first axis is not wrapped."""
    position = []
    for size in reversed(shape[1:]):
        position.append(index % size)
        index = index // size
    return [index, *reversed(position)] if shape else []
