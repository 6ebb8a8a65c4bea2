"""Layer and RMS norm as workloads, with their sweep and their forms in other libraries."""

from collections.abc import Iterator
from dataclasses import dataclass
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
from eaves.ops.layer_norm import reference

_EPS = 1e-5
_WIDTHS = (8, 9, 24, 64, 77, 96, 200, 384, 777, 1024, 1152, 2560, 4097, 5120, 8192, 12288, 20001, 32768, 65535, 65536)


def _widths(size: int) -> Iterator[Workload]:
    for dtype in ("float32", "bfloat16"):
        for width in _WIDTHS:
            yield batch_of(size // 4, f"ln-{dtype}-{width}", "layer_norm", [width], dtype, series=dtype, position=width)


@dataclass(kw_only=True)
class LayerNorm(Layer):
    """With `skip`, forward also returns the sum, and backward takes its gradient, as in a transformer's block."""

    op = "layer_norm"
    reference: ClassVar[Any] = reference
    sweeps: ClassVar = {"ln-widths": _widths}

    axis: int = -1
    rms: bool = False
    skip: bool = False
    activation: str | None = None

    @property
    def width(self) -> int:
        return self.shape[self.axis]

    @property
    def tensors(self) -> list[str]:
        return ["x", "skip"] if self.skip else ["x"]

    @property
    def upstream(self) -> list[str]:
        return ["dy", "dsum"] if self.skip else ["dy"]

    @property
    def differentiable(self) -> list[str]:
        return [*self.tensors, *self._parameter_names]

    @property
    def passes(self) -> dict[str, float]:
        return {"forward": 4, "train": 8} if self.skip else super().passes

    @property
    def independent_axes(self) -> list[int]:
        return self._other_axes(self._axes(self.axis))

    def checked_on(self, slices: Slices) -> list[str]:
        """A parameter's gradient needs every row."""
        is_whole = all(len(range(length)[part]) == length for length, part in zip(self.shape, slices, strict=True))
        return self.differentiable if is_whole else self.tensors

    def sample_small(self, name: str, host: NDArray[Any], slices: Slices) -> NDArray[Any]:
        return host

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        """They have the type of x, which PyTorch's fused kernels need."""
        drawn = {name: random.uniform(-0.5, 0.5, self.width) + (name == "weight") for name in self._parameter_names}
        return {name: values.astype(self.dtype) for name, values in drawn.items()}

    def forward(self, inputs: Arrays, library: Any = eaves, return_saved: bool = False) -> Array:
        return (library.rms_norm if self.rms else library.layer_norm)(
            inputs["x"],
            self.width,
            inputs["weight"],
            bias=inputs.get("bias"),
            eps=_EPS,
            axis=self.axis,
            skip=inputs.get("skip"),
            activation=self.activation,
            return_sum=self.skip,
            return_saved=return_saved,
        )

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result, *sums, saved = self.forward(inputs, library, return_saved=True)
        backward = library.rms_norm_backward if self.rms else library.layer_norm_backward
        s, options = sums[0] if sums else inputs["x"], {} if y is None else {"y": y}
        gradients = backward(inputs["dy"], s, saved, dsum=inputs.get("dsum"), **options)
        return {"y": result, "dskip": gradients.dx, **gradients._asdict()}

    @staticmethod
    def draw(random: Random) -> Workload:
        options = {"rms": random.random() < 0.4, "skip": random.random() < 0.4}
        if random.random() < 0.75:
            width = random.choice((64, 96, 128, 384, 512, 768, 1024, 1152, 1280, 2048, 3584, 4096, 8192))
            return {"shape": [random.choice((49, 128, 197)), width], **options}
        channels, side = random.choice((48, 96, 192, 384, 768)), random.choice((7, 14, 28, 32))
        activation = random.choice((None, "silu"))
        shape = [channels, side, side]
        return {"shape": shape, "axis": 1, "layout": draw_layout(random), "activation": activation, **options}

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch.nn.functional as F

        def run(inputs: Arrays) -> Array:
            s = inputs["x"] + inputs["skip"] if self.skip else inputs["x"]
            rows, parameters = s.movedim(self.axis, -1), {name: inputs[name] for name in self._parameter_names}
            z = (F.rms_norm if self.rms else F.layer_norm)(rows, [self.width], **parameters, eps=_EPS)
            y = activate_in_pytorch(z, self.activation).movedim(-1, self.axis)
            return (y, s) if self.skip else y

        return [run]

    def in_numpy(self, inputs: Arrays) -> Step:
        s, others = inputs["x"] + inputs["skip"] if self.skip else inputs["x"], tuple(self.independent_axes)
        weight = np.expand_dims(inputs["weight"], others)

        def mean(values: Array) -> Array:
            return values.mean(self.axis, keepdims=True)

        centred = s if self.rms else s - mean(s)
        deviation = np.sqrt(mean(np.square(centred)) + _EPS)
        normal = centred / deviation
        z = normal * weight if self.rms else normal * weight + np.expand_dims(inputs["bias"], others)
        y, activation_backward = activate_in_numpy(z, self.activation)

        def backward(dy: Array) -> Arrays:
            dz = activation_backward(dy)
            dnormal = dz * weight
            dx = ((dnormal if self.rms else dnormal - mean(dnormal)) - normal * mean(dnormal * normal)) / deviation
            sums = {"dweight": (dz * normal).sum(others)} | ({} if self.rms else {"dbias": dz.sum(others)})
            return {"dx": dx + inputs["dsum"] if self.skip else dx, **sums}

        return y, backward

    @property
    def _parameter_names(self) -> list[str]:
        return ["weight"] if self.rms else ["weight", "bias"]
