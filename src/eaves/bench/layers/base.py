"""What the benchmark must know of a layer: its inputs, how Eaves and its peers compute it, and how to check it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from random import Random
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves.bench.devices.base import Array, Call, Device
from eaves.ops.common import activations
from eaves.runtime.dtypes import BY_NAME

Workload = dict[str, Any]
Arrays = dict[str, Array]
Slices = tuple[slice, ...]
Form = Callable[[Arrays], Array]
"""A layer in PyTorch, from its inputs to `y`."""
Step = tuple[Array, Callable[[Array], Arrays]]
"""A layer in NumPy: `y`, and the function from `dy` to the gradients."""
Sweep = Callable[[int], Iterator[Workload]]
"""It takes the bytes in one tensor. Workloads with a `series` and a `position` are charted as lines."""

DTYPES = ("float16", "bfloat16", "float32", "float64")
LAYOUTS = ("contiguous", "channels_last", "transposed")


@dataclass(kw_only=True)
class Layer(ABC):
    """One workload. The fields are the keys that a workload of this layer may have.

    `forward` and `train` take the module to call: Eaves itself, or the definitions, which are called alike.
    """

    op: ClassVar[str]
    """The layer's name in a workload."""
    reference: ClassVar[Any]
    """The module that holds its float64 definitions."""
    sweeps: ClassVar[dict[str, Sweep]] = {}
    needs_tensors: ClassVar[bool] = False
    """Whether it runs only on PyTorch's tensors."""

    shape: Sequence[int] = ()
    dtype: str = "float32"
    layout: str = "contiguous"  # "transposed" swaps the last two axes in memory.

    def __post_init__(self) -> None:
        for key, choices in (("dtype", DTYPES), ("layout", LAYOUTS)):
            if getattr(self, key) not in choices:
                raise ValueError(f"{key} is {getattr(self, key)!r}, and should be one of {', '.join(choices)}.")
        if min(self.shape, default=0) < 1:
            raise ValueError(f"shape is {self.shape}, and should be a list of positive lengths.")

    def check_options(self) -> None:
        """Raise `ValueError` or `TypeError` for options that Eaves would refuse, before anything is timed."""
        self.sample_slices(1)  # This resolves the axes.
        activations.lookup(getattr(self, "activation", None))

    @property
    def tensor_size(self) -> int:
        return prod(self.shape) * BY_NAME[self.dtype].itemsize

    @property
    def result_shape(self) -> Sequence[int]:
        """That of y and dy, if they have the axes of x."""
        return self.shape

    @property
    def copy_size(self) -> int:
        """The bytes of one pass."""
        return self.tensor_size

    @property
    def memory_order(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        axes = list(range(len(self.shape)))
        if self.layout == "channels_last":
            return axes[:1] + axes[2:] + axes[1:2]
        return axes[:-2] + axes[-2:][::-1] if self.layout == "transposed" else axes

    @property
    def tensors(self) -> list[str]:
        """The inputs of forward that are shaped like x."""
        return ["x"]

    @property
    def upstream(self) -> list[str]:
        """The gradients that backward gets, one for each result of forward. Several results come as a tuple."""
        return ["dy"]

    @property
    def differentiable(self) -> list[str]:
        return self.tensors

    @property
    def passes(self) -> dict[str, float]:
        """For each phase, the fewest tensors that must be read or written."""
        return {"forward": 1 + len(self.tensors), "train": 3 + 2 * len(self.tensors)}

    @property
    @abstractmethod
    def independent_axes(self) -> list[int]:
        """A slice along these can be checked without the rest."""

    def floors(self, device: Device) -> list[Call]:
        """Ways to do the least work that two passes need. The fastest counts."""
        return device.copies(self.copy_size)

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        """The inputs that are not shaped like x. A layer whose result is not shaped like x lists `dy` here."""
        return {}

    @abstractmethod
    def forward(self, inputs: Arrays, library: Any = eaves) -> Array: ...

    @abstractmethod
    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        """`y` and the gradients, as `dx` and so on. The definitions are given the `y` under test, as backward was."""

    @staticmethod
    @abstractmethod
    def draw(random: Random) -> Workload:
        """Options as a real model might have them, and as `shape` that of one sample. The sweep adds a batch."""

    @abstractmethod
    def in_pytorch(self, device: Any) -> list[Form]:
        """The ordinary ways to write the layer in PyTorch. The fastest counts."""

    def for_compiler(self, device: Any) -> list[Form]:
        """The ways that suit `torch.compile`."""
        return self.in_pytorch(device)[:1]

    @abstractmethod
    def in_numpy(self, inputs: Arrays) -> Step:
        """The layer as one would write it in NumPy: in the input's own type, with no care for special values."""

    def sample_slices(self, size: int) -> Slices:
        """About `size` elements of x to check: evenly spaced, and up to the last index, where a kernel's tail is."""
        slices = [slice(None)] * len(self.shape)
        axes = sorted(self.independent_axes, key=lambda axis: self.shape[axis])
        room = size * prod(self.shape[axis] for axis in axes) / prod(self.shape)
        for done, axis in enumerate(axes):
            last = self.shape[axis] - 1
            count = max(1, min(last + 1, int(room ** (1 / (len(axes) - done)))))
            step = last // (count - 1) if count > 1 else 1
            slices[axis] = slice(last - step * (count - 1), None, step)
            room /= count
        return tuple(slices)

    def sample_small(self, name: str, host: NDArray[Any], slices: Slices) -> NDArray[Any]:
        """The part that goes with `x[slices]`, of an input or a result that is not shaped like x.

        By default integers stay whole, and the last axis of other arrays runs over the independent axes, flattened.
        """
        if host.dtype.kind == "i":
            return host
        axes = self.independent_axes
        channels = np.arange(host.shape[-1]).reshape([self.shape[axis] for axis in axes])
        return host[..., channels[tuple(slices[axis] for axis in axes)].ravel()]

    def checked_on(self, slices: Slices) -> list[str]:
        """The inputs whose gradients the definition can give from `x[slices]` alone."""
        return self.differentiable

    def on_sample(self, slices: Slices) -> "Layer":
        """The layer that the definition computes on `x[slices]`."""
        return self

    def _axes(self, axis: int | Sequence[int]) -> tuple[int, ...]:
        return np.lib.array_utils.normalize_axis_tuple(axis, len(self.shape))

    def _other_axes(self, axes: Sequence[int]) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in axes]


ACTIVATIONS = [name for name in activations.NAMES if name and name == activations.lookup(name).name]


def batch_of(size: int, name: str, op: str, sample: Sequence[int], dtype: str, /, **options: object) -> Workload:
    """As many samples as fill `size` bytes."""
    batch = max(1, size // (prod(sample) * BY_NAME[dtype].itemsize))
    return {"name": name, "op": op, "shape": [batch, *sample], "dtype": dtype, **options}


def draw_layout(random: Random) -> str:
    """One of the two layouts that images have."""
    return random.choice(("contiguous", "channels_last"))


def activate_in_pytorch(z: Array, activation: str | None) -> Array:
    """ReLU works in place, as it does in most models."""
    import torch

    record = activations.lookup(activation)
    return z.relu_() if activation == "relu" else record.pytorch.forward(torch, z, record.slope)


def activate_in_numpy(z: Array, activation: str | None) -> tuple[Array, Callable[[Array], Array]]:
    """The result, and the function from `dy` to `dz`. The common activations skip the definition's extra work."""
    if activation is None:
        return z, lambda dy: dy
    if activation == "relu":
        return np.maximum(z, 0, out=z), lambda dy: dy * (z > 0)
    if activation == "silu":
        sigmoid = 1 / (1 + np.exp(-z))
        return z * sigmoid, lambda dy: dy * sigmoid * (1 + z * (1 - sigmoid))
    record = activations.lookup(activation)
    forward, backward = record.reference
    return forward(np, z, record.slope), lambda dy: backward(np, dy, z, record.slope).value
