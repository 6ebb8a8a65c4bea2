"""What a norm's CPU kernel does with one vector of elements, and how it finds the runs of them that are its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from eaves.ops.common.activations import Activation
from eaves.ops.common.cpu.epilogue import Coefficients, GradientSums, mask_bit, masked_backward
from eaves.ops.common.cpu.moments import assign
from eaves.runtime.cpu import simd
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    bitmask,
    ceil_div,
    iota,
    lanes,
    loop,
    maximum,
    minimum,
    spans,
    where,
)
from eaves.runtime.dtypes import int32

_INPUTS, _RESULTS = ("x", "residual", "dy"), ("out", "dx", "dresidual", "mask_bytes")


@dataclass(frozen=True)
class Formula:
    """What is compiled into a kernel."""

    activation: Activation
    is_coupled: bool
    is_aligned: bool
    """Whether each line is a whole number of vectors, and so of bytes in the mask."""
    nontemporal: bool


@dataclass(frozen=True, eq=False)
class Lines:
    """One run of elements, at the same place in each of a call's tensors."""

    formula: Formula
    tensors: dict[str, Array]
    mask: Array | None
    slope: Value
    bit: Any = 0
    """Where in the mask the part starts."""

    @staticmethod
    def among(arrays: dict[str, Any], formula: Formula, mask: Array | None) -> tuple[Lines, dict[str, Any]]:
        """The tensors among a kernel's arguments, and the other arguments."""
        tensors = {name: array for name, array in arrays.items() if name in (*_INPUTS, *_RESULTS)}
        others = {name: array for name, array in arrays.items() if name not in tensors}
        return Lines(formula, tensors, mask, others.pop("slope")), others

    @property
    def x(self) -> Array:
        return self.tensors["x"]

    @property
    def is_backward(self) -> bool:
        return "dy" in self.tensors

    def at(self, *indices: Any) -> Lines:
        index = 0
        for axis, size in enumerate(self.x.shape):
            index = index * size + (indices[axis] if axis < len(indices) else 0)
        tensors = {name: array.at(*indices) for name, array in self.tensors.items()}
        return replace(self, tensors=tensors, bit=self.bit + index)

    def line(self, *indices: Any, start: Any, stop: Any) -> Lines:
        """A stretch of the last axis."""
        whole = self.at(*indices)
        tensors = {name: array.narrow(0, start, stop - start) for name, array in whole.tensors.items()}
        return replace(whole, tensors=tensors, bit=whole.bit + start)

    def spans(self, unroll: int = 1) -> Iterator[Span]:
        if self.formula.is_aligned and unroll == 1:
            return (Span(start) for start in loop(0, self.x.shape[0], lanes()))
        return spans(self.x.shape[0], unroll=unroll)

    def prefetch(self, index: Any, *, results: bool = False) -> None:
        for name in (*_INPUTS, *_RESULTS) if results else _INPUTS:
            if name in self.tensors:
                self.tensors[name].prefetch(index)

    def read(self, span: Span, coefficients: Coefficients) -> tuple[Value, Value]:
        """All that `write` needs of the inputs."""
        return self._gradient(span, coefficients) if self.is_backward else self._normalized(span, coefficients)

    def write(self, span: Span, coefficients: Coefficients, inputs: tuple[Value, Value] | None = None) -> None:
        """`inputs` is what `read` gave earlier, if results may since have replaced them."""
        inputs = inputs or self.read(span, coefficients)
        if self.is_backward:
            return self._write_gradients(span, coefficients, *inputs)
        _, z = inputs
        self._store("out", span, self.formula.activation.cpu.forward(simd, z, self.slope))
        if "mask_bytes" in self.tensors:
            self.tensors["mask_bytes"][span] = where(mask_bit(self.formula.activation, z), 1.0, 0.0)
        if self.mask is not None:
            bits, first = bitmask(mask_bit(self.formula.activation, z)), (self.bit + span.start) >> 3
            for byte in range(lanes() // 8):
                self.mask[first + byte] = bits >> 8 * byte
        return None

    def add_gradient(self, sums: GradientSums, span: Span, coefficients: Coefficients) -> None:
        """Where dx does not wait for the sums, it is written in the same pass."""
        dz, centred = self._gradient(span, coefficients)
        assign(sums, sums.extended(dz, centred))
        if not self.formula.is_coupled:
            self._write_gradients(span, coefficients, dz, centred)

    def clear(self) -> None:
        for span in spans(self.x.shape[0]):
            for name in filter(self.tensors.__contains__, _RESULTS):
                self.tensors[name][span] = 0.0

    def _gradient(self, span: Span, coefficients: Coefficients) -> tuple[Value, Value]:
        """dz and x - mean. Both are 0 outside the span."""
        centred, z = self._normalized(span, coefficients)
        dy = self.tensors["dy"][span]
        if self.mask is None:
            return span.where(self.formula.activation.cpu.backward(simd, dy, z, self.slope)), span.where(centred)
        bit = self._read_mask(self.mask, span)
        return masked_backward(self.formula.activation, dy, bit, self.slope), span.where(centred)

    def _write_gradients(self, span: Span, coefficients: Coefficients, dz: Value, centred: Value) -> None:
        self._store("dresidual", span, dz)
        self._store("dx", span, coefficients.dx(dz, centred) if self.formula.is_coupled else coefficients.gain * dz)

    def _normalized(self, span: Span, coefficients: Coefficients) -> tuple[Value, Value]:
        centred = self.x[span] - coefficients.mean
        z = coefficients.affine(centred)
        return centred, z + self.tensors["residual"][span] if "residual" in self.tensors else z

    def _store(self, name: str, span: Span, value: Value) -> None:
        if (array := self.tensors.get(name)) is not None:
            array[replace(span, nontemporal=array if self.formula.nontemporal else None)] = value

    def _read_mask(self, mask: Array, span: Span) -> Value:
        bit: Value = self.bit + span.start
        word: Any
        if self.formula.is_aligned and lanes() >= 8:
            word = sum(mask[(bit >> 3) + byte] << 8 * byte for byte in range(lanes() // 8))
        else:
            reach = range(ceil_div(lanes() + 7, 8))
            word = sum(mask[minimum((bit >> 3) + byte, mask.shape[0] - 1)] << 8 * byte for byte in reach)
            word >>= bit & 7
        return (word.astype(int32) & (1 << iota())) != 0


def runs(part: Any, parts: Any, outer: Any, middle: Any, lengths: Array | None) -> Iterator[tuple[Value, ...]]:
    """The stretches of `middle` in one part of outer * middle: each as its outer index, start, padding and stop."""
    size = where(parts == outer, middle, ceil_div(outer * middle, parts * lanes()) * lanes())
    begin, end = part * size, minimum((part + 1) * size, outer * middle)
    for index in loop(begin // middle, where(begin < end, ceil_div(end, middle), 0)):
        start, stop = maximum(begin - index * middle, 0), minimum(end - index * middle, middle)
        yield index, start, stop if lengths is None else minimum(maximum(lengths[index], start), stop), stop
