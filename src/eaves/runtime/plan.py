"""Plans: the allocations and launches that serve a call, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from eaves.runtime.dtypes import DType, compute_type, float32, float64
from eaves.runtime.view import Shape, View, contiguous_strides, strides_like

_SHORTEST_STREAM_BYTES = 1024


@dataclass(frozen=True)
class Target:
    """What a planner may know of a device."""

    backend: str
    """cpu, cuda or opencl."""
    name: str
    cache_bytes: int
    """The last level of cache."""
    vector_bytes: int = 16
    fp64: bool = True

    vector_registers: int = 16
    """CPU only. The rest is for GPUs."""

    units: int = 1
    """Multiprocessors."""
    max_threads: int = 256
    """In one group."""
    shared_bytes: int = 32768
    """For one group. On CUDA, anything past 48 KB must be asked for with `Grid.shared_bytes`."""
    arch: int = 0
    """NVIDIA's compute capability, such as 90, under either runtime: inline PTX works. Else 0."""
    max_cluster: int = 1
    subgroups: bool = False


@dataclass(frozen=True)
class Tasks:
    """The geometry of a CPU launch. Tasks must not depend on the thread count, so that results do not."""

    count: int
    nbytes: int
    """About how much memory the launch moves (more, if it is bound by arithmetic): decides if threads pay."""


@dataclass(frozen=True)
class Grid:
    """The geometry of a GPU launch."""

    groups: int
    threads: int
    cluster: int = 1
    """Groups per thread-block cluster."""
    resident: int = 1
    """On CUDA, cap the registers so that this many groups fit on one multiprocessor."""
    shared_bytes: int = 0
    """The size of the kernel's `DYNAMIC_SHARED` array."""
    early: bool = False
    """May start while the launch before it drains. The kernel must call `await_previous_kernel`."""
    cooperative: bool = False
    """CUDA only: all groups are resident at once."""


@dataclass(frozen=True)
class GpuKernel:
    path: Path
    name: str


CpuKernel = Callable[..., None]
Argument = View | int | float | tuple[int, ...] | None


@dataclass(frozen=True)
class Launch:
    backend: str
    code: CpuKernel | GpuKernel = field(repr=False)
    geometry: Tasks | Grid
    constants: Mapping[str, Any]
    arguments: Mapping[str, Argument] = field(repr=False)
    real: DType

    @property
    def kernel(self) -> str:
        return self.code.name if isinstance(self.code, GpuKernel) else self.code.__name__


class Plan:
    """Records what a planner asks for. Nothing runs until the planner has returned, so its errors come first."""

    def __init__(self, target: Target, operands: int) -> None:
        self.target = target
        self.real = float32
        self.operands = operands
        self.buffers: list[View] = []
        self.launches: list[Launch] = []

    @property
    def on_cpu(self) -> bool:
        return self.target.backend == "cpu"

    @property
    def lanes(self) -> int:
        """How many reals a CPU vector holds."""
        return self.target.vector_bytes // self.real.itemsize

    def back_end(self, package: str | None) -> ModuleType:
        """The `cpu` or `gpu` module of an operation's package. Neither is imported before it is needed."""
        return import_module(".cpu" if self.on_cpu else ".gpu", package)

    def streams(self, nbytes: int, run_bytes: int = _SHORTEST_STREAM_BYTES) -> bool:
        """Whether results of this size, written in runs of that size, had better go round the cache."""
        return nbytes > self.target.cache_bytes // 2 and run_bytes >= _SHORTEST_STREAM_BYTES

    def compute_in(self, *dtypes: DType) -> None:
        """Have the launches from here on compute in the type that these types need."""
        self.real = compute_type(*dtypes)
        if self.real == float64 and not self.target.fp64:
            raise TypeError(f"{self.target.name} has no float64: use float32")

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        """A new array: a result if the planner returns it, else scratch space."""
        return self._allocate(shape, contiguous_strides(shape, order), dtype)

    def empty_like(self, view: View, dtype: DType | None = None) -> View:
        return self._allocate(
            view.shape, strides_like(view.shape, view.strides), view.dtype if dtype is None else dtype
        )

    def launch(
        self,
        code: CpuKernel | GpuKernel,
        geometry: Tasks | Grid,
        constants: Mapping[str, Any] | None = None,
        /,
        **arguments: Argument,
    ) -> None:
        """Each set of constants is compiled anew; arguments are matched to the kernel's parameters by name."""
        if geometry.count if isinstance(geometry, Tasks) else geometry.groups:
            self.launches.append(Launch(self.target.backend, code, geometry, constants or {}, arguments, self.real))

    def _allocate(self, shape: Shape, strides: Shape, dtype: DType) -> View:
        self.buffers.append(View(self.operands + len(self.buffers), dtype, tuple(shape), strides))
        return self.buffers[-1]
