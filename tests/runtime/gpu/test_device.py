"""A CUDA device on a driver that only takes notes. Its kernels come from the real NVRTC, and its arrays from NumPy."""

import ctypes
import struct
from unittest import mock

import numpy as np
import pytest

from eaves.runtime.arrays import HOST
from eaves.runtime.gpu import cuda, driver, nvrtc
from eaves.runtime.gpu.driver import DeviceAttribute, LaunchAttribute, LaunchFlag, Status
from eaves.runtime.plan import GpuKernel, Grid, LaunchRefused
from eaves.runtime.program import planned

pytest.importorskip("cuda.pathfinder")

NO_BINARY_FOR_GPU = 209
PLAIN, CLUSTERED, COOPERATIVE = Grid(1, 32), Grid(2, 32, cluster=2), Grid(3, 32, cooperative=True)
CAPABILITY_10_3 = {
    DeviceAttribute.COMPUTE_CAPABILITY_MAJOR: 10,
    DeviceAttribute.COMPUTE_CAPABILITY_MINOR: 3,
    DeviceAttribute.COOPERATIVE_LAUNCH: 1,
    DeviceAttribute.CLUSTER_LAUNCH: 1,
}


class Driver:
    """Any function that is not defined here succeeds, and does nothing."""

    def __init__(self):
        self.load_status, self.refusals, self.launches, self.stream = 0, {}, [], 1
        word = ctypes.c_uint64
        self.cuLaunchKernelEx = ctypes.CFUNCTYPE(ctypes.c_int, word, word, word, word)(self._launch)
        succeed = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: 0)
        self.cuCtxGetCurrent = self.cuCtxPushCurrent_v2 = self.cuCtxPopCurrent_v2 = succeed

    def __getattr__(self, name):
        return lambda *_: 0

    def cuDriverGetVersion(self, version):
        version._obj.value = 99_000

    def cuDeviceGetAttribute(self, value, key, device):
        value._obj.value = CAPABILITY_10_3.get(key, 0)

    def cuModuleLoadData(self, module, cubin):
        assert cubin.startswith(b"\x7fELF")
        return self.load_status

    def _launch(self, config, *_):
        blocks, attributes, count = struct.unpack("I36xPI", ctypes.string_at(config, 52))
        flags = [each.id for each in (LaunchAttribute * count).from_address(attributes)]
        (grid,) = (each for each in (PLAIN, CLUSTERED, COOPERATIVE) if each.blocks == blocks)
        assert grid.cooperative == (LaunchFlag.COOPERATIVE in flags)
        self.launches.append(grid)
        return self.refusals.get(grid, 0)


@pytest.fixture
def notes(monkeypatch):
    """The driver, under an NVRTC that lists the architectures of version 12.8."""
    library = Driver()
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(nvrtc, "architectures", lambda: [90, 100, 101, 120])
    monkeypatch.setattr(cuda, "_launcher", cuda._launcher.__wrapped__)
    monkeypatch.setattr(cuda, "cuda_device", cuda.CudaDevice)
    return library


@pytest.fixture
def call(notes, monkeypatch, tmp_path):
    """Calls a function whose plan is the most demanding launch that the target allows. Each size has its own plan."""
    device, source = cuda.CudaDevice(0), tmp_path / "idle.cl"
    source.write_text("KERNEL idle(GLOBAL x_t *x)\n{\n}\n")
    monkeypatch.setattr("eaves.runtime.cpu.device.processor", lambda: device)
    monkeypatch.setattr(HOST, "stream", lambda *_: notes.stream)

    @planned()
    def function(plan, x, /):
        grid = COOPERATIVE if plan.target.cooperative else CLUSTERED if plan.target.max_cluster > 1 else PLAIN
        plan.launch(GpuKernel(source, "idle"), grid, x=x)

    arrays = {size: np.zeros(size, np.float32) for size in (1, 2)}
    return lambda size: function(arrays[size])


def test_a_card_that_nvrtc_does_not_know_gets_the_code_of_its_family(notes):
    assert cuda.CudaDevice(0).limits.arch == 100
    assert cuda.why_unusable.__wrapped__(0) is None


def test_code_that_does_not_load_makes_the_device_unusable(notes):
    notes.load_status = NO_BINARY_FOR_GPU
    assert "cannot load" in cuda.why_unusable.__wrapped__(0)


def test_a_refused_launch_is_not_tried_again_on_any_stream_or_at_any_size(notes, call):
    notes.refusals = {COOPERATIVE: Status.COOPERATIVE_LAUNCH_TOO_LARGE}
    for size, notes.stream in [(1, 1), (1, 1), (1, 2), (2, 2)]:
        call(size)
    assert notes.launches == [COOPERATIVE] + [PLAIN] * 4


def test_a_refusal_holds_for_plans_that_were_made_before_it(notes, call):
    call(1)
    notes.refusals = {COOPERATIVE: Status.COOPERATIVE_LAUNCH_TOO_LARGE}
    call(2), call(1)
    assert notes.launches == [COOPERATIVE, COOPERATIVE, PLAIN, PLAIN]


def test_a_second_plan_may_be_refused_in_its_turn(notes, call):
    call(1)
    notes.refusals = {CLUSTERED: Status.INVALID_CLUSTER_SIZE}
    with mock.patch.dict("os.environ", EAVES_COOPERATIVE="0"):
        call(1), call(1)
    assert notes.launches == [COOPERATIVE, CLUSTERED, PLAIN, PLAIN]


def test_the_refusal_of_a_plain_launch_is_an_error(notes, call):
    notes.refusals = dict.fromkeys([COOPERATIVE, PLAIN], Status.LAUNCH_OUT_OF_RESOURCES)
    with pytest.raises(LaunchRefused, match="701"):
        call(1)
    assert notes.launches == [COOPERATIVE, PLAIN]
