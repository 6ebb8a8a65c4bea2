"""A workload as a layer: its inputs, how Eaves is called on them, and what the definition expects.

The fields of each class are the keys that a workload may have.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import eaves
from eaves.bench.devices.base import Array
from eaves.ops.batch_norm import reference as batch_norm_reference
from eaves.ops.lrn import reference as lrn_reference
from eaves.ops.row_conv import reference as row_conv_reference
from eaves.ops.softmax import reference as softmax_reference
from eaves.runtime.dtypes import BY_NAME, compute_type

Workload = dict[str, Any]
Arrays = dict[str, Array]

DTYPES = ("float16", "bfloat16", "float32", "float64")
LAYOUTS = ("contiguous", "channels_last", "transposed")


@dataclass(kw_only=True)
class Layer(ABC):
    """`forward` and `train` take the module to call: Eaves itself, or the definitions, which are called alike."""

    reference: ClassVar[Any]

    shape: Sequence[int] = ()
    dtype: str = "float32"
    layout: str = "contiguous"  # "transposed" swaps the last two axes in memory

    def __post_init__(self) -> None:
        for key, choices in (("dtype", DTYPES), ("layout", LAYOUTS)):
            if getattr(self, key) not in choices:
                raise ValueError(f"{key} is {getattr(self, key)!r}, and should be one of {', '.join(choices)}.")
        if min(self.shape, default=0) < 1:
            raise ValueError(f"shape is {self.shape}, and should be a list of positive lengths.")

    @property
    def tensor_size(self) -> int:
        return prod(self.shape) * BY_NAME[self.dtype].itemsize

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
    def differentiable(self) -> list[str]:
        return self.tensors

    @property
    def passes(self) -> dict[str, int]:
        """For each phase, the fewest tensors that must be read or written."""
        return {"forward": 1 + len(self.tensors), "train": 3 + 2 * len(self.tensors)}

    @property
    @abstractmethod
    def independent_axes(self) -> list[int]:
        """A slice along these can be checked without the rest."""

    def parameters(self, random: np.random.Generator) -> dict[str, NDArray[Any]]:
        """The small inputs. The last axis of those that hold floats runs over the independent axes, flattened."""
        return {}

    @abstractmethod
    def forward(self, inputs: Arrays, library: Any = eaves) -> Array: ...

    @abstractmethod
    def train(self, inputs: Arrays, library: Any = eaves, y: Array = None) -> Arrays:
        """`y` and the gradients, as `dx` and so on. The definitions are given the `y` under test, as backward was."""

    def _axes(self, axis: int | Sequence[int]) -> tuple[int, ...]:
        return np.lib.array_utils.normalize_axis_tuple(axis, len(self.shape))

    def _other_axes(self, axes: Sequence[int]) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in axes]


@dataclass(kw_only=True)
class Softmax(Layer):
    reference: ClassVar[Any] = softmax_reference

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


@dataclass(kw_only=True)
class Lrn(Layer):
    reference: ClassVar[Any] = lrn_reference

    size: int = 5
    alpha: float = 1.0  # costs the same as the usual 1e-4, which would hide a wrong window from the check
    beta: float = 0.75
    k: float = 1.0
    region: str = "across"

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


@dataclass(kw_only=True)
class BatchNorm(Layer):
    reference: ClassVar[Any] = batch_norm_reference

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
    def passes(self) -> dict[str, int]:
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


@dataclass(kw_only=True)
class RowConv(Layer):
    """Either `sequences` of `shortest` to `longest` rows of `width`, packed; or a `shape`, with no boundaries."""

    reference: ClassVar[Any] = row_conv_reference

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


LAYERS: dict[str, type[Layer]] = {"softmax": Softmax, "lrn": Lrn, "batch_norm": BatchNorm, "row_conv": RowConv}


def layer_of(workload: Workload) -> Layer:
    if workload.get("op") not in LAYERS:
        raise ValueError(f"op is {workload.get('op')!r}, and should be one of {', '.join(LAYERS)}.")
    labels = ("op", "name", "series", "position")
    return LAYERS[workload["op"]](**{key: value for key, value in workload.items() if key not in labels})


def name_of(workload: Workload) -> str:
    return str(workload.get("name", workload.get("op")))
