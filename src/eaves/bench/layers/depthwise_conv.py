"""Depthwise convolution of images and volumes as workloads, with its sweep and its forms in other libraries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from random import Random
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves.bench.devices.base import Array
from eaves.bench.layers.base import (
    Arrays,
    Form,
    Layer,
    Slices,
    Step,
    Workload,
    activate_in_numpy,
    activate_in_pytorch,
    batch_of,
    draw_layout,
)
from eaves.ops.depthwise_conv import reference
from eaves.runtime.dtypes import BY_NAME


def _shapes(size: int) -> Iterator[Workload]:
    for suffix, layout in (("nchw", "contiguous"), ("nhwc", "channels_last")):
        for name, sample, options in (
            ("odd-planes", [144, 75, 75], {}),
            ("odd-planes-stride", [144, 75, 75], {"stride": 2}),
            ("58-channels", [58, 28, 28], {}),
            ("116-channels", [116, 14, 14], {}),
            ("dilated", [256, 65, 65], {"dilation": 6}),
            ("silu", [240, 28, 28], {"size": 5, "bias": True, "activation": "silu"}),
            ("13", [128, 28, 28], {"size": 13}),
        ):
            yield batch_of(size, f"dw-{name}-{suffix}", "depthwise_conv", sample, "bfloat16", layout=layout, **options)
        yield batch_of(0, f"dw-one-sample-{suffix}", "depthwise_conv", [96, 112, 112], "bfloat16", layout=layout)


@dataclass(kw_only=True)
class DepthwiseConv(Layer):
    """The window has the same size along each axis, and half of its span is added on each side as padding."""

    op = "depthwise_conv"
    reference: ClassVar[Any] = reference
    sweeps: ClassVar = {"dw-shapes": _shapes}

    size: int = 3
    stride: int = 1
    dilation: int = 1
    bias: bool = False
    activation: str | None = None

    def check_options(self) -> None:
        if not 3 <= len(self.shape) <= 5 or min(self.size, self.stride, self.dilation) < 1:
            raise ValueError("shape should have 3 to 5 lengths, and size, stride and dilation should be 1 or more.")
        super().check_options()

    @property
    def padding(self) -> int:
        return self.size // 2 * self.dilation

    @property
    def result_shape(self) -> Sequence[int]:
        spare = 2 * self.padding - (self.size - 1) * self.dilation - 1
        return *self.shape[:2], *((length + spare) // self.stride + 1 for length in self.shape[2:])

    @property
    def copy_size(self) -> int:
        return (self.tensor_size + prod(self.result_shape) * BY_NAME[self.dtype].itemsize) // 2

    @property
    def passes(self) -> dict[str, float]:
        """Forward moves x and y. Backward moves as much, and x once more."""
        return {"forward": 2, "train": 4 + self.tensor_size / self.copy_size}

    @property
    def differentiable(self) -> list[str]:
        return ["x", "weight", "bias"] if self.bias else ["x", "weight"]

    @property
    def independent_axes(self) -> list[int]:
        return [1]

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        channels, window = self.shape[1], [self.size] * (len(self.shape) - 2)
        weight = (random.standard_normal((channels, 1, *window)) / prod(window) ** 0.5).astype(self.dtype)
        bias = random.standard_normal(channels).astype(self.dtype)
        return {"weight": weight, "bias": bias} if self.bias else {"weight": weight}

    def sample_small(self, name: str, host: NDArray[Any], slices: Slices) -> NDArray[Any]:
        return host[slices[1]]

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return library.depthwise_conv(*self._arguments(inputs), activation=self.activation)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result = self.forward(inputs, library)
        gradients = library.depthwise_conv_backward(inputs["dy"], *self._arguments(inputs), activation=self.activation)
        return {"y": result, **gradients._asdict()}

    def _arguments(self, inputs: Arrays) -> tuple[Any, ...]:
        return inputs["x"], inputs["weight"], inputs.get("bias"), self.stride, self.padding, self.dilation

    @staticmethod
    def draw(random: Random) -> Workload:
        side, stride = random.choice((7, 14, 19, 28, 56, 75, 112)), random.choice((1, 1, 1, 2))
        return {
            "shape": [random.choice((32, 58, 96, 116, 144, 240, 384, 672)), side, side],
            "layout": draw_layout(random),
            "size": random.choice((3, 3, 5, 7)),
            "stride": stride,
            "dilation": random.choice((1, 1, 1, 2)) if stride == 1 else 1,
        }

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch.nn.functional as F

        convolve, groups = getattr(F, f"conv{len(self.shape) - 2}d"), self.shape[1]
        return [lambda inputs: activate_in_pytorch(convolve(*self._arguments(inputs), groups), self.activation)]

    def in_numpy(self, inputs: Arrays) -> Step:
        weight, lengths = inputs["weight"], self.result_shape[2:]
        padded = np.pad(inputs["x"], [(0, 0)] * 2 + [(self.padding, self.padding)] * len(lengths))
        pixels, per_channel = (0, *range(2, padded.ndim)), (-1, *[1] * len(lengths))

        def read_by(tap: tuple[int, ...]) -> tuple[Any, ...]:
            starts = zip((each * self.dilation for each in tap), lengths, strict=True)
            return ..., *(slice(start, start + length * self.stride, self.stride) for start, length in starts)

        taps = {tap: weight[:, 0, *tap].reshape(per_channel) for tap in np.ndindex(weight.shape[2:])}
        bias = inputs["bias"].reshape(per_channel) if self.bias else 0
        z = sum((factor * padded[read_by(tap)] for tap, factor in taps.items()), bias)
        y, activation_backward = activate_in_numpy(z, self.activation)

        def backward(dy: Array) -> Arrays:
            dz, dpadded, dweight = activation_backward(dy), np.zeros_like(padded), np.zeros_like(weight)
            for tap, factor in taps.items():
                dpadded[read_by(tap)] += factor * dz
                dweight[:, 0, *tap] = (dz * padded[read_by(tap)]).sum(pixels)
            dx = dpadded[(*np.s_[:, :], *(slice(self.padding, self.padding + length) for length in self.shape[2:]))]
            return {"dx": dx, "dweight": dweight, "dbias": dz.sum(pixels) if self.bias else None}

        return y, backward
