"""Row convolution as workloads, with its sweeps and its forms in other libraries."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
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
)
from eaves.ops.row_conv import reference

_CONTEXTS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 20, 24, 32, 33, 48, 64, 65, 80, 96, 128)
_MOST_UNROLLED_TAPS = 32  # Past this, compiling a sum of shifted rows takes minutes.


def _packed(size: int, name: str, shortest: int, longest: int, **options: object) -> Workload:
    """As many float32 sequences as fill `size` bytes."""
    width = 1024
    sequences = max(1, round(size / (width * 4 * (shortest + longest) / 2)))
    lengths = {"sequences": sequences, "shortest": shortest, "longest": longest}
    return {"name": name, "op": "row_conv", **lengths, "width": width, "context": 20, "lookback": 0, **options}


def _contexts(size: int) -> Iterator[Workload]:
    for dtype in ("float32", "bfloat16"):
        for context in _CONTEXTS:
            name = f"rowconv-{dtype}-{context}"
            yield _packed(size, name, 200, 1600, context=context, dtype=dtype, series=dtype, position=context)


def _shapes(size: int) -> Iterator[Workload]:
    half_of_the_rows = size // (1024 * 4 * 2)
    yield _packed(size, "rowconv-mixed", 200, 1600)
    yield _packed(size, "rowconv-two-long", half_of_the_rows, half_of_the_rows)
    yield _packed(size, "rowconv-many-short", 20, 40)
    yield _packed(size, "rowconv-context-covers", 20, 40, context=79, lookback=39)
    yield _packed(size, "rowconv-context-far-longer", 20, 40, context=4001, lookback=2000)
    causal = {"context": 4, "lookback": 3}
    mamba = {"layout": "transposed", **causal}
    yield batch_of(size, "rowconv-padded", "row_conv", [2048, 2048], "bfloat16", **causal)
    yield batch_of(size, "rowconv-transposed", "row_conv", [2048, 2048], "bfloat16", **mamba)
    yield batch_of(size, "rowconv-mamba", "row_conv", [2048, 2048], "bfloat16", bias=True, activation="silu", **mamba)
    for model, context in (("conformer", 31), ("quartznet", 51)):
        centred = {"layout": "transposed", "context": context, "lookback": context // 2}
        yield batch_of(size, f"rowconv-{model}", "row_conv", [1001, 512], "float32", **centred)


def _activations(size: int) -> Iterator[Workload]:
    for layout in ("contiguous", "transposed"):
        for activation in ACTIVATIONS:
            options = {"layout": layout, "context": 4, "lookback": 3, "bias": True, "activation": activation}
            yield batch_of(size, f"rowconv-{activation}-{layout}", "row_conv", [2048, 2048], "bfloat16", **options)


@dataclass(kw_only=True)
class RowConv(Layer):
    """Either `sequences` of `shortest` to `longest` rows of `width`, packed; or a `shape`, with no boundaries."""

    op = "row_conv"
    reference: ClassVar[Any] = reference
    sweeps: ClassVar = {"rowconv-contexts": _contexts, "rowconv-shapes": _shapes, "rowconv-activations": _activations}

    sequences: int = 0
    shortest: int = 1
    longest: int = 1
    width: int = 0
    context: int = 4
    lookback: int = 0
    bias: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        self.lengths = np.random.default_rng(0).integers(self.shortest, self.longest, self.sequences, endpoint=True)
        if self.sequences:
            self.shape = (int(self.lengths.sum()), self.width)
        super().__post_init__()

    def check_options(self) -> None:
        super().check_options()
        if len(self.shape) not in (2, 3) or not 0 <= self.lookback < self.context:
            raise ValueError("shape should have two or three axes, and lookback should lie in [0, context).")

    @property
    def differentiable(self) -> list[str]:
        return ["x", "weight", "bias"] if self.bias else ["x", "weight"]

    @property
    def independent_axes(self) -> list[int]:
        return [len(self.shape) - 1]

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        values = (random.standard_normal((self.context + 1, self.shape[-1])) / self.context**0.5).astype(self.dtype)
        parameters = {"weight": values[1:]}
        if self.bias:
            parameters["bias"] = values[0]
        if self.sequences:
            parameters["starts"] = np.cumsum([0, *self.lengths], dtype=np.int32)
        return parameters

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return self._call(library.row_conv, inputs)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result = self.forward(inputs, library)
        return {"y": result, **self._call(library.row_conv_backward, inputs, inputs["dy"])._asdict()}

    def _call(self, function: Any, inputs: Arrays, *leading: Array) -> Any:
        arguments = *leading, inputs["x"], inputs["weight"], inputs.get("starts")
        return function(*arguments, lookback=self.lookback, bias=inputs.get("bias"), activation=self.activation)

    @staticmethod
    def draw(random: Random) -> Workload:
        context = random.choice((3, 4, 4, 7, 9, 15, 20, 31))
        return {
            "shape": [random.choice((50, 128, 375, 512, 1001)), random.choice((80, 144, 256, 512, 768, 1536))],
            "layout": random.choice(("contiguous", "transposed")),
            "context": context,
            "lookback": random.choice((0, context // 2, context - 1)),
            "bias": random.random() < 0.5,
            "activation": random.choice((None, "silu")),
        }

    def in_pytorch(self, device: Any) -> list[Form]:
        """A depthwise convolution. Packed sequences are first moved apart, which wastes less than padding them."""
        import torch
        import torch.nn.functional as F

        context, lookback, width, activation = self.context, self.lookback, self.shape[-1], self.activation
        sequence = self._sequence_of_rows(device)
        spread_rows = torch.arange(len(sequence), device=device) + sequence * (context - 1)
        spread_length = self.shape[-2] + self.sequences * (context - 1)
        padding = max(lookback, context - 1 - lookback)
        first = padding - lookback

        def form(inputs: Arrays, channels_last: bool) -> Array:
            x, is_packed = inputs["x"], "starts" in inputs
            if is_packed:
                x = x.new_zeros(spread_length, width).index_copy_(0, spread_rows, x)
            planes = x.reshape(-1, 1, *x.shape[-2:]).permute(0, 3, 1, 2)
            planes = planes.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
            weight = inputs["weight"].T.contiguous().view(width, 1, 1, context)
            z = F.conv2d(planes, weight, inputs.get("bias"), padding=(0, padding), groups=width)
            z = z[:, :, 0, first : first + x.shape[-2]].mT.reshape(x.shape)
            z = z.index_select(0, spread_rows) if is_packed else z
            return activate_in_pytorch(z, activation)

        return [partial(form, channels_last=False), partial(form, channels_last=True)]

    def for_compiler(self, device: Any) -> list[Form]:
        return [self._shifted_rows(device)] if self.context <= _MOST_UNROLLED_TAPS else super().for_compiler(device)

    def _shifted_rows(self, device: Any) -> Form:
        """A masked sum of shifted rows, which the compiler fuses into one kernel."""
        import torch.nn.functional as F

        context, lookback, time, activation = self.context, self.lookback, self.shape[-2], self.activation
        edges = (0, 0, lookback, context - 1 - lookback)
        sequence = self._sequence_of_rows(device)[:, None]
        padded_sequence = F.pad(sequence, edges, value=-1)

        def form(inputs: Arrays) -> Array:
            padded, z = F.pad(inputs["x"], edges), inputs.get("bias", 0)
            for tap in range(context):
                term = inputs["weight"][tap] * padded[..., tap : tap + time, :]
                z = z + (term * (padded_sequence[tap : tap + time] == sequence) if "starts" in inputs else term)
            return activate_in_pytorch(z, activation)

        return form

    def _sequence_of_rows(self, device: Any) -> Array:
        import torch

        return torch.repeat_interleave(torch.tensor(self.lengths)).to(device)

    def in_numpy(self, inputs: Arrays) -> Step:
        x, weight = inputs["x"], inputs["weight"]
        # For each sequence and tap: the rows that it adds to, and the rows that it reads.
        reads = [
            (
                tap,
                np.s_[..., max(first, first - shift) : min(stop, stop - shift), :],
                np.s_[..., max(first, first + shift) : min(stop, stop + shift), :],
            )
            for first, stop in pairwise(map(int, inputs.get("starts", [0, x.shape[-2]])))
            for tap, shift in enumerate(range(-self.lookback, self.context - self.lookback))
            if abs(shift) < stop - first
        ]
        z = np.full_like(x, inputs.get("bias", 0))
        for tap, targets, sources in reads:
            z[targets] += weight[tap] * x[sources]
        y, activation_backward = activate_in_numpy(z, self.activation)

        def backward(dy: Array) -> Arrays:
            dz, dx, dweight = activation_backward(dy), np.zeros_like(x), np.zeros_like(weight)
            rows = tuple(range(x.ndim - 1))
            for tap, targets, sources in reads:
                dx[sources] += weight[tap] * dz[targets]
                dweight[tap] += (dz[targets] * x[sources]).sum(rows)
            return {"dx": dx, "dweight": dweight, "dbias": dz.sum(rows) if self.bias else None}

        return y, backward
