"""Drawn shapes, layouts, types, options and special values."""

import math

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, examples_for, float32, float64, is_plain, random
from hypothesis import given
from hypothesis import strategies as st

import eaves
from eaves.ops.lrn import planner, reference
from eaves.ops.lrn.cpu import kernels as cpu_kernels
from eaves.ops.lrn.gpu import plan as gpu
from eaves.ops.lrn.problem import Options
from eaves.runtime.accuracy import assert_close
from eaves.runtime.plan import Plan, Target
from eaves.runtime.view import View, contiguous_strides

REACHES = st.integers(0, 4) | st.integers(0, 20)


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([2, 1, 3, 8, 17]), min_size=2, max_size=4))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.integers(1, min(300, 200_000 // math.prod(shape)))))
    x = random(shape, draw(st.sampled_from(FLOATS)), draw(st.sampled_from([1, 0.1, 60])), draw(st.integers(0, 99)))
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0, 6e4]), max_size=3)):
        x.flat[draw(st.integers(0, x.size - 1))] = special
    options = {
        "size": draw(st.tuples(REACHES, REACHES) | st.integers(1, 9)),
        "alpha": draw(st.sampled_from([1.0, 2.5])),
        "beta": draw(st.sampled_from([0.75, 0.5, 1.0, 0.3])),
        "k": draw(st.sampled_from([1.0, 0.01])),
        "region": draw(st.sampled_from(["within", "across"])),
        "channel_axis": draw(st.sampled_from([1, -1, 2])),
    }
    return x, options, [draw(st.sampled_from([None, *LAYOUTS])) for _ in range(3)]


def test_any_call_matches_the_definition(backend):
    def put(array, layout):
        held = LAYOUTS[layout](array) if layout else array
        return backend.put(held if backend.takes_any_layout or is_plain(held) else array)

    @examples_for(backend)
    @given(cases())
    def check(case):
        x, options, (x_layout, dy_layout, out_layout) = case
        held, dy = put(x, x_layout), random(x.shape, x.dtype, seed=100)
        assert_close(backend.get(eaves.lrn(held, **options)), reference.lrn(x, **options))
        out = put(dy, out_layout)
        eaves.lrn_backward(put(dy, dy_layout), held, out=out, **options)
        assert_close(backend.get(out), reference.lrn_backward(dy, x, **options))

    check()


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_gpu_threads_divide_exactly(divisor, number):
    shift, multiplier = divmod(gpu._inverse(divisor), 2**32)
    for n in (number, 2**31 - 1, max(2**31 // divisor * divisor - 1, 0)):
        assert n * multiplier >> shift == n // divisor


def backward_plans(target, dtype):
    """For planes and volumes in both channel orders, at sizes that no test could run."""
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = tuple(int(n) for n in np.geomspace(2, 3000)[rng.integers(0, 50, rng.integers(3, 6))])
        before, after, axis = int(rng.integers(5)), int(rng.integers(1, 5)), int(rng.choice([1, -1]))
        plan, view = Plan(target, 3), View(0, dtype, shape, contiguous_strides(shape))
        planner.backward.planner(plan, view, view, view, Options(before, after, 1.0, 0.75, 1.0, "within", axis))
        yield from (launch for launch in plan.launches if launch.kernel == "tiles")


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_cpu_rings_fit_on_the_stack(dtype):
    for launch in backward_plans(Target("cpu", "any", 1 << 20, vector_bytes=64), dtype):
        window, tile_shape = launch.constants["window"], launch.arguments["tile_shape"]
        lines = math.prod(tile_shape[axis] + window.size - 1 for axis in window.axes[1:]) * (
            window.size if window.axes else 1
        )
        assert lines * launch.arguments["pitch"] * dtype.itemsize <= cpu_kernels.RING_BYTES


@pytest.mark.parametrize(("threads", "shared_bytes"), [(64, 16 << 10), (1024, 48 << 10)])
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_gpu_blocks_fit_the_device(threads, shared_bytes, dtype):
    for launch in backward_plans(Target("opencl", "any", 0, max_threads=threads, shared_bytes=shared_bytes), dtype):
        constants, strip = launch.constants, 1 << launch.constants["STRIP_AXIS"]
        rows = constants["ROWS"] + (constants["BEFORE"] + constants["AFTER"] if constants["WINDOWED"] & strip else 0)
        shared = rows * constants["VEC"] * launch.geometry.threads if constants["WINDOWED"] != strip else 0
        assert math.prod(launch.arguments["threads"]) <= launch.geometry.threads <= threads
        assert shared * dtype.itemsize <= shared_bytes
