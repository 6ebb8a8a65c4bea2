"""A CUDA device: its limits, its compiled kernels, and what to do when it refuses a launch."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from eaves.runtime import symbolic, system
from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cache import build_lock, cached
from eaves.runtime.gpu import driver, nvrtc
from eaves.runtime.gpu.driver import DeviceAttribute, FunctionAttribute, LaunchFlag, Status
from eaves.runtime.gpu.launcher import KernelCall, Launcher
from eaves.runtime.gpu.source import Variant, parameters
from eaves.runtime.plan import Grid, Launch, LaunchRefused, Scalar, Target
from eaves.runtime.view import View

_OLDEST_ARCH = 70
_PORTABLE_CLUSTER = 8
_TEGRA_ARCHS = (72, 87, 101, 110)

_PROBE = 'extern "C" __global__ void eaves_probe() {}'

# A green context has fewer multiprocessors than the device reports, and only a launch shows that.
_REFUSALS = (Status.COOPERATIVE_LAUNCH_TOO_LARGE, Status.INVALID_CLUSTER_SIZE, Status.LAUNCH_OUT_OF_RESOURCES)
_WITHOUT_BARRIERS = {"exclusive": False}
_WITHOUT_BARRIERS_OR_CLUSTERS: dict[str, Any] = {"exclusive": False, "max_cluster": 1}

# Each cooperative launch asks, and `os.environ` takes as long as the launch to miss a name.
_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", system.libc))


@cache
def why_unusable(index: int) -> str | None:
    """Why Eaves cannot run kernels on the GPU with this index, or None if it can."""
    try:
        with build_lock:
            cuda_device(index)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return None


def allows_grid_barriers() -> bool:
    """Beside NCCL, blocks that wait for each other would hold up its kernels, and could deadlock with them."""
    distributed = sys.modules.get("torch.distributed")
    has_ranks = getattr(distributed, "is_initialized", bool)() and distributed and distributed.get_world_size() > 1
    return not has_ranks and _getenv(b"EAVES_COOPERATIVE") != b"0"


def compiled_arch(arch: int) -> int:
    """The architecture to compile for.

    Machine code also runs on later GPUs of the same major version, unless it was made for a Tegra chip.
    """
    family = [each for each in nvrtc.architectures() if each // 10 == arch // 10 and _OLDEST_ARCH <= each <= arch]
    known = [each for each in family if each == arch or each not in _TEGRA_ARCHS]
    if not known:
        hint = ": a V100 needs CUDA 12, as in eaves[cuda12]" if arch // 10 == 7 else ""
        raise RuntimeError(
            f"Eaves cannot compile for compute capability {arch / 10} with NVRTC {nvrtc.version()}{hint}"
        )
    return max(known)


class CudaDevice:
    def __init__(self, index: int) -> None:
        compiler = nvrtc.version()
        driver.call("cuInit", 0)
        if (newest := driver.integer("cuDriverGetVersion") // 1000) < compiler.major:
            raise RuntimeError(f"the driver supports CUDA {newest}, but NVRTC is {compiler}: use eaves[cuda{newest}]")
        handle = driver.integer("cuDeviceGet", index)
        self.index, self.limits = index, _limits_of(handle)
        self._context = driver.handle("cuDevicePrimaryCtxRetain", handle)
        self._functions: dict[Variant, ctypes.c_void_p] = {}
        self._refusal: str | None = None
        self._check_that_code_loads()

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @property
    def target(self) -> Target:
        if self._refusal is not None:
            return replace(self.limits, **_WITHOUT_BARRIERS_OR_CLUSTERS)
        return self.limits if allows_grid_barriers() else replace(self.limits, exclusive=False)

    def bind(self, launches: Sequence[Launch], slot_codes: str) -> Runner:
        with self._current():
            calls = [self._call(launch) for launch in launches]
            run = _launcher().bind(self._context.value or 0, calls, slot_codes)
        grids = [launch.geometry for launch in launches if isinstance(launch.geometry, Grid)]
        is_cooperative, has_clusters = any(grid.cooperative for grid in grids), any(grid.cluster > 1 for grid in grids)
        return symbolic.partial(self._run_if_allowed, run, is_cooperative) if is_cooperative or has_clusters else run

    def _run_if_allowed(self, run: Runner, is_cooperative: bool, addresses: Sequence[int], stream: int) -> None:
        """Since these launches were planned, the driver may have refused one, or the process may have joined a group.

        A refusal holds for every stream: a graph is often captured on a new one, and a failed launch would spoil it.
        """
        if self._refusal is not None:
            raise LaunchRefused(self._refusal, _WITHOUT_BARRIERS_OR_CLUSTERS)
        if is_cooperative and not allows_grid_barriers():
            raise LaunchRefused("grid-wide barriers are switched off", _WITHOUT_BARRIERS)
        try:
            run(addresses, stream)
        except LaunchRefused as refusal:
            self._refusal = str(refusal)
            raise

    def _check_that_code_loads(self) -> None:
        """Only the driver knows which code a new card accepts. A caller that learns it now can still use PyTorch."""
        try:
            with self._current():
                self._load(_PROBE, "eaves_probe")
        except RuntimeError as error:
            code = f"NVRTC {nvrtc.version()}'s code for compute capability {self.limits.arch / 10}"
            raise RuntimeError(f"the {self.limits.name} cannot load {code}: {error}") from error

    def _load(self, text: str, symbol: str) -> ctypes.c_void_p:
        arch = self.limits.arch
        cubin = cached("cuda", f"{arch} {nvrtc.version()} {text}", lambda: nvrtc.compile_cubin(text, arch))
        return driver.handle("cuModuleGetFunction", driver.handle("cuModuleLoadData", cubin), symbol.encode())

    def _call(self, launch: Launch) -> KernelCall:
        grid = launch.geometry
        assert isinstance(grid, Grid)
        packed: list[View | Scalar | bytes] = []
        for parameter in parameters(launch.code):
            value = launch.arguments[parameter.name]
            if isinstance(value, View | Scalar):
                packed.append(value)
            else:
                packed.append(bytes(8) if parameter.is_pointer else parameter.pack(value, launch))
        flags = [LaunchFlag.COOPERATIVE] if grid.cooperative else []
        if grid.dependent_launch and self.limits.arch >= 90:
            flags.append(LaunchFlag.PROGRAMMATIC_STREAM_SERIALIZATION)
        config = driver.launch_config(grid.blocks, grid.threads, grid.shared_bytes, tuple(flags))
        return KernelCall(self._function(Variant.of(launch), grid).value or 0, config, packed, launch.real)

    @contextmanager
    def _current(self) -> Iterator[None]:
        driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            driver.handle("cuCtxPopCurrent_v2")

    def _function(self, variant: Variant, grid: Grid) -> ctypes.c_void_p:
        if variant not in self._functions:
            function = self._load(variant.text(self.limits), variant.kernel.symbol)
            static_bytes = driver.integer("cuFuncGetAttribute", FunctionAttribute.SHARED_SIZE_BYTES, function)
            free = self.limits.shared_bytes - static_bytes
            driver.call("cuFuncSetAttribute", function, FunctionAttribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, free)
            if grid.cluster > _PORTABLE_CLUSTER:
                driver.call("cuFuncSetAttribute", function, FunctionAttribute.NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            self._functions[variant] = function
        return self._functions[variant]


def _limits_of(handle: int) -> Target:
    def attribute(key: DeviceAttribute) -> int:
        # An older driver does not know the newest attributes, which then stay 0.
        value = ctypes.c_int()
        driver.library().cuDeviceGetAttribute(ctypes.byref(value), key, handle)
        return value.value

    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), handle)
    arch = 10 * attribute(DeviceAttribute.COMPUTE_CAPABILITY_MAJOR)
    arch += attribute(DeviceAttribute.COMPUTE_CAPABILITY_MINOR)
    units = attribute(DeviceAttribute.MULTIPROCESSOR_COUNT)
    # Only whole data-centre chips have enough multiprocessors side by side for clusters of 16.
    most_cluster = 16 if arch in (90, 100) and units >= 128 else _PORTABLE_CLUSTER
    is_shared = attribute(DeviceAttribute.MPS_ENABLED) or "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ
    return Target(
        backend="cuda",
        name=name.value.decode(),
        cache_bytes=attribute(DeviceAttribute.L2_CACHE_SIZE),
        units=units,
        max_threads=attribute(DeviceAttribute.MAX_THREADS_PER_BLOCK),
        shared_bytes=attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        arch=compiled_arch(arch),
        max_cluster=most_cluster if attribute(DeviceAttribute.CLUSTER_LAUNCH) else 1,
        exclusive=bool(attribute(DeviceAttribute.COOPERATIVE_LAUNCH)) and not is_shared,
        sm_shared_bytes=attribute(DeviceAttribute.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        sm_registers=attribute(DeviceAttribute.MAX_REGISTERS_PER_MULTIPROCESSOR),
        sm_threads=attribute(DeviceAttribute.MAX_THREADS_PER_MULTIPROCESSOR),
        sm_blocks=attribute(DeviceAttribute.MAX_BLOCKS_PER_MULTIPROCESSOR),
    )


def _fail(status: int, launched: int) -> None:
    error = driver.error_for(status)
    raise LaunchRefused(str(error), _WITHOUT_BARRIERS_OR_CLUSTERS, launched) if status in _REFUSALS else error


@cache
def _launcher() -> Launcher:
    return Launcher(driver.library(), _fail)


cuda_device = cache(CudaDevice)
