"""Drawn shapes, layouts, types, options and special values."""

import math

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, examples_for, is_plain, random
from batch_norm_cases import Case
from hypothesis import given
from hypothesis import strategies as st
from nvrtc import nvidia

from eaves.ops.batch_norm import planner
from eaves.ops.batch_norm.gpu import plan as gpu
from eaves.ops.batch_norm.problem import STATISTICS
from eaves.ops.common.activations import RELU
from eaves.ops.common.norm import ShapeAndType, Wanted
from eaves.runtime.dtypes import compute_type, int64, uint8
from eaves.runtime.plan import Plan, Target
from eaves.runtime.view import View, ceil_div, contiguous_strides


@st.composite
def cases(draw, takes_any_layout):
    def cached_steps(array):
        layout = draw(st.sampled_from([None, *LAYOUTS]))
        arranged = LAYOUTS[layout](array) if layout else array
        return arranged if takes_any_layout or is_plain(arranged) else array

    shape = draw(st.lists(st.sampled_from([3, 1, 2, 8, 17]), min_size=1, max_size=4))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.integers(2, max(2, 100_000 // math.prod(shape)))))
    axes = tuple(draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=len(shape) - 1, unique=True)))
    dtype, count = draw(st.sampled_from(FLOATS)), math.prod(shape) // math.prod(shape[axis] for axis in axes)
    x = random(shape, dtype, draw(st.sampled_from([1, 0.1, 60])), draw(st.integers(0, 99)))
    x += draw(st.sampled_from([0, 1000]))
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 3e4]), max_size=2)):
        x.flat[draw(st.integers(0, x.size - 1))] = special
    is_padded = len(shape) == 3 and axes in ((1,), (2,)) and draw(st.booleans())
    lengths = np.random.default_rng(0).integers(0, shape[3 - axes[0]] + 1, shape[0]).tolist() if is_padded else None
    training = count > 1 and draw(st.booleans())
    return Case(
        cached_steps(x),
        cached_steps(random(shape, dtype, seed=100)),
        draw(st.booleans()) and cached_steps(random(shape, dtype, seed=101)),
        # Given statistics may put z far below zero, where SiLU's slope magnifies the rounding of z.
        draw(st.sampled_from([None, "relu", "silu"][: 2 + training])),
        axes,
        lengths,
        training,
        affine=draw(st.booleans()),
    )


def test_any_call_matches_the_definition(backend):
    @examples_for(backend)
    @given(cases(backend.takes_any_layout))
    def check(case):
        case.check(backend)

    check()


def launches_for_any_size(target):
    """Forward and backward with a mask, at sizes that no test could run, and at the smallest."""
    rng, sizes = np.random.default_rng(0), [0, 1, 1, *np.geomspace(2, 4096, 23).round().astype(int).tolist()]
    for _ in range(500):
        shape = tuple(rng.choice(sizes[: rng.choice([4, len(sizes)], p=[0.1, 0.9])], rng.integers(2, 5)).tolist())
        shape = shape if math.prod(shape) < 2**36 else shape[1:]
        dtype, axis = FLOATS[rng.integers(3 + target.fp64)], int(rng.choice([1, -1]))
        x, plan = View(0, dtype, shape, contiguous_strides(shape)), Plan(target, 12)
        saved, batches = plan.empty((STATISTICS, shape[axis]), compute_type(dtype)), plan.empty((), int64)
        mask, momentum = plan.empty((ceil_div(x.size, 8),), uint8), [0.1, None][rng.integers(2)]
        options = planner.Options((axis,), RELU, False, is_cumulative=momentum is None)
        arrays = planner.Operands(x, residual=x, batches_tracked=batches)
        planner.forward(training=True).planner(plan, arrays, None, options, True)
        context = planner.BackwardOptions(x.strides, (axis,), RELU, uses_batch=True)
        wanted = Wanted(True, ShapeAndType(), ShapeAndType(), True)
        planner.backward.planner(
            plan, planner.BackwardArrays(x, x, saved, mask, None, None), None, context, wanted, False
        )
        planner.summarise.planner(plan, x, None, (axis,))
        yield from (launch for launch in plan.launches if launch.code in (gpu.FORWARD, gpu.BACKWARD))


SMALL = Target("opencl", "small", 0, fp64=False, units=4, max_threads=64, shared_bytes=16 << 10)


@pytest.mark.parametrize("target", [SMALL, Target("opencl", "usual", 0), nvidia(75), nvidia(90)], ids=lambda t: t.name)
def test_gpu_launches_fit_the_device_and_cover_the_data(target):
    for launch in launches_for_any_size(target):
        grid, constants, arguments = launch.geometry, launch.constants, launch.arguments
        tiles, at_once, parts, _, steps, cached_steps = arguments["schedule"]
        _, tiles_across, across, _, span = arguments["divisors"]
        outer, groups, _, width, lanes, _ = arguments["extents"]
        own, inputs = 1 if constants["PLANES"] else constants["VEC"], 1 + constants["BACKWARD"]
        cache_bytes = cached_steps * grid.threads * constants["VEC"] * arguments["x"].itemsize * inputs
        assert constants["REDUCTION_BYTES"] + cache_bytes <= grid.shared_bytes <= target.shared_bytes
        assert across * own <= grid.threads <= target.max_threads
        assert grid.blocks <= (target.units if grid.cooperative else 2**31 - 1)
        assert tiles == groups * tiles_across
        assert tiles_across * across * own >= width
        assert parts * steps * (grid.threads // across) >= outer * span
        assert steps <= 512
        assert at_once == tiles or width == lanes, "a channel's columns must meet in one round"
        assert constants["WIDE_INDICES"] or arguments["x"].size < 2**31
