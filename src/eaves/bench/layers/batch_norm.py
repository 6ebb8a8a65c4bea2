"""Batch norm as workloads, with its sweeps and its forms in other libraries."""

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
    ACTIVATIONS,
    Arrays,
    Form,
    Layer,
    Step,
    Workload,
    activate_in_numpy,
    activate_in_pytorch,
    batch_of,
    draw_layout,
)
from eaves.ops.batch_norm import reference
from eaves.runtime.dtypes import BY_NAME, compute_type


def _shapes(size: int) -> Iterator[Workload]:
    def workload(name: str, sample: Sequence[int], dtype: str, **options: object) -> Workload:
        return batch_of(size // 2, f"bn-{name}", "batch_norm", sample, dtype, **{"activation": "relu", **options})

    for suffix, layout, dtype in (("nchw", "contiguous", "float32"), ("nhwc", "channels_last", "bfloat16")):
        for channels in (3, 65, 144):
            yield workload(f"{channels}-channels-{suffix}", [channels, 56, 56], dtype, layout=layout)
        yield workload(f"17x17-{suffix}", [768, 17, 17], dtype, layout=layout)
        yield workload(f"silu-{suffix}", [96, 56, 56], dtype, layout=layout, activation="silu")
    yield workload("blocked-16c", [16, 28, 28, 16], "float32", channel_axis=[1, 4])
    yield workload("blocked-16n16c", [16, 28, 28, 16, 16], "float32", channel_axis=[1, 5])


def _activations(size: int) -> Iterator[Workload]:
    for suffix, layout, dtype in (("nchw", "contiguous", "float32"), ("nhwc", "channels_last", "bfloat16")):
        for residual in (False, True):
            for activation in ACTIVATIONS:
                name = f"bn-{'add-' * residual}{activation}-{suffix}"
                options = {"layout": layout, "residual": residual, "activation": activation}
                yield batch_of(size // 2, name, "batch_norm", [96, 56, 56], dtype, **options)


@dataclass(kw_only=True)
class BatchNorm(Layer):
    op = "batch_norm"
    reference: ClassVar[Any] = reference
    sweeps: ClassVar = {"bn-shapes": _shapes, "bn-activations": _activations}

    training: bool = True
    residual: bool = False
    relu: bool = False
    activation: str | None = None
    channel_axis: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.activation = "relu" if self.relu else self.activation
        self.channel_axis = self.channel_axis if isinstance(self.channel_axis, int) else tuple(self.channel_axis)

    @property
    def tensors(self) -> list[str]:
        return ["x", "residual"] if self.residual else ["x"]

    @property
    def differentiable(self) -> list[str]:
        return [*self.tensors, "weight", "bias"]

    @property
    def passes(self) -> dict[str, float]:
        return super().passes if self.training else {"forward": super().passes["forward"]}

    @property
    def independent_axes(self) -> list[int]:
        return list(self._axes(self.channel_axis))

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        channels = prod(self.shape[axis] for axis in self.independent_axes)
        dtype = compute_type(BY_NAME[self.dtype])
        centres = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        return {name: (centre + random.uniform(-0.5, 0.5, channels)).astype(dtype) for name, centre in centres.items()}

    def forward(self, inputs: Arrays, library: Any = eaves, return_saved: bool = False) -> Array:
        return library.batch_norm(
            inputs["x"],
            inputs["running_mean"],
            inputs["running_var"],
            inputs["weight"],
            inputs["bias"],
            self.training,
            channel_axis=self.channel_axis,
            residual=inputs.get("residual"),
            activation=self.activation,
            return_saved=return_saved,
        )

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result, saved = self.forward(inputs, library, return_saved=True)
        gradients = library.batch_norm_backward(inputs["dy"], inputs["x"], saved, **({} if y is None else {"y": y}))
        return {"y": result, **gradients._asdict()}

    @staticmethod
    def draw(random: Random) -> Workload:
        side = random.choice((4, 7, 14, 17, 28, 35, 56))
        spatial = random.choice(([side, side], [side, side], [side, side], [], [side * 25], [8, side, side]))
        return {
            "shape": [random.choice((16, 24, 40, 64, 96, 144, 256, 576, 1024)), *spatial],
            "layout": draw_layout(random) if len(spatial) > 1 else "contiguous",
            "activation": random.choice((None, "relu", "relu", "silu")),
            "residual": random.random() < 0.25,
            "training": random.random() < 0.75,
        }

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch.nn.functional as F

        axes, training, activation = self.independent_axes, self.training, self.activation
        front = list(range(1, len(axes) + 1))

        def form(inputs: Arrays) -> Array:
            parameters = inputs["running_mean"], inputs["running_var"], inputs["weight"], inputs["bias"]
            if axes == [1]:
                z = F.batch_norm(inputs["x"], *parameters, training)
            else:
                x = inputs["x"].movedim(axes, front)
                z = F.batch_norm(x.flatten(1, len(axes)), *parameters, training).view(x.shape).movedim(front, axes)
            if "residual" in inputs:
                z += inputs["residual"]
            return activate_in_pytorch(z, activation)

        return [form]

    def in_numpy(self, inputs: Arrays) -> Step:
        x = inputs["x"]
        others = tuple(axis for axis in range(x.ndim) if axis not in self.independent_axes)
        shape = [1 if axis in others else length for axis, length in enumerate(x.shape)]
        mean, var, weight, bias = (
            inputs[name].reshape(shape) for name in ("running_mean", "running_var", "weight", "bias")
        )
        normal = x - (x.mean(others, keepdims=True) if self.training else mean)
        deviation = np.sqrt((np.square(normal).mean(others, keepdims=True) if self.training else var) + 1e-5)
        normal /= deviation
        z = normal * weight
        z += bias
        if self.residual:
            z += inputs["residual"]
        y, activation_backward = activate_in_numpy(z, self.activation)

        def backward(dy: Array) -> Arrays:
            dz = activation_backward(dy)
            dbias, dweight = dz.sum(others, keepdims=True), (dz * normal).sum(others, keepdims=True)
            count = x.size // weight.size
            dx = weight / deviation * (dz - dbias / count - normal * (dweight / count))
            return {"dx": dx, "dweight": dweight, "dbias": dbias}

        return y, backward
