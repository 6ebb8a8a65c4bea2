"""How a CPU kernel goes through its rows, in forward and backward alike.

A *tile* is what a kernel normalizes at a time. It comes from memory once, and from the cache in the later passes.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from eaves.ops.common.cpu.moments import assign, wide
from eaves.runtime.cpu.simd import (
    Array,
    Span,
    Value,
    Var,
    across,
    branches,
    ceil_div,
    lanes,
    local_array,
    loop,
    maximum,
    minimum,
    real,
    real_type,
    spans,
    splat,
    unravel,
)

RUN = 128
"""At most this many terms are added in one chain. Longer sums go on in float64."""

KEPT_BYTES = 128 << 10
"""A tile may keep this much of each quantity between its passes."""

_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Tiling:
    """What is compiled into a kernel of how it goes through memory."""

    is_columns: bool
    registers: int
    """How many registers wide a vector is."""
    is_long: bool
    """Whether a row has more than one run of terms."""
    keeps: bool
    """Whether the first pass over a tile keeps its values in a buffer, so that later ones need not make them again."""
    nontemporal: bool


@dataclass(frozen=True, eq=False)
class Cell:
    """One vector of a tile."""

    lines: dict[str, Array]
    """The run of adjacent elements, in each tensor, that `span` is part of."""
    span: Span
    channel: Any
    """That of its first lane."""
    kept: Span
    """Its place in a buffer."""

    def __getitem__(self, name: str) -> Value:
        return self.lines[name][self.span]


class Tile(ABC):
    """`row` numbers its first row among all rows."""

    def __init__(self, tiling: Tiling, tensors: dict[str, Array], row: Value, width: Value) -> None:
        self.tiling, self.tensors, self.row, self.width = tiling, tensors, row, width

    @abstractmethod
    def cells(self, start: Any, stop: Any, unroll: int = 1) -> Iterator[Cell]:
        """The vectors that cover these channels."""

    @abstractmethod
    def first_values(self, name: str) -> Value:
        """Each row's value at channel 0."""

    @abstractmethod
    def load_per_row(self, array: Array) -> Value: ...

    @abstractmethod
    def store_per_row(self, array: Array, value: Value) -> None: ...

    @abstractmethod
    def load_per_channel(self, array: Array, cell: Cell) -> Value: ...

    @abstractmethod
    def add_per_channel(self, array: Array, cell: Cell, terms: Value) -> None: ...

    @abstractmethod
    def prefetch(self, cell: Cell, names: Sequence[str]) -> None:
        """Start to fetch what a later tile has of these tensors."""

    def store(self, name: str, cell: Cell, value: Value) -> None:
        if (line := cell.lines.get(name)) is not None:
            line[replace(cell.span, nontemporal=line if self.tiling.nontemporal else None)] = value

    def sums(self, count: int, terms: Callable[[Cell], Sequence[Value]]) -> list[Value]:
        """One pass, which adds up `count` kinds of term over each row."""
        is_columns, is_long = self.tiling.is_columns, self.tiling.is_long
        chains, run = (1, RUN) if is_columns else (2, RUN * lanes())
        totals = [Var(wide(splat(0.0)) if is_long else splat(0.0)) for _ in range(count)]
        for start in loop(0, self.width, run) if is_long else [0]:
            recent = [[Var(splat(0.0)) for _ in range(chains)] for _ in range(count)]
            for cell in self.cells(start, minimum(start + run, self.width), chains):
                for sums, term in zip(recent, terms(cell), strict=True):
                    sums[cell.span.unroll_index] += term if is_columns else cell.span.where(term)
            assign(totals, [sum(sums, total) for sums, total in zip(recent, totals, strict=True)])
        return [real(total if is_columns else across(Value.__add__, total)) for total in totals]


class Row(Tile):
    """One row, whose channels are adjacent. Its statistics are scalars."""

    def cells(self, start: Any, stop: Any, unroll: int = 1) -> Iterator[Cell]:
        for span in spans(stop - start, unroll=unroll):
            channel = start + span.start
            yield Cell(self.tensors, replace(span, start=channel), channel, Span(channel))

    def first_values(self, name: str) -> Value:
        return self.tensors[name][0]

    def load_per_row(self, array: Array) -> Value:
        return array[self.row]

    def store_per_row(self, array: Array, value: Value) -> None:
        array[self.row] = value

    def load_per_channel(self, array: Array, cell: Cell) -> Value:
        return array[cell.span]

    def add_per_channel(self, array: Array, cell: Cell, terms: Value) -> None:
        array[cell.span] += terms

    def prefetch(self, cell: Cell, names: Sequence[str]) -> None:
        for line in filter(None, map(cell.lines.get, names)):
            line.prefetch(cell.channel + maximum(self.width, _PREFETCH_BYTES // line.dtype.itemsize))


class Columns(Tile):
    """One row for each lane of `span`. The tensors are (channels, rows), and the statistics are vectors."""

    def __init__(self, tiling: Tiling, tensors: dict[str, Array], row: Value, width: Value, span: Span) -> None:
        super().__init__(tiling, tensors, row, width)
        self.span = span

    def cells(self, start: Any, stop: Any, unroll: int = 1) -> Iterator[Cell]:
        for channel in loop(start, stop):
            lines = {name: array.at(channel) for name, array in self.tensors.items()}
            yield Cell(lines, self.span, channel, Span(channel * lanes()))

    def first_values(self, name: str) -> Value:
        return self.tensors[name][0, self.span]

    def load_per_row(self, array: Array) -> Value:
        return array[self.span + self.row]

    def store_per_row(self, array: Array, value: Value) -> None:
        array[self.span + self.row] = value

    def load_per_channel(self, array: Array, cell: Cell) -> Value:
        return array[cell.channel]

    def add_per_channel(self, array: Array, cell: Cell, terms: Value) -> None:
        array[cell.channel] += across(Value.__add__, self.span.where(terms))

    def prefetch(self, cell: Cell, names: Sequence[str]) -> None:
        for line in filter(None, map(cell.lines.get, names)):
            line.prefetch_vector(lanes())


def tiles(tiling: Tiling, tensors: dict[str, Array], task: Value, steps: Value) -> Iterator[Tile]:
    """A task's `steps` tiles, or as many as are left. The last axis of the tensors is the one whose stride is 1."""
    *outer, last = next(iter(tensors.values())).shape
    if not tiling.is_columns:
        for row in loop(task * steps, minimum((task + 1) * steps, math.prod(outer))):
            position = unravel(row, outer)
            yield Row(tiling, {name: array.at(*position) for name, array in tensors.items()}, row, last)
        return
    *planes, width = outer
    per_plane = ceil_div(last, lanes())
    for index in loop(task * steps, minimum((task + 1) * steps, math.prod(planes) * per_plane)):
        plane, start = index // per_plane, index % per_plane * lanes()
        position = unravel(plane, planes)
        parts = {name: array.at(*position).narrow(1, start, last - start) for name, array in tensors.items()}
        for is_whole in branches(start + lanes() <= last):
            span = Span(0) if is_whole else Span.within(0, last - start)
            yield Columns(tiling, parts, plane * last + start, width, span)


class Kept:
    """Some quantities of each cell, as the first pass over a tile made them.

    The lines of a tile of columns may lie a large power of two apart, and would then evict one another from the cache.
    """

    def __init__(self, tiling: Tiling, count: int) -> None:
        self._buffers = [local_array(KEPT_BYTES // real_type().itemsize) for _ in range(count * tiling.keeps)]

    def put(self, cell: Cell, values: Sequence[Value]) -> None:
        for buffer, value in zip(self._buffers, values, strict=False):
            buffer[cell.kept] = value

    def get(self, cell: Cell, make: Callable[[Cell], Sequence[Value]]) -> Sequence[Value]:
        return [buffer[cell.kept] for buffer in self._buffers] or make(cell)
