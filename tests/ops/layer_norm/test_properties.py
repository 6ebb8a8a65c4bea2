"""Seeded random calls of layer norm against the definition, and its plans at any size."""

import math

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, examples_for, random
from cards import CARDS
from hypothesis import given
from hypothesis import strategies as st
from layer_norm_cases import Case

from eaves.ops.common.activations import SILU
from eaves.ops.common.norm import Phase, ShapeAndType
from eaves.ops.layer_norm import planner
from eaves.ops.layer_norm.problem import Options
from eaves.runtime.plan import Plan, Target
from eaves.runtime.view import View, contiguous_strides


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 40]), min_size=2, max_size=4))
    axis = draw(st.integers(0, len(shape) - 1))
    x = random(shape, draw(st.sampled_from(FLOATS)))
    layout = draw(st.sampled_from([None, "channels_last", "fortran", "cropped", "offset"]))
    return Case(
        LAYOUTS[layout](x) if layout else x,
        axis,
        draw(st.integers(1, len(shape) - axis)),
        rms=draw(st.booleans()),
        skip=draw(st.sampled_from([None, x.dtype])),
        activation=draw(st.sampled_from([None, None, "relu", "gelu_tanh"])),
    )


def test_any_call_matches_the_definition(backend):
    @examples_for(backend)
    @given(cases())
    def check(case):
        case.check(backend)

    check()


def launches_for_any_size(target):
    rng, sizes = np.random.default_rng(0), [1, 1, *np.geomspace(2, 2**20, 39).round().astype(int).tolist()]
    for _ in range(300):
        shape = tuple(rng.choice(sizes, rng.integers(2, 4)).tolist())
        if math.prod(shape) > 2**35:
            continue
        x = View(0, FLOATS[rng.integers(3 + target.fp64)], shape, contiguous_strides(shape))
        plan, options = Plan(target, 7), Options(shape[1:2], 1, True, SILU)
        *_, statistics = planner.forward.planner(plan, planner.Arrays(x), options, None, planner.Result(), True)
        arrays = planner.BackwardArrays(x, x, None, statistics, None, None, 1e-5)
        planner.backward.planner(plan, arrays, options, planner.Wanted(True, ShapeAndType(), ShapeAndType()))
        yield from plan.launches


SMALL = Target("opencl", "small", 0, fp64=False, units=4, max_threads=64, shared_bytes=16 << 10)


@pytest.mark.parametrize("target", [SMALL, CARDS["T4"], CARDS["RTX5090"]], ids=lambda target: target.name)
def test_gpu_launches_fit_the_device_and_cover_the_data(target):
    for launch in launches_for_any_size(target):
        grid, constants, arguments = launch.geometry, launch.constants, launch.arguments
        assert grid.threads <= target.max_threads
        assert grid.cluster <= target.max_cluster
        assert grid.blocks < 2**31
        if launch.kernel not in ("forward", "backward"):
            continue
        row_lanes, channel_lanes = (constants["VEC"], 1) if constants["COLUMNS"] else (1, constants["VEC"])
        assert arguments["parts"] * constants["TEAM"] * constants["ITEMS"] * channel_lanes >= arguments["width"]
        assert constants["PHASE"] != Phase.BOTH or arguments["parts"] == grid.cluster
        rows_per_step = grid.blocks // arguments["parts"] * grid.threads // constants["TEAM"] * row_lanes
        assert rows_per_step * (128 if constants.get("SUMS_WEIGHT") else 1) >= arguments["rows"]
