"""Cross entropy and the log-probability as workloads, with their sweep and their forms in other libraries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves.bench.devices.base import Array
from eaves.bench.layers.base import Arrays, Form, Layer, Slices, Step, Workload, batch_of, draw_layout
from eaves.ops.loss import op, reference
from eaves.runtime.accuracy import Expected
from eaves.runtime.dtypes import BY_NAME, compute_type

_VOCABULARIES = (32_000, 50_257, 128_256, 151_936, 262_144)


def _shapes(size: int) -> Iterator[Workload]:
    for classes in (2, 10, 19, 64, 150, 1000, 21_843, 50_257):
        yield batch_of(size, f"loss-{classes}-classes", "cross_entropy", [classes], "bfloat16")
    for classes in (2, 19, 150):
        yield batch_of(size, f"loss-{classes}-planes", "cross_entropy", [classes, 128, 128], "bfloat16", axis=1)
    for rows in (1, 8):
        yield {"name": f"loss-{rows}-rows", "op": "cross_entropy", "shape": [rows, size // rows // 4]}


@dataclass(kw_only=True)
class _Loss(Layer):
    reference: ClassVar[Any] = reference

    axis: int = -1
    scale: float = 1.0
    softcap: float | None = None

    def check_options(self) -> None:
        super().check_options()
        op.checked_options(self.axis, -100, self.scale, self.softcap)

    @cached_property
    def row_axes(self) -> list[int]:
        return self._other_axes(self._axes(self.axis))

    @property
    def independent_axes(self) -> list[int]:
        return self.row_axes

    @property
    def passes(self) -> dict[str, float]:
        return {"forward": 1, "train": 3}

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        rows = [self.shape[axis] for axis in self.row_axes]
        dy = np.asarray(random.uniform(0.5, 1.5, rows), compute_type(BY_NAME[self.dtype]))
        return {"target": np.asarray(random.integers(self.shape[self.axis], size=rows)), "dy": dy}

    def sample_small(self, name: str, host: NDArray[Any], slices: Slices) -> NDArray[Any]:
        return host[tuple(slices[axis] for axis in self.row_axes)] if host.ndim else host

    @staticmethod
    def draw(random: Random) -> Workload:
        side = random.choice((65, 128, 129))
        tokens = {"shape": [random.choice((2, 10, 1000, 21_843, *_VOCABULARIES))]}
        pixels = {"shape": [random.choice((2, 19, 21, 150)), side, side], "axis": 1, "layout": draw_layout(random)}
        return random.choice((tokens, tokens, pixels))

    def _logits_in_pytorch(self, x: Array) -> Array:
        """As models do, this widens half types first."""
        z = x if self.dtype == "float64" else x.float()
        z = z if self.scale == 1 else self.scale * z
        return z if self.softcap is None else self.softcap * (z / self.softcap).tanh()

    def _softmax_in_numpy(self, inputs: Arrays) -> tuple[Array, Array, Array]:
        """The log-probabilities, the derivative of z, and the targets with an axis for the classes."""
        z, slope = self.scale * inputs["x"], self.scale
        if self.softcap is not None:
            tanh = np.tanh(z / self.softcap)
            z, slope = self.softcap * tanh, self.scale * (1 - tanh * tanh)
        z -= z.max(self.axis, keepdims=True)
        z -= np.log(np.exp(z).sum(self.axis, keepdims=True))
        return z, slope, np.expand_dims(inputs["target"], self.axis)


@dataclass(kw_only=True)
class CrossEntropy(_Loss):
    """A reduced loss is checked on the whole of x, so large workloads keep each row's."""

    op = "cross_entropy"
    sweeps: ClassVar = {"loss-shapes": _shapes}

    reduction: str = "none"

    def check_options(self) -> None:
        super().check_options()
        op.for_cross_entropy(op.checked_options(self.axis, -100, 1, None), self.reduction, 0, 0)

    @property
    def independent_axes(self) -> list[int]:
        return self.row_axes if self.reduction == "none" else []

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        drawn = super().parameters(random)
        return drawn if self.reduction == "none" else drawn | {"dy": np.ones((), drawn["dy"].dtype)}

    def forward(self, inputs: Arrays, library: Any = eaves, return_saved: bool = False) -> Array:
        options = {"reduction": self.reduction, "scale": self.scale, "softcap": self.softcap}
        return library.cross_entropy(inputs["x"], inputs["target"], self.axis, return_saved=return_saved, **options)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result, saved = self.forward(inputs, library, return_saved=True)
        return {"y": result, "dx": library.cross_entropy_backward(inputs["dy"], inputs["x"], saved)}

    def in_pytorch(self, device: Any) -> list[Form]:
        from torch.nn.functional import cross_entropy

        def form(inputs: Arrays) -> Array:
            z, target = self._logits_in_pytorch(inputs["x"]), inputs["target"]
            if self.axis % z.ndim == 1:
                return cross_entropy(z, target, reduction=self.reduction)
            rows = z.movedim(self.axis, -1).reshape(target.numel(), -1)
            loss = cross_entropy(rows, target.flatten(), reduction=self.reduction)
            return loss.view_as(target) if self.reduction == "none" else loss

        return [form]

    def in_numpy(self, inputs: Arrays) -> Step:
        log_p, slope, target = self._softmax_in_numpy(inputs)
        losses = -np.take_along_axis(log_p, target, self.axis).squeeze(self.axis)
        divisor = losses.size if self.reduction == "mean" else 1

        def backward(dy: Array) -> Arrays:
            dz = np.exp(log_p)
            np.put_along_axis(dz, target, np.take_along_axis(dz, target, self.axis) - 1, self.axis)
            dz *= slope * (np.expand_dims(dy, self.axis) if dy.ndim else dy) / divisor
            return {"dx": dz}

        return losses if self.reduction == "none" else np.asarray(losses.sum() / divisor), backward


@dataclass(kw_only=True)
class LogProb(_Loss):
    """With the entropy, as reinforcement learning wants it. `y` is the log-probability less the entropy."""

    op = "log_prob"

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        drawn = super().parameters(random)
        return drawn | {"dentropy": np.asarray(-drawn["dy"])}

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return _difference(*self._results(inputs, library, return_saved=False))

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        log_prob, entropy, saved = self._results(inputs, library, return_saved=True)
        dx = library.log_prob_backward(inputs["dy"], inputs["x"], saved, dentropy=inputs["dentropy"])
        return {"y": _difference(log_prob, entropy), "dx": dx}

    def _results(self, inputs: Arrays, library: Any, return_saved: bool) -> Any:
        options = {"scale": self.scale, "softcap": self.softcap, "return_saved": return_saved}
        return library.log_prob(inputs["x"], inputs["target"], self.axis, return_entropy=True, **options)

    def in_pytorch(self, device: Any) -> list[Form]:
        def form(inputs: Arrays) -> Array:
            log_p = self._logits_in_pytorch(inputs["x"]).log_softmax(self.axis)
            log_prob = log_p.gather(self.axis, inputs["target"].unsqueeze(self.axis)).squeeze(self.axis)
            return log_prob + (log_p.exp() * log_p).sum(self.axis)

        return [form]

    def in_numpy(self, inputs: Arrays) -> Step:
        log_p, slope, target = self._softmax_in_numpy(inputs)
        p = np.exp(log_p)
        entropy = -(p * log_p).sum(self.axis, keepdims=True)

        def backward(dy: Array) -> Arrays:
            dz = p * (log_p + (entropy - 1))
            np.put_along_axis(dz, target, np.take_along_axis(dz, target, self.axis) + 1, self.axis)
            dz *= slope * np.expand_dims(dy, self.axis)
            return {"dx": dz}

        return (np.take_along_axis(log_p, target, self.axis) - entropy).squeeze(self.axis), backward


def _difference(log_prob: Any, entropy: Any) -> Any:
    if isinstance(log_prob, Expected):
        return Expected(log_prob.value - entropy.value, log_prob.size + entropy.size)
    return log_prob - entropy
