import gc
import os

import pytest
from backends import MAKERS, poison_new_arrays
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # PyTorch leaves a heap that is slow to walk.

if os.environ.get("OCLGRIND_DATA_RACES"):
    # Oclgrind cannot run the aliasing hints that inlining leaves, and PyOpenCL's cache would not see these options.
    os.environ.update(OCLGRIND_BUILD_OPTIONS="-Dinline= -Dalways_inline=noinline", PYOPENCL_NO_CACHE="1")

settings.register_profile(
    "eaves", derandomize=True, database=None, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck)
)
settings.load_profile("eaves")


def serve(name):
    backend = MAKERS[name]()
    poison_new_arrays(backend)
    yield backend
    backend.check_guards()


@pytest.fixture(params=["numpy", "torch", "opencl", "cuda", "cupy"])
def backend(request):
    """Each kind of array. Select one with, say, `-k opencl`."""
    yield from serve(request.param)


@pytest.fixture(params=["torch", "cuda"])
def torch_backend(request):
    yield from serve(request.param)


@pytest.fixture(params=["small_opencl"])
def small_device(request):
    """OpenCL with groups of 64, 16 KB of local memory and no float64."""
    yield from serve(request.param)


@pytest.fixture(scope="session", autouse=True)
def compile_for_cuda_too(tmp_path_factory):
    """With EAVES_COMPILE_FOR set, compile the kernels that OpenCL runs as CUDA too. See nvrtc.py."""
    import nvrtc

    own = tmp_path_factory.getbasetemp()
    with nvrtc.shadow_opencl(own.parent if "PYTEST_XDIST_WORKER" in os.environ else own):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With EAVES_REQUIRE_OPENCL set, a skipped OpenCL test fails."""
    report = yield
    if report.skipped and "opencl" in item.name and os.environ.get("EAVES_REQUIRE_OPENCL"):
        report.outcome, report.longrepr = "failed", f"skipped, though OpenCL is required: {report.longrepr}"
    return report
