"""Row convolution on `(batch, width, time)`: a depthwise `Conv1d`, and the two functions of `causal-conv1d`.

Only tensors have a public way to the last two, so other arrays go to the planners.
"""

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
)
from eaves.ops.row_conv import decoding, planner, reference
from eaves.ops.row_conv.op import filter_of
from eaves.ops.row_conv.problem import Inputs, Targets, Wanted
from eaves.runtime.accuracy import Expected
from eaves.runtime.arrays import is_tensor


def _turned(array: Any) -> Any:
    """Swap width and time, in an array of any kind or in an expected one."""
    if isinstance(array, Expected):
        return Expected(*(_turned(each) if np.ndim(each) else each for each in vars(array).values()))
    return array.mT if is_tensor(array) else array.transpose((0, 2, 1))


def _shapes(size: int) -> Iterator[Workload]:
    for context in (4, 9, 31):
        for time in (50, 128, 1001):
            yield batch_of(
                size, f"depthwise-{context}-by-{time}", "depthwise", [512, time], "bfloat16", context=context
            )
        options = {"context": context, "bias": True, "activation": "silu"}
        yield batch_of(size, f"depthwise-{context}-silu", "depthwise", [512, 750], "bfloat16", **options)
    for layout in ("contiguous", "transposed"):
        for width in (3, 257):
            name = f"depthwise-width-{width}-{layout}"
            yield batch_of(size, name, "depthwise", [width, 4000], "bfloat16", layout=layout, context=7)
        for dilation in (2, 3, 16, 512):
            name = f"depthwise-dilation-{dilation}-{layout}"
            yield batch_of(size, name, "depthwise", [512, 4000], "float32", layout=layout, dilation=dilation)


@dataclass(kw_only=True)
class _Convolution(Layer):
    reference: ClassVar[Any] = reference

    context: int = 4
    bias: bool = False
    activation: str | None = None

    def check_options(self) -> None:
        if len(self.shape) != 3 or self.context < 1:
            raise ValueError("shape should be (batch, width, time), and context should be 1 or more.")
        super().check_options()

    @property
    def differentiable(self) -> list[str]:
        return ["x", "weight", "bias"] if self.bias else ["x", "weight"]

    @property
    def independent_axes(self) -> list[int]:
        return [1]

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        values = random.standard_normal((self.shape[1], 1, self.context + 1)) / self.context**0.5
        weight, bias = (np.ascontiguousarray(each, self.dtype) for each in (values[..., 1:], values[:, 0, 0]))
        return {"weight": weight, "bias": bias} if self.bias else {"weight": weight}

    def sample_small(self, name: str, host: NDArray[Any], slices: Slices) -> NDArray[Any]:
        return host if name == "seq_idx" else host[slices[1]]

    def _in_numpy(self, inputs: Arrays, shifts: range) -> Step:
        """`shifts` says how far from its result each tap reads."""
        x, weight, time = inputs["x"], inputs["weight"], self.shape[2]
        numbers, z, reads = inputs.get("seq_idx"), np.zeros_like(x), []
        for tap, shift in enumerate(shifts):
            targets, sources = (np.s_[..., max(each, 0) : max(time + min(each, 0), 0)] for each in (-shift, shift))
            counts = 1 if numbers is None else (numbers[targets] == numbers[sources])[:, None]
            z[targets] += weight[..., tap] * x[sources] * counts
            reads.append((tap, targets, sources, counts))
        y, activation_backward = activate_in_numpy(z + inputs["bias"][:, None] if self.bias else z, self.activation)

        def backward(dy: Array) -> Arrays:
            dz, dx, dweight = activation_backward(dy), np.zeros_like(x), np.zeros_like(weight)
            for tap, targets, sources, counts in reads:
                dx[sources] += weight[..., tap] * dz[targets] * counts
                dweight[:, 0, tap] = (dz[targets] * x[sources] * counts).sum((0, 2))
            return {"dx": dx, "dweight": dweight, "dbias": dz.sum((0, 2)) if self.bias else None}

        return y, backward


@dataclass(kw_only=True)
class Depthwise(_Convolution):
    """The result has the length of x, and the filter is centred."""

    op = "depthwise"
    sweeps: ClassVar = {"depthwise-shapes": _shapes}

    context: int = 3
    dilation: int = 1

    def check_options(self) -> None:
        super().check_options()
        filter_of(0, self.activation, self.dilation)

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        return _turned(library.row_conv(_turned(inputs["x"]), inputs["weight"], **self._options(inputs)))

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result, arguments = self.forward(inputs, library), (_turned(inputs["dy"]), _turned(inputs["x"]))
        gradients = library.row_conv_backward(*arguments, inputs["weight"], **self._options(inputs))
        return {"y": result, **gradients._asdict(), "dx": _turned(gradients.dx)}

    def _options(self, inputs: Arrays) -> dict[str, Any]:
        lookback, bias = (self.context - 1) // 2, inputs.get("bias")
        return {"lookback": lookback, "dilation": self.dilation, "bias": bias, "activation": self.activation}

    @staticmethod
    def draw(random: Random) -> Workload:
        context = random.choice((3, 3, 5, 7, 9, 15, 31, 33))
        return {
            "shape": [random.choice((64, 144, 256, 512, 1024)), random.choice((50, 128, 375, 750, 1001))],
            "context": context,
            "dilation": random.choice((1, 2, 8, 32)) if context == 3 else 1,
            "bias": random.random() < 0.5,
            "activation": random.choice((None, None, "relu")),
        }

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch.nn.functional as F

        padding, skipped = self.context // 2 * self.dilation, (1 - self.context % 2) * self.dilation

        def form(inputs: Arrays) -> Array:
            x = inputs["x"]
            z = F.conv1d(x, inputs["weight"], inputs.get("bias"), 1, padding, self.dilation, x.shape[1])
            return activate_in_pytorch(z[..., skipped:] if skipped else z, self.activation)

        return [form]

    def in_numpy(self, inputs: Arrays) -> Step:
        first = -((self.context - 1) // 2) * self.dilation
        return self._in_numpy(inputs, range(first, first + self.context * self.dilation, self.dilation))


@dataclass(kw_only=True)
class CausalConv1d(_Convolution):
    """`causal_conv1d_fn`, with a `seq_idx` that cuts each sample into sequences of about `mean_length`."""

    op = "causal_conv1d"

    mean_length: int = 512

    def check_options(self) -> None:
        super().check_options()
        if self.context > 32 or self.mean_length < 1:
            raise ValueError("context should be 32 or less, and mean_length should be 1 or more.")

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        batch, _, time = self.shape
        seq_idx = np.cumsum(random.random((batch, time)) < 1 / self.mean_length, 1, np.int32)
        return super().parameters(random) | {"seq_idx": seq_idx}

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        if library is reference:
            return _turned(reference.row_conv(_turned(inputs["x"]), inputs["weight"], **self._options(inputs)))
        if not is_tensor(inputs["x"]):
            return _turned(planner.forward(*self._inputs(inputs), None, self._filter, None, 0.0, False)[0])
        from eaves.compat import causal_conv1d_fn

        weight = inputs["weight"].squeeze(1)
        return causal_conv1d_fn(inputs["x"], weight, inputs.get("bias"), inputs["seq_idx"], activation=self.activation)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        result, given, dy = self.forward(inputs, library), self._inputs(inputs), _turned(inputs["dy"])
        gradients: Any
        if library is reference:
            gradients = reference.row_conv_backward(dy, given.x, given.weight, **self._options(inputs))
        else:
            gradients = planner.backward(*given, dy, *Targets(), self._filter, Wanted(True, True, True, False), 0.0)
        dx, dweight, dbias, _ = gradients
        return {"y": result, "dx": _turned(dx), "dweight": dweight, "dbias": dbias}

    @property
    def _filter(self) -> Any:
        return filter_of(self.context - 1, self.activation)

    def _inputs(self, inputs: Arrays) -> Inputs:
        return Inputs(_turned(inputs["x"]), inputs["weight"], inputs.get("bias"), seq_idx=inputs["seq_idx"])

    def _options(self, inputs: Arrays) -> dict[str, Any]:
        arrays = {"bias": inputs.get("bias"), "seq_idx": inputs["seq_idx"]}
        return {"lookback": self.context - 1, "activation": self.activation, **arrays}

    @staticmethod
    def draw(random: Random) -> Workload:
        return {
            "shape": [random.choice((768, 1536, 2304)), random.choice((128, 512, 1001))],
            "layout": random.choice(("contiguous", "transposed")),
            "context": random.choice((3, 4, 4)),
            "bias": random.random() < 0.5,
            "activation": random.choice((None, "silu", "silu")),
        }

    def in_pytorch(self, device: Any) -> list[Form]:
        """A masked sum of shifted inputs, since a convolution cannot keep the sequences apart."""
        import torch.nn.functional as F

        def form(inputs: Arrays) -> Array:
            time, numbers = self.shape[2], inputs["seq_idx"][:, None]
            padded, padded_numbers = (F.pad(each, (self.context - 1, 0)) for each in (inputs["x"], numbers))
            z = inputs["bias"][:, None] if self.bias else 0
            for tap in range(self.context):
                counts = padded_numbers[..., tap : tap + time] == numbers
                z = z + inputs["weight"][..., tap] * padded[..., tap : tap + time] * counts
            return activate_in_pytorch(z, self.activation)

        return [form]

    def in_numpy(self, inputs: Arrays) -> Step:
        return self._in_numpy(inputs, range(1 - self.context, 1))


@dataclass(kw_only=True)
class DecodeStep(_Convolution):
    """`causal_conv1d_update` with a state of `context` steps. That repeats x, so that every call leaves it the same."""

    op = "decode_step"

    bias: bool = True
    activation: str | None = "silu"

    @property
    def passes(self) -> dict[str, float]:
        return {"forward": 2}

    @property
    def copy_size(self) -> int:
        return self.tensor_size + self.tensor_size // self.shape[2] * self.context

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        x = np.resize(random.standard_normal(65_537).astype(self.dtype), self.shape)
        parameters, state = super().parameters(random), x.take(np.arange(-self.context, 0), 2, mode="wrap")
        return parameters | {"x": x, "conv_state": state, "weight": parameters["weight"][:, 0]}

    def sample_small(self, name: str, host: NDArray[Any], slices: Slices) -> NDArray[Any]:
        return host[:, slices[1]] if name in ("x", "conv_state") else super().sample_small(name, host, slices)

    def forward(self, inputs: Arrays, library: Any = eaves) -> Array:
        arrays = inputs["x"], inputs["conv_state"], inputs["weight"], inputs.get("bias")
        if library is reference:
            return reference.causal_conv1d_update(*arrays, self.activation).y
        if not is_tensor(inputs["x"]):
            filter = filter_of(0, self.activation)
            return decoding.update(*decoding.Arrays(*arrays), filter.activation, filter.slope)
        from eaves.compat import causal_conv1d_update

        return causal_conv1d_update(*arrays, self.activation)

    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        raise ValueError("A decoding step is never trained.")

    @staticmethod
    def draw(random: Random) -> Workload:
        return {"shape": [random.choice((1536, 2304, 5120, 8192)), 1], "context": random.choice((3, 4, 4))}

    def in_pytorch(self, device: Any) -> list[Form]:
        import torch

        def form(inputs: Arrays) -> Array:
            joined = torch.cat([inputs["conv_state"], inputs["x"]], 2)
            inputs["conv_state"].copy_(joined[..., -self.context :])
            z = (joined[..., 1:].unfold(2, self.context, 1) * inputs["weight"][:, None]).sum(3)
            return activate_in_pytorch(z + inputs["bias"][:, None] if self.bias else z, self.activation)

        return [form]

    def in_numpy(self, inputs: Arrays) -> Step:
        joined = np.concatenate([inputs["conv_state"], inputs["x"]], 2)
        inputs["conv_state"][...] = joined[..., -self.context :]
        windows = np.lib.stride_tricks.sliding_window_view(joined[..., 1:], self.context, 2)
        z = np.einsum("bctk,ck->bct", windows, inputs["weight"])
        y, _ = activate_in_numpy(z + inputs["bias"][:, None] if self.bias else z, self.activation)
        return y, lambda dy: {}
