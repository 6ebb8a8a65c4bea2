"""Plans: the allocations and launches that serve a call, as data that needs no device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from eaves.runtime.dtypes import DType, compute_type, float32, float64
from eaves.runtime.symbolic import pinned
from eaves.runtime.view import Shape, View, contiguous_strides, strides_like

_SHORTEST_NONTEMPORAL_BYTES = 1024
_SHORTEST_RAGGED_ROWS = {2: 16384, 4: 2048, 8: 1024}
"""In elements, by their size. A masked store of halves is the slowest."""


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
    """How many vector registers a CPU core has."""

    # The remaining fields describe GPUs.
    units: int = 1
    """The number of multiprocessors."""
    max_threads: int = 256
    """The most threads of one block."""
    shared_bytes: int = 32768
    """The most shared memory of one block. On CUDA, anything past 48 KB must be asked for with `Grid.shared_bytes`."""
    arch: int = 0
    """NVIDIA's compute capability, such as 90, under either runtime: inline PTX works. Else 0."""
    max_cluster: int = 1
    """The most blocks of one thread-block cluster."""
    subgroups: bool = False
    """Whether OpenCL's sub-group functions work."""
    exclusive: bool = True
    """Whether a launch may count on having every multiprocessor. Beside NCCL or under MPS it may not."""

    # The blocks on one multiprocessor (SM) share these. Where a driver does not report one, an H100's stands in.
    sm_shared_bytes: int = 228 << 10
    sm_registers: int = 65536
    sm_threads: int = 2048
    sm_blocks: int = 32

    @property
    def cooperative(self) -> bool:
        """Whether a plan may use a grid-wide barrier, and so a `Grid.cooperative` launch."""
        return self.backend == "cuda" and self.exclusive


NO_DEVICE = Target("none", "no device", cache_bytes=0)


class LaunchRefused(RuntimeError):
    """A device cannot run a launch that its target allowed, so the call must be planned again.

    Attributes:
        limits: The fields of the target to change for that.
        launched: How many of the call's launches ran before this one.
    """

    def __init__(self, reason: str, limits: Mapping[str, Any] | None = None, launched: int = 0) -> None:
        super().__init__(reason)
        self.limits, self.launched = limits or {}, launched


@dataclass(frozen=True)
class Tasks:
    """The geometry of a CPU launch. Tasks must not depend on the thread count, so that results do not."""

    count: int
    nbytes: int
    """About how much memory the launch moves (more, if it is bound by arithmetic). It sets the thread count."""


@dataclass(frozen=True)
class Grid:
    """The geometry of a GPU launch."""

    blocks: int
    threads: int
    cluster: int = 1
    """Blocks per thread-block cluster."""
    min_blocks: int = 1
    """On CUDA, cap the registers so that this many blocks fit on one multiprocessor."""
    shared_bytes: int = 0
    """The size of the kernel's `DYNAMIC_SHARED` array."""
    dependent_launch: bool = False
    """A programmatic dependent launch: it may start before the previous one ends. See `wait_for_previous_kernel`."""
    cooperative: bool = False
    """All blocks run at once, so that `sync_grid` works. It needs `Target.cooperative`."""


@dataclass(frozen=True)
class GpuKernel:
    """The function `KERNEL name(...)` in a C file."""

    path: Path
    name: str
    layer: str = ""

    @property
    def symbol(self) -> str:
        """The name that the compiled kernel has, and that a profiler shows."""
        return "_".join(filter(None, ("eaves", self.layer, self.name)))


@dataclass(frozen=True)
class Scalar:
    """A real that comes with each call, as an address does. So a new value needs no new plan."""

    slot: int


CpuKernel = Callable[..., None]
Argument = View | Scalar | int | float | tuple[Any, ...] | None
"""What a kernel takes at run time. A named tuple keeps its fields there: see `gpu/source.py`."""


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. `real` is the type that it computes in."""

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
    def is_outline(self) -> bool:
        """Whether only the checks and the layouts of the results are wanted, for PyTorch's fake tensors.

        The planner then returns early, since each comparison of sizes is a reason for `torch.compile` to compile again.
        """
        return self.target is NO_DEVICE

    @property
    def on_cpu(self) -> bool:
        return self.target.backend == "cpu"

    @property
    def lanes(self) -> int:
        """How many reals a CPU vector holds."""
        return self.target.vector_bytes // self.real.itemsize

    def back_end(self, package: str | None) -> ModuleType:
        """The module `cpu.plan` or `gpu.plan` of a layer's package. Neither is imported before it is needed."""
        return import_module(".cpu.plan" if self.on_cpu else ".gpu.plan", package)

    def bypasses_cache(self, nbytes: int, run_bytes: int = _SHORTEST_NONTEMPORAL_BYTES) -> bool:
        """Whether results of this size, written in runs of that size, are better written with non-temporal stores."""
        return nbytes > self.target.cache_bytes // 2 and run_bytes >= _SHORTEST_NONTEMPORAL_BYTES

    def bypasses_cache_by_rows(self, result: View, row: int | None = None) -> bool:
        """The same for runs of `row` elements, by default the last axis. Masked ends make a core fetch their lines."""
        row = row or result.shape[-1]
        is_worth_its_ends = result.has_vectors(self.lanes) or row >= _SHORTEST_RAGGED_ROWS[result.itemsize]
        return is_worth_its_ends and self.bypasses_cache(result.nbytes, row * result.itemsize)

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
        """Record a launch, unless it has no tasks or blocks.

        Args:
            code: The kernel.
            geometry: How its work is divided.
            constants: Its compile-time values. Each distinct set is compiled anew.
            **arguments: Its run-time values, by the names of its parameters.
        """
        if geometry.count if isinstance(geometry, Tasks) else geometry.blocks:
            constants = {name: pinned(value) for name, value in (constants or {}).items()}
            self.launches.append(Launch(self.target.backend, code, geometry, constants, arguments, self.real))

    def _allocate(self, shape: Shape, strides: Shape, dtype: DType) -> View:
        self.buffers.append(View(self.operands + len(self.buffers), dtype, tuple(shape), strides))
        return self.buffers[-1]
