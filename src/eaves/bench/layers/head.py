"""A language model's head and its mean loss as a workload. Its floor is the three matrix products, and not a copy."""

from dataclasses import dataclass
from math import prod
from random import Random
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves.bench.devices.base import Array, Call, Device
from eaves.bench.layers.base import Arrays, Form, Layer, Step, Workload
from eaves.bench.layers.loss import CrossEntropy
from eaves.ops.loss import reference
from eaves.runtime.dtypes import BY_NAME, compute_type

_DISTINCT_WEIGHTS = 1_000_003  # It is prime, so that no class repeats another.


@dataclass(kw_only=True)
class LinearCrossEntropy(Layer):
    op = "linear_cross_entropy"
    reference: ClassVar[Any] = reference
    needs_tensors = True

    classes: int = 32_000

    def check_options(self) -> None:
        if len(self.shape) != 2 or self.classes < 1:
            raise ValueError("shape should be [rows, features], and classes should be 1 or more.")

    @property
    def copy_size(self) -> int:
        return self.shape[0] * self.classes * BY_NAME[self.dtype].itemsize

    @property
    def passes(self) -> dict[str, float]:
        """The floor counts as two passes, as a copy does, and forward makes one of its three products."""
        return {"forward": 2 / 3, "train": 2}

    @property
    def differentiable(self) -> list[str]:
        return ["x", "linear_weight"]

    @property
    def independent_axes(self) -> list[int]:
        return []

    def floors(self, device: Device) -> list[Call]:
        """The values are random, since a GPU multiplies zeros with less power, and so at a higher clock."""
        values = np.random.default_rng(0).standard_normal(_DISTINCT_WEIGHTS).astype(self.dtype)
        x, weight = (device.tile(values, (rows, self.shape[1]), (0, 1)) for rows in (self.shape[0], self.classes))

        def products() -> tuple[Array, Array]:
            logits = x @ weight.T
            return logits @ weight, logits.T @ x

        return [products]

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        rows, features = self.shape
        shape = self.classes, features
        values = random.normal(0, features**-0.5, min(_DISTINCT_WEIGHTS, prod(shape))).astype(self.dtype)
        dy = np.ones((), compute_type(BY_NAME[self.dtype]))
        return {"linear_weight": np.resize(values, shape), "target": random.integers(self.classes, size=rows), "dy": dy}

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return library.linear_cross_entropy(inputs["x"], inputs["linear_weight"], inputs["target"])

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        raise TypeError("linear_cross_entropy has no backward function, and is trained through autograd")

    @staticmethod
    def draw(random: Random) -> Workload:
        """The sweep's batches are large, so a whole vocabulary would take minutes on a CPU."""
        return {"shape": [random.choice((768, 2048))], "classes": random.choice((1000, 4096))}

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch
        from torch.nn import functional

        def with_logits(inputs: Arrays) -> Array:
            logits = functional.linear(inputs["x"], inputs["linear_weight"])
            return functional.cross_entropy(logits if self.dtype == "float64" else logits.float(), inputs["target"])

        def in_chunks(inputs: Arrays) -> Array:
            tensors = inputs["x"], inputs["linear_weight"], inputs["target"]
            return functional.linear_cross_entropy(*tensors, options=torch.nn.LinearCrossEntropyOptions())

        return [with_logits, in_chunks] if hasattr(torch.nn, "LinearCrossEntropyOptions") else [with_logits]

    def in_numpy(self, inputs: Arrays) -> Step:
        x, weight = inputs["x"], inputs["linear_weight"]
        loss = CrossEntropy(shape=(len(x), self.classes), dtype=self.dtype, reduction="mean")
        y, loss_backward = loss.in_numpy(inputs | {"x": x @ weight.T})

        def backward(dy: Array) -> Arrays:
            dlogits = loss_backward(dy)["dx"]
            return {"dx": dlogits @ weight, "dlinear_weight": dlogits.T @ x}

        return y, backward
