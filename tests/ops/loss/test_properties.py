"""Seeded random calls of the losses against the definition, and their plans at any size."""

import math

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, examples_for, random
from cards import CARDS
from hypothesis import given
from hypothesis import strategies as st
from loss_cases import FORMULAS, check_loss

from eaves.ops.loss import planner
from eaves.ops.loss.problem import Options
from eaves.runtime.dtypes import int64
from eaves.runtime.plan import Plan, Target
from eaves.runtime.view import View, contiguous_strides


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 33]), min_size=1, max_size=2))
    axis = draw(st.integers(0, len(shape)))
    shape.insert(axis, draw(st.integers(1, 70) | st.integers(1, 3000)))
    x = random(shape, draw(st.sampled_from(FLOATS)), draw(st.sampled_from([0.1, 4])), draw(st.integers(0, 99)))
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0, 6e4]), max_size=3)):
        x.flat[draw(st.integers(0, x.size - 1))] = special
    layout = draw(st.sampled_from([None, "fortran", "cropped", "stepped", "offset"]))
    return LAYOUTS[layout](x) if layout else x, axis, draw(st.sampled_from(list(FORMULAS)))


def test_any_call_matches_the_definition(backend):
    @examples_for(backend)
    @given(cases())
    def check(case):
        x, axis, formula = case
        check_loss(backend, x, axis, **FORMULAS[formula])

    check()


def launches_for_any_size(target):
    rng, sizes = np.random.default_rng(0), [1, 1, *np.geomspace(2, 2**22, 40).round().astype(int).tolist()]
    for _ in range(600):
        shape = tuple(rng.choice(sizes, rng.integers(1, 4)).tolist())
        if math.prod(shape) > 2**35:
            continue
        axis = int(rng.integers(len(shape)))
        rows = (*shape[:axis], *shape[axis + 1 :])
        x = View(0, FLOATS[rng.integers(3 + target.fp64)], shape, contiguous_strides(shape))
        arrays = planner.Arrays(x, View(1, int64, rows, contiguous_strides(rows)))
        plan, options = Plan(target, 7), Options(axis, -100, 1.0, None, "mean")
        y, _, statistics, *_ = planner.forward.planner(plan, arrays, options, True, False)
        planner.backward.planner(plan, planner.BackwardArrays(*arrays, statistics, y, None), None, options)
        yield from plan.launches


SMALL = Target("opencl", "small", 0, fp64=False, units=4, max_threads=64, shared_bytes=16 << 10)


@pytest.mark.parametrize("target", [SMALL, CARDS["T4"], CARDS["RTX5090"]], ids=lambda target: target.name)
def test_gpu_launches_fit_the_device_and_cover_the_data(target):
    for launch in launches_for_any_size(target):
        grid, constants, sizes = launch.geometry, launch.constants, launch.arguments.get("sizes")
        assert grid.threads <= target.max_threads
        assert grid.blocks < 2**31
        if launch.kernel.startswith("short_rows"):
            rows = grid.threads // constants["TEAM"] * constants["ROUNDS"]
            assert rows * sizes.classes * launch.arguments["x"].itemsize <= target.shared_bytes // 2
            assert grid.blocks * rows >= sizes.rows
        elif launch.kernel.startswith(("rows", "columns")):
            assert sizes.parts * sizes.part_length >= sizes.classes
            assert sizes.part_length < 2**20
