import contextlib
import gc
import os
import sys

import pytest
import quick_builds
from backends import MAKERS, poison_new_arrays
from hypothesis import HealthCheck, settings

pytest_plugins = ["pytester", "selection", "vector_widths"]

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["YOLO_OFFLINE"] = "1"
gc.set_threshold(50_000)  # PyTorch leaves a heap that is slow to walk.

if os.environ.get("OCLGRIND_DATA_RACES"):
    # Oclgrind cannot run the aliasing hints that inlining leaves, and PyOpenCL's cache would not see these options.
    os.environ.update(OCLGRIND_BUILD_OPTIONS="-Dinline= -Dalways_inline=noinline", PYOPENCL_NO_CACHE="1")
    sys.modules["triton"] = None  # It crashes beside Oclgrind's LLVM.

# Triton, which torch.compile imports, crashes if PoCL has loaded another LLVM before it.
with contextlib.suppress(ImportError):
    import triton  # noqa: F401

# Both profiles are seeded. Choose the second with `--hypothesis-profile long`.
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=4000)
settings.load_profile("quick")


def pytest_configure():
    quick_builds.use()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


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


def fail_if_required(report):
    """CI says what it has installed, so that a test cannot go on being skipped there unnoticed."""
    if report.skipped:
        reason = str(report.longrepr)
        lacks_opencl = "no OpenCL device" in reason
        lacks_package = "could not import" in reason and "cupy" not in reason
        if (lacks_opencl and os.getenv("EAVES_REQUIRE_OPENCL")) or (
            lacks_package and os.getenv("EAVES_REQUIRE_PACKAGES")
        ):
            report.outcome, report.longrepr = "failed", f"skipped, though required: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_required((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_required((yield))
