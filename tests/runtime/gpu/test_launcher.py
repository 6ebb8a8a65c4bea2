"""The native CUDA launcher, against a driver that only takes notes."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from eaves.runtime.dtypes import float32, float64
from eaves.runtime.gpu import driver as ours
from eaves.runtime.gpu.launcher import KernelCall, Launcher
from eaves.runtime.plan import Scalar
from eaves.runtime.view import View

bindings = pytest.importorskip("cuda.bindings.driver")

WORD = ctypes.c_uint64
WORDS = ctypes.POINTER(WORD)
OURS, THEIRS = 0x1000, 0x2000


class Driver:
    def __init__(self, current, statuses=(0, 0)):
        self.contexts, self.launches, statuses = [current], [], list(statuses)

        def get_current(place):
            place[0] = self.contexts[-1]

        def pop(place):
            place[0] = self.contexts.pop()

        def launch(address, function, parameters, extra):
            config = bindings.CUlaunchConfig(address)
            values = [parameters[place][0] for place in range(3)]
            shape = config.gridDimX, config.blockDimX, config.sharedMemBytes, config.numAttrs
            self.launches.append((self.contexts[-1], function, int(config.hStream), shape, values, extra))
            return statuses.pop(0)

        def native(function, *types):
            return ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *arguments: function(*arguments) or 0)

        self.library = SimpleNamespace(
            cuCtxGetCurrent=native(get_current, WORDS),
            cuCtxPushCurrent_v2=native(self.contexts.append, WORD),
            cuCtxPopCurrent_v2=native(pop, WORDS),
            cuLaunchKernelEx=native(launch, WORD, WORD, ctypes.POINTER(WORDS), WORD),
        )

    def bind(self):
        def fail(status, launched):
            raise RuntimeError(f"status {status} after {launched}")

        def call(function, *parameters):
            config = ours.launch_config(function, 128, 64, (ours.LaunchFlag.COOPERATIVE,))
            return KernelCall(function, config, parameters, float32)

        first, third = (View(slot, float32, (), (), offset) for slot, offset in ((0, -8), (2, 256)))
        calls = [call(1, first, (7).to_bytes(8, "little"), third), call(2, bytes(8), third, first)]
        return Launcher(self.library, fail).bind(OURS, calls, "QQQ")


@pytest.mark.parametrize("current", [OURS, THEIRS, 0])
def test_launches_in_order_in_our_context_and_leaves_the_current_one(current):
    driver, high = Driver(current), 0xFFFF << 40
    driver.bind()([high, 0, 4096], 99)
    assert driver.launches == [
        (OURS, 1, 99, (1, 128, 64, 1), [high - 8, 7, 4352], 0),
        (OURS, 2, 99, (2, 128, 64, 1), [0, 4352, high - 8], 0),
    ]
    assert driver.contexts == [current]


@pytest.mark.parametrize(("real", "code"), [(float32, "f"), (float64, "d")])
def test_scalars_come_with_each_call_in_the_kernels_type(real, code):
    driver, config = Driver(OURS), ours.launch_config(1, 128, 0, ())
    call = KernelCall(1, config, [Scalar(2), View(0, float32, (), (), 16), Scalar(1)], real)
    run = Launcher(driver.library, None).bind(OURS, [call], "Qddd")
    for first, second in [(0.1, 1e-5), (-2.5, 0.0)]:
        run([4096, first, second, 7.0], 0)
        *_, words, _ = driver.launches[-1]
        taken = [word.to_bytes(8, "little")[: real.itemsize] for word in words[::2]]
        assert (taken, words[1]) == ([struct.pack(code, second), struct.pack(code, first)], 4112)


@pytest.mark.parametrize("statuses", [[701], [0, 720]])
def test_a_failed_launch_is_the_last(statuses):
    driver = Driver(THEIRS, statuses)
    with pytest.raises(RuntimeError, match=f"status {statuses[-1]} after {len(statuses) - 1}"):
        driver.bind()([64, 0, 4096], 0)
    assert len(driver.launches) == len(statuses)
    assert driver.contexts == [THEIRS]


def test_our_declarations_match_nvidias():
    for enumeration, theirs, prefix in [
        (ours.Status, bindings.CUresult, "CUDA_ERROR_"),
        (ours.DeviceAttribute, bindings.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_"),
        (ours.FunctionAttribute, bindings.CUfunction_attribute, "CU_FUNC_ATTRIBUTE_"),
        (ours.LaunchFlag, bindings.CUlaunchAttributeID, "CU_LAUNCH_ATTRIBUTE_"),
    ]:
        assert all(member == getattr(theirs, prefix + member.name) for member in enumeration)
    config = ctypes.create_string_buffer(ours.launch_config(1, 1, 0, tuple(ours.LaunchFlag)))
    address, size = ctypes.c_void_p.from_buffer(config, 40).value, ctypes.sizeof(ours.LaunchAttribute)
    theirs = bindings.CUlaunchConfig()
    theirs.attrs = first, second = [bindings.CUlaunchAttribute(address + size * index) for index in range(2)]
    their_address = ctypes.c_void_p.from_address(theirs.getPtr() + 40).value
    assert ctypes.string_at(their_address, 2 * size) == ctypes.string_at(address, 2 * size)
    assert (first.id, second.id) == tuple(ours.LaunchFlag)
    assert first.value.cooperative == second.value.programmaticStreamSerializationAllowed == 1
