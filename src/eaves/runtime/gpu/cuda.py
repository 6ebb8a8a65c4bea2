"""Compile with NVRTC, and launch through the CUDA driver."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from eaves.runtime.arrays.kind import Runner
from eaves.runtime.cache import cached
from eaves.runtime.extras import require
from eaves.runtime.gpu.launcher import KernelCall, Launcher
from eaves.runtime.gpu.source import Variant, parameters
from eaves.runtime.plan import Grid, Launch, Target
from eaves.runtime.view import View

driver: Any = require("cuda.bindings.driver", extra="cuda")

_PORTABLE_CLUSTER = 8


def compile_cubin(text: str, arch: int, **settings: str) -> bytes:
    """This needs no GPU."""
    core = require("cuda.core", extra="cuda")
    options = core.ProgramOptions(arch=f"sm_{arch}", std="c++17", **settings)
    return bytes(core.Program(text, "c++", options).compile("cubin").code)


def _check(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status:
        error = MemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"the CUDA driver reported {status.name}")
    return values[0] if values else None


class CudaDevice:
    def __init__(self, index: int) -> None:
        _check(driver.cuInit(0))
        handle = _check(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _check(driver.cuDeviceGetAttribute(key, handle))

        arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        units = attribute("MULTIPROCESSOR_COUNT")
        # Only whole data-centre chips have enough multiprocessors side by side for clusters of 16.
        most_cluster = 16 if arch in (90, 100) and units >= 128 else _PORTABLE_CLUSTER
        self.index = index
        self.target = Target(
            backend="cuda",
            name=_check(driver.cuDeviceGetName(256, handle)).split(b"\0")[0].decode(),
            cache_bytes=attribute("L2_CACHE_SIZE"),
            units=units,
            max_threads=attribute("MAX_THREADS_PER_BLOCK"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            arch=arch,
            max_cluster=most_cluster if attribute("CLUSTER_LAUNCH") else 1,
        )
        self._context = _check(driver.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[Variant, Any] = {}

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    def bind(self, launches: Sequence[Launch]) -> Runner:
        with self._current():
            return _launcher().bind(int(self._context), [self._call(launch) for launch in launches])

    def _call(self, launch: Launch) -> KernelCall:
        assert isinstance(launch.geometry, Grid)
        packed: list[View | bytes] = []
        for parameter in parameters(launch.code):
            value = launch.arguments[parameter.name]
            if isinstance(value, View):
                packed.append(value)
            else:
                packed.append(bytes(8) if parameter.is_pointer else parameter.pack(value, launch))
        return KernelCall(int(self._function(launch)), _config(launch.geometry, self.target), packed)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _check(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _check(driver.cuCtxPopCurrent())

    def _function(self, launch: Launch) -> Any:
        variant = Variant.of(launch)
        if variant not in self._functions:
            text, arch = variant.text(self.target), self.target.arch
            key = f"{arch} {_check(driver.cuDriverGetVersion())} {text}"
            module = _check(driver.cuModuleLoadData(cached("cuda", key, lambda: compile_cubin(text, arch))))
            function = _check(driver.cuModuleGetFunction(module, launch.kernel.encode()))
            names = driver.CUfunction_attribute
            free = self.target.shared_bytes - _check(
                driver.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            )
            _check(driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, free))
            if dict(variant.constants)["CLUSTER"] > _PORTABLE_CLUSTER:
                _check(
                    driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
                )
            self._functions[variant] = function
        return self._functions[variant]


@cache
def _launcher() -> Launcher:
    return Launcher(ctypes.CDLL("libcuda.so.1"), lambda status: _check((driver.CUresult(status),)))


def _config(grid: Grid, target: Target) -> Any:
    names = driver.CUlaunchAttributeID
    attributes = []
    if grid.early and target.arch >= 90:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if grid.cooperative:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attributes[-1].value.cooperative = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid.groups, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = grid.threads, 1, 1
    config.sharedMemBytes = grid.shared_bytes
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


cuda_device = cache(CudaDevice)
