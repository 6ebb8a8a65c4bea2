"""Finds the maxima of contiguous planes, where PyTorch takes one element at a time. A task is one plane."""

import math
from collections.abc import Iterable
from dataclasses import replace

from eaves.ops.pool.problem import Options
from eaves.runtime.cpu.simd import Array, Span, Value, iota, loop, maximum, spans, splat, where
from eaves.runtime.dtypes import int32, int64
from eaves.runtime.plan import Plan, Tasks
from eaves.runtime.view import View


def find_maxima(plan: Plan, options: Options, x: View, y: View, indices: View) -> None:
    """The views are `(planes, height, width)`."""
    plan.launch(maxima, Tasks(x.shape[0], x.nbytes + indices.nbytes), {"options": options}, x=x, y=y, indices=indices)


def maxima(tasks: Iterable[Value], x: Array, y: Array, indices: Array, *, options: Options) -> None:
    """A vector holds neighbouring results. As in PyTorch, the first of equal maxima wins, and the last NaN."""
    _, height, width = x.shape
    (rows, columns), (down, across), (above, before) = options.size, options.stride, options.padding
    for plane in tasks:
        for row in loop(y.shape[1]):
            top = row * down - above
            for span in spans(y.shape[2]):
                lefts = (iota() + splat(span.start).astype(int32)) * across - before
                best, place = splat(-math.inf), maximum(lefts, 0) + (maximum(top, 0) * width).astype(int32)
                for i in range(rows):
                    line, has_row = x.at(plane, top + i), (top + i >= 0) & (top + i < height)
                    for j in range(columns):
                        inside = has_row & (lefts + j >= 0) & (lefts + j < width.astype(int32))
                        taps = replace(line.narrow(0, j - before, width), strides=(across,))
                        values = taps.load(Span(span.start, inside), -math.inf)
                        wins = (values > best) | (values != values)
                        best = where(wins, values, best)
                        place = where(wins, lefts + j + ((top + i) * width).astype(int32), place)
                y[plane, row, span] = best
                indices.at(plane, row).store_bits(span, place.astype(int64))
