"""Sums over a large window, in a time that does not grow with the window.

A sum is never updated by subtracting what leaves it. Instead, a *run* of neighbouring windows adds the terms that they
all share once. It is then split into parts, each of which adds what its own windows share beyond that, and so on down
to single windows. Each level reads two terms for each result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from eaves.runtime.cpu.simd import Span, Value, Var, ceil_div, lanes, local_array, loop, maximum, minimum, splat, when

_CHAIN = 32
"""The most additions in a row. A longer chain would drift."""
LONGEST_RUN = _CHAIN**3


@dataclass(frozen=True, eq=False)
class Runs:
    """The windows along one axis. The one of result `i` holds the terms round the place `i * pitch`."""

    term: Callable[[Value], Value]
    """The vector at a place."""
    places: tuple[Any, Any]
    """The start and the stop of the places that have a term."""
    pitch: int
    before: Value
    after: Value

    def sums(self, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Each result in [first, stop), with its sum. The first window and the last must meet or overlap."""
        shared = self._sum(self._start(stop - 1), self._stop(first), LONGEST_RUN)
        return self._split(first, stop, shared, LONGEST_RUN // _CHAIN)

    def _split(self, first: Value, stop: Value, shared: Value, size: int) -> Iterator[tuple[Value, Value]]:
        """Goes on with parts of `size` results. Earlier parts share more terms on the left, later ones on the right."""
        parts, with_left = ceil_div(stop - first, size), local_array((_CHAIN, lanes()))
        left, right = Var(shared), Var(splat(0.0))
        for from_end in loop(parts):
            part = parts - 1 - from_end
            with_left[part, Span(0)] = left
            start = first + part * size
            with when(part > 0):
                left += self._sum(self._start(start - 1), self._start(minimum(start + size, stop) - 1), size)
        for part in loop(parts):
            start = first + part * size
            with when(part > 0):
                right += self._sum(self._stop(start - size), self._stop(start), size)
            total = with_left[part, Span(0)] + right
            if size == 1:
                yield start, total
            else:
                yield from self._split(start, minimum(start + size, stop), total, size // _CHAIN)

    def _start(self, result: Value) -> Value:
        return result * self.pitch - self.before

    def _stop(self, result: Value) -> Value:
        return result * self.pitch + self.after + 1

    def _sum(self, start: Value, stop: Value, results: int) -> Value:
        """The terms in [start, stop), which are about as many as lie between so many results."""
        lowest, beyond = self.places
        step = next((step for step in (_CHAIN**2, _CHAIN) if results * self.pitch > step), 1)
        return self._in_chains(maximum(start, lowest), minimum(stop, beyond), step)

    def _in_chains(self, start: Value, stop: Value, step: int) -> Value:
        total = Var(splat(0.0))
        for place in loop(start, stop, step):
            total += (
                self.term(place) if step == 1 else self._in_chains(place, minimum(place + step, stop), step // _CHAIN)
            )
        return total.get()
