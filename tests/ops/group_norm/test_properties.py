"""Seeded random calls of group norm against the definition, and its plans at any size."""

import math

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, examples_for, random
from cards import CARDS
from group_norm_cases import Case
from hypothesis import given
from hypothesis import strategies as st

from eaves.ops.common.activations import SILU
from eaves.ops.common.norm import ShapeAndType, Wanted
from eaves.ops.group_norm import planner
from eaves.runtime.plan import Plan, Target
from eaves.runtime.view import View, contiguous_strides


@st.composite
def cases(draw):
    groups, width = draw(st.sampled_from([1, 2, 3, 8, 32])), draw(st.sampled_from([1, 2, 3, 4, 10, 33]))
    positions = draw(st.lists(st.sampled_from([1, 2, 7, 16, 33]), max_size=2))
    x = random((draw(st.integers(1, 5)), groups * width, *positions), draw(st.sampled_from(FLOATS)))
    layout = draw(st.sampled_from([None, "channels_last", "channels_last", "cropped", "offset"]))
    activation = draw(st.sampled_from([None, "relu", "silu"]))
    return Case(LAYOUTS[layout](x) if layout else x, groups, activation, residual=draw(st.booleans()))


def test_any_call_matches_the_definition(backend):
    @examples_for(backend)
    @given(cases())
    def check(case):
        case.check(backend)

    check()


def launches_for_any_size(target):
    rng, sizes = np.random.default_rng(0), [1, 1, *np.geomspace(2, 4096, 23).round().astype(int).tolist()]
    for _ in range(400):
        samples, groups, width, *positions = rng.choice(sizes, rng.integers(3, 6)).tolist()
        shape = samples, groups * width, *positions
        if math.prod(shape) > 2**35:
            continue
        order = [0, *range(2, len(shape)), 1] if rng.integers(2) else None
        x = View(0, FLOATS[rng.integers(3 + target.fp64)], shape, contiguous_strides(shape, order))
        plan, options = Plan(target, 5), planner.Options(groups, 1, SILU)
        _, saved = planner.forward.planner(plan, planner.Arrays(x), options, None, True)
        wanted = Wanted(True, ShapeAndType(), ShapeAndType(), False)
        planner.backward.planner(plan, planner.BackwardArrays(x, x, saved, None, 1e-5), options, x.dtype, wanted)
        yield from plan.launches


SMALL = Target("opencl", "small", 0, fp64=False, units=4, max_threads=64, shared_bytes=16 << 10)
TARGETS = [SMALL, Target("opencl", "usual", 0), CARDS["T4"], CARDS["RTX5090"]]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_gpu_launches_fit_the_device_and_cover_the_data(target):
    for launch in launches_for_any_size(target):
        grid, constants, arguments = launch.geometry, launch.constants, launch.arguments
        assert grid.threads <= target.max_threads
        assert grid.shared_bytes <= target.shared_bytes
        assert grid.cluster <= target.max_cluster
        assert grid.blocks < 2**31
        if rows := arguments.get("rows"):
            assert constants["TEAM"] * constants["VEC"] >= rows.group_size
            assert rows.parts * rows.steps >= rows.samples
        if division := arguments.get("division"):
            shape, per_row = arguments["shape"], constants["VEC"] if constants["PLANES"] else division.folds
            assert grid.blocks // division.parts * division.channels >= shape.samples * shape.channels
            assert division.parts * division.steps * division.down * per_row >= shape.positions
            assert division.parts % division.pieces == 0
            assert division.steps <= 512
            assert constants["WIDE_INDICES"] or arguments["x"].size < 2**31
