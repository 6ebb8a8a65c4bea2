"""Softmax and log-softmax as workloads, with their sweeps and their forms in other libraries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from random import Random
from typing import Any, ClassVar

import numpy as np

import eaves
from eaves.bench.devices.base import Array
from eaves.bench.layers.base import Arrays, Form, Layer, Step, Workload, batch_of, draw_layout
from eaves.ops.softmax import reference

# Powers of two, their awkward neighbours, and the vocabularies of well-known models.
_WIDTHS = (
    *(2, 3, 5, 8, 13, 16, 21, 32, 49, 64, 100, 128, 197, 256, 385, 512, 777, 1024, 1025, 2048, 3001, 4096, 5003),
    *(8192, 12289, 16384, 20001, 32768, 50257, 65536, 100_003, 128_256, 151_936, 200_019, 262_144, 500_009, 1_000_000),
)


def _widths(size: int) -> Iterator[Workload]:
    for dtype in ("float32", "bfloat16"):
        for width in _WIDTHS:
            yield batch_of(size, f"softmax-{dtype}-{width}", "softmax", [width], dtype, series=dtype, position=width)


def _columns(size: int) -> Iterator[Workload]:
    shapes = ((1000, 4096), (2000, 1024), (3000, 9000), (8192, 1024), (100_000, 512), (21_843, 49), (1000, 49), (81, 9))
    for dtype in ("float32", "bfloat16"):
        for width, columns in shapes:
            yield batch_of(size, f"softmax-{dtype}-{width}-by-{columns}", "softmax", [width, columns], dtype, axis=1)


@dataclass(kw_only=True)
class Softmax(Layer):
    op = "softmax"
    reference: ClassVar[Any] = reference
    sweeps: ClassVar = {"softmax-widths": _widths, "softmax-columns": _columns}

    axis: int | Sequence[int] = -1
    log: bool = False

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(self._axes(self.axis)))

    @property
    def merged_shape(self) -> tuple[int, int, int] | None:
        """`(outer, n, inner)`, for peers that take one axis; `None` if the axes are not neighbours."""
        first, stop = self.axes[0], self.axes[-1] + 1
        merged = prod(self.shape[:first]), prod(self.shape[first:stop]), prod(self.shape[stop:])
        return merged if stop - first == len(self.axes) else None

    @property
    def independent_axes(self) -> list[int]:
        return self._other_axes(self.axes)

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return (library.log_softmax if self.log else library.softmax)(inputs["x"], self._axis)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result = self.forward(inputs, library)
        backward = library.log_softmax_backward if self.log else library.softmax_backward
        return {"y": result, "dx": backward(inputs["dy"], result if y is None else y, self._axis)}

    @cached_property
    def _axis(self) -> int | tuple[int, ...]:
        return self.axis if isinstance(self.axis, int) else self.axes

    @staticmethod
    def draw(random: Random) -> Workload:
        tokens = random.choice((49, 50, 77, 128, 197, 257, 384, 512, 577))
        side = random.choice((28, 56, 65, 128, 129))
        attention = {"shape": [random.choice((3, 6, 8, 12)), tokens, tokens]}
        classes = {"shape": [random.choice((2, 8, 10, 64, 100, 1000, 21_843, 32_000, 50_257, 128_256, 151_936))]}
        pixels = {"shape": [random.choice((2, 19, 21, 81, 150)), side, side], "axis": 1, "layout": draw_layout(random)}
        workload: Workload = random.choice((attention, classes, pixels))
        return workload | {"log": workload is not attention and random.random() < 0.5}

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch

        function, first, last = torch.log_softmax if self.log else torch.softmax, self.axes[0], self.axes[-1]
        if first == last:
            return [lambda inputs: function(inputs["x"], first)]
        if self.merged_shape is None:
            return []
        return [lambda inputs: function(inputs["x"].flatten(first, last), first).view_as(inputs["x"])]

    def in_numpy(self, inputs: Arrays) -> Step:
        def total(values: Array) -> Array:
            return values.sum(self.axes, keepdims=True)

        y = inputs["x"] - inputs["x"].max(self.axes, keepdims=True)
        if self.log:
            y -= np.log(total(np.exp(y)))
            return y, lambda dy: {"dx": dy - np.exp(y) * total(dy)}
        np.exp(y, out=y)
        y /= total(y)
        return y, lambda dy: {"dx": y * (dy - total(dy * y))}
