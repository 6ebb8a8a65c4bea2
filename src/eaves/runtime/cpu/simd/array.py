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
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Emitter,
    Operand,
    Value,
    convert,
    declared,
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
from eaves.runtime.view import ALIGNMENT, ceil_div, contiguous_strides

Index = Any
"""A Python integer or a run-time one."""

_MOST_STACK_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Span:
    """One vector's worth of an array's last axis. Lanes outside the mask are neither read nor written."""

    start: Index
    mask: Value | None = None
    nontemporal: Array | None = None
    """The array in which this span is aligned, and to which its stores are non-temporal."""
    unroll_index: int = 0
    """Which copy of an unrolled loop's body this is. Kernels choose an accumulator by it."""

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
    """The LLVM type that loads give, if it is not that of a real."""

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
        value = decode(self.load_bits(span), self.dtype, self.loads_as or scalar_type(Emitter.real))
        return value if span is None or fill == 0 else span.where(value, fill)

    def load_integers(self, span: Span | None = None) -> Value:
        """Integers of any type, in 64 bits."""
        return self.load_bits(span).cast(I64, signed=self.dtype.kind == "i")

    def load_bits(self, span: Span | None) -> Value:
        """Elements as they are stored: the one of an array without axes, or a span of one with a single axis."""
        assert self.ndim == (span is not None)
        element = scalar_type(self.dtype)
        if span is None:
            return Value(Emitter.builder.load(self.pointer, typ=element))
        vector = shaped(element, lanes())
        if span.mask is None and self.has_unit_stride:
            return Value(Emitter.builder.load(self.at(span.start).pointer, typ=vector, align=self.dtype.itemsize))
        name = "llvm.masked.load" if self.has_unit_stride else "llvm.masked.gather"
        return intrinsic(name, vector, *self._lanes(span, lanes()), Value(ir.Constant(vector, None)))

    def store_bits(self, span: Span | None, bits: Value) -> None:
        assert self.ndim == (span is not None)
        builder = Emitter.builder
        if span is None:
            builder.store(bits.ir, self.pointer)
        elif span.mask is None and self.has_unit_stride:
            store = builder.store(bits.ir, self.at(span.start).pointer, align=self.dtype.itemsize)
            if span.nontemporal is self:
                store.align = min((bits.count or 1) * self.dtype.itemsize, ALIGNMENT)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
        else:
            name = "llvm.masked.store" if self.has_unit_stride else "llvm.masked.scatter"
            intrinsic(name, VOID, bits, *self._lanes(span, bits.count or 1))

    def prefetch(self, *indices: Index, level: int = 1) -> None:
        """Start to bring an element's cache line into this level of cache. The indices may lie outside the array."""
        hints = (Value(I32(n)) for n in (0, 4 - level, 1))
        intrinsic("llvm.prefetch", VOID, Value(self.at(*indices).pointer), *hints)

    def prefetch_vector(self, start: Index) -> None:
        """Prefetch the cache lines of one vector of an array with a single axis, unless that would be a gather."""
        if self.has_unit_stride:
            for ahead in range(0, lanes(), ALIGNMENT // self.dtype.itemsize):
                self.prefetch(start + ahead)

    def to_alignment(self) -> Value:
        """How many elements lie before the first that starts an aligned vector."""
        address = Value(Emitter.builder.ptrtoint(self.pointer, I64))
        return (-address & (lanes() * self.dtype.itemsize - 1)) // self.dtype.itemsize

    def _address(self, offset: Index) -> Any:
        return Emitter.builder.gep(self.pointer, [convert(offset, I64, None).ir], source_etype=scalar_type(self.dtype))

    def _lanes(self, span: Span, count: int) -> tuple[Value, Value, Value]:
        """The address or addresses, alignment and mask that LLVM's masked intrinsics take."""
        address = Value(self.at(span.start).pointer)
        if not self.has_unit_stride:
            offsets = iota(count).cast(I64) * (self.strides[0] * self.dtype.itemsize)
            numbers = offsets + Value(Emitter.builder.ptrtoint(address.ir, I64))
            address = Value(Emitter.builder.inttoptr(numbers.ir, shaped(POINTER, count)))
        return address, Value(I32(self.dtype.itemsize)), convert(1, BOOL, count) if span.mask is None else span.mask


def local_array(shape: int | Sequence[int], dtype: DType | None = None) -> Array:
    """A thread's private array, of reals by default. A large one lies on the heap: stacks may be small."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    dtype, builder = Emitter.real if dtype is None else dtype, Emitter.allocations
    nbytes = ceil_div(math.prod(shape) * dtype.itemsize, ALIGNMENT) * ALIGNMENT
    if nbytes <= _MOST_STACK_BYTES:
        memory = builder.alloca(ir.ArrayType(scalar_type(dtype), math.prod(shape)))
        memory.align, memory.type = ALIGNMENT, POINTER
    else:
        block = builder.call(declared("malloc", ir.FunctionType(POINTER, [I64])), [I64(nbytes + ALIGNMENT)])
        skip = builder.and_(builder.neg(builder.ptrtoint(block, I64)), I64(ALIGNMENT - 1))
        memory = builder.gep(block, [skip], source_etype=I8)
        Emitter.heap_arrays.append(block)
    return Array(memory, dtype, shape, contiguous_strides(shape))


def spans(length: Index, *, nontemporal: Array | None = None, unroll: int = 1) -> Iterator[Span]:
    """Cover `length` elements. The body is emitted for whole vectors, and again for a masked tail.

    Args:
        length: The number of elements.
        nontemporal: An array of one axis to write with non-temporal stores, which bypass the cache. A masked head
            first brings it to alignment. That pays for long runs of an output that is too large for the cache.
        unroll: How many vectors one iteration covers: a power of two.
    """
    start: Index = 0
    if nontemporal is not None and nontemporal.has_unit_stride:
        start = minimum(nontemporal.to_alignment(), length)
        with when(start > 0):
            yield Span.within(0, start)
    for copies in sorted({unroll, 1}, reverse=True):
        step = copies * lanes()
        stop = length - ((length - start) & (step - 1))
        for index in loop(start, stop, step):
            for copy in range(copies):
                yield Span(index + copy * lanes(), nontemporal=nontemporal, unroll_index=copy)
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
