"""Local response normalization as workloads, with its sweeps and its forms in other libraries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar

import numpy as np

import eaves
from eaves.bench.devices.base import Array
from eaves.bench.layers.base import Arrays, Form, Layer, Step, Workload, batch_of, draw_layout
from eaves.ops.lrn import reference


def _shapes(size: int) -> Iterator[Workload]:
    for suffix, layout in (("nchw", "contiguous"), ("nhwc", "channels_last")):
        yield batch_of(size, f"lrn-3-channels-{suffix}", "lrn", [3, 224, 224], "float32", layout=layout)
        yield batch_of(size, f"lrn-any-beta-{suffix}", "lrn", [96, 55, 55], "float32", layout=layout, beta=0.6)
        for region in ("across", "within"):
            for window in (3, 5, 7, 9, 15, 17, 31):
                name = f"lrn-{region}-{window}-{suffix}"
                yield batch_of(size, name, "lrn", [96, 55, 55], "float32", layout=layout, size=window, region=region)
    for channels in (96, 33, 3):
        for window in (3, 5):
            name, options = f"lrn-within-{window}-half-{channels}", {"layout": "channels_last", "region": "within"}
            yield batch_of(size, name, "lrn", [channels, 55, 55], "float16", size=window, **options)


@dataclass(kw_only=True)
class Lrn(Layer):
    op = "lrn"
    reference: ClassVar[Any] = reference
    sweeps: ClassVar = {"lrn-shapes": _shapes}

    size: int | Sequence[int] = 5
    alpha: float = 1.0  # The usual 1e-4 costs the same, but would hide a wrong window from the check.
    beta: float = 0.75
    k: float = 1.0
    region: str = "across"

    def check_options(self) -> None:
        self.forward({"x": np.empty([0] * len(self.shape))})

    @property
    def reach(self) -> tuple[int, ...]:
        """How far the window reaches before and after an element."""
        return ((self.size - 1) // 2, self.size // 2) if isinstance(self.size, int) else tuple(self.size)

    @property
    def length(self) -> int:
        return sum(self.reach) + 1

    @property
    def is_centred(self) -> bool:
        return len(set(self.reach)) == 1

    @property
    def window_axes(self) -> list[int]:
        return [1] if self.region == "across" else self._other_axes([0, 1])

    @property
    def independent_axes(self) -> list[int]:
        return self._other_axes(self.window_axes)

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return library.lrn(inputs["x"], self.size, self.alpha, self.beta, self.k, region=self.region)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        arguments = inputs["dy"], inputs["x"], self.size, self.alpha, self.beta, self.k
        return {"y": self.forward(inputs, library), "dx": library.lrn_backward(*arguments, region=self.region)}

    @staticmethod
    def draw(random: Random) -> Workload:
        side, region = random.choice((13, 16, 27, 32, 55, 56)), random.choice(("across", "across", "within"))
        return {
            "shape": [random.choice((3, 32, 64, 96, 192, 256)), side, side],
            "layout": draw_layout(random),
            "size": random.choice((3, 5, 5, 9, 11) if region == "across" else (3, 5)),
            "region": region,
            "beta": random.choice((0.75, 0.75, 0.5)),
        }

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch.nn.functional as F

        size, alpha, beta, k = self.length, self.alpha, self.beta, self.k
        if not self.is_centred:  # PyTorch's even window leans the other way.
            return []
        if self.region == "across":
            return [lambda inputs: F.local_response_norm(inputs["x"], size, alpha, beta, k)]
        average = getattr(F, f"avg_pool{len(self.window_axes)}d")
        return [lambda inputs: inputs["x"] * (k + alpha * average(inputs["x"].square(), size, 1, size // 2)) ** -beta]

    def in_numpy(self, inputs: Arrays) -> Step:
        def window_sum(values: Array, before: int) -> Array:
            for axis in self.window_axes:
                edges = [
                    (before, self.length - 1 - before) if other == axis else (0, 0) for other in range(values.ndim)
                ]
                windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, edges), self.length, axis)
                values = sum(windows[..., offset] for offset in range(self.length))
            return values

        x, a = inputs["x"], self.alpha / self.length ** len(self.window_axes)
        before, after = self.reach
        scale = self.k + a * window_sum(x * x, before)
        power = scale**-self.beta
        y = x * power
        return y, lambda dy: {"dx": dy * power - 2 * a * self.beta * x * window_sum(dy * y / scale, after)}
