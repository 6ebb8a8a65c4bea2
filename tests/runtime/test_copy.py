"""The strided copy and fill."""

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, random

import eaves
from eaves.runtime.copy import copy, fill
from eaves.runtime.program import planned


@planned(writes=["destination"])
def copy_into(plan, source, destination, /):
    copy(plan, destination, source)


@planned(writes=["destination"])
def fill_with(plan, destination, /, value):
    fill(plan, destination, value)


@pytest.mark.short
@pytest.mark.sanitize
@pytest.mark.parametrize(("layout", "on_gpu"), [("cropped", "copy"), ("channels_last", "copy_tiles")])
def test_copy(backend, layout, on_gpu):
    source = LAYOUTS[layout](random((2, 70, 3, 11), float16))
    destination = backend.put(np.zeros(source.shape, float16))
    with eaves.explain() as launches:
        copy_into(backend.put(source), destination)
    assert kernels_of(launches) == ["copy" if backend.kernels == "cpu" else on_gpu]
    np.testing.assert_array_equal(backend.get(destination), source)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("given", "wanted"), [(float16, float16), (bfloat16, float32), (float32, float16), (float64, float16)]
)
@pytest.mark.parametrize("transposes", [False, True])
def test_a_copy_in_vectors(backend, transposes, given, wanted):
    whole = random((2, 72, 96), given)
    source = whole[:, :, 8:88].transpose(0, 2, 1) if transposes else whole[:, :, 8:88]
    destination = backend.put(random(source.shape, wanted))
    with eaves.explain() as launches:
        copy_into(backend.put(source), destination)
    # A wide tile of doubles needs more than the 32 KB of shared memory that OpenCL promises.
    if backend.kernels != "cpu" and not (transposes and given == float64):
        assert launches[0].constants["VEC"] > 1
    np.testing.assert_array_equal(backend.get(destination), source.astype(float32).astype(wanted))


def test_copy_of_more_axes_than_a_gpu_kernel_takes(backend):
    source = random((2,) * 8).T
    destination = backend.put(np.zeros(source.shape, source.dtype))
    copy_into(backend.put(source), destination)
    np.testing.assert_array_equal(backend.get(destination), source)


@pytest.mark.sanitize
def test_fill(backend):
    destination = backend.put(LAYOUTS["cropped"](random((3, 50))))
    fill_with(destination, 2.5)
    assert (backend.get(destination) == 2.5).all()
