"""Each way in which layer norm's kernels go through memory, against the definition."""

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, like, placed, random
from layer_norm_cases import Case

import eaves
from eaves.ops.common.activations import IDENTITY
from eaves.ops.common.norm import Phase, ShapeAndType
from eaves.ops.layer_norm import planner, reference
from eaves.ops.layer_norm.problem import Options
from eaves.runtime.accuracy import assert_close
from eaves.runtime.gpu.cuda import cuda_device


def on(*kinds):
    return pytest.mark.parametrize("backend", kinds, indirect=True)


def main_launches(launches):
    return [launch for launch in launches if launch.kernel in ("forward", "backward")]


def is_columns(launch):
    return launch.constants["tiling"].is_columns if launch.backend == "cpu" else launch.constants["COLUMNS"]


ROWS = {
    "whole vectors": lambda: Case(random((37, 96), bfloat16), skip=bfloat16),
    "odd width": lambda: Case(random((21, 77), float16), rms=True, activation="relu"),
    "mixed types": lambda: Case(random((5, 1000)), skip=bfloat16, dtype=bfloat16),
    "heads of a packed projection": lambda: Case(random((2, 9, 3, 4, 16))[:, :, 0].transpose(0, 2, 1, 3), rms=True),
    "float64 without parameters": lambda: Case(random((2, 3, 5, 6), float64), -2, 2, affine=False),
}
COLUMNS = {
    "whole vectors": lambda: Case(random((3, 24, 8, 10), bfloat16), 1, rms=True, activation="silu"),
    "odd planes": lambda: Case(random((3, 37, 7, 11)), 1, skip=float32),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_read_once(backend, name):
    for launches in ROWS[name]().check(backend):
        assert [is_columns(launch) for launch in main_launches(launches)] == [False]


@pytest.mark.sanitize
@pytest.mark.parametrize("name", COLUMNS)
def test_a_strided_axis_is_read_once(backend, name):
    for launches in COLUMNS[name]().check(backend):
        assert [is_columns(launch) for launch in main_launches(launches)] == [True]


LONG = {
    "rows": lambda: Case(random((2, 140_001)), skip=float32),
    "columns": lambda: Case(random((2, 3000, 72), float16), 1, rms=True),
}


@pytest.mark.parametrize("name", LONG)
def test_a_row_too_long_to_keep_is_read_again(backend, name):
    for launches in map(main_launches, LONG[name]().check(backend)):
        if backend.kernels != "cpu":
            assert [launch.constants["PHASE"] for launch in launches] == [Phase.REDUCE, Phase.APPLY]
        else:
            assert [launch.constants["tiling"].keeps for launch in launches] == [False]


@on("cuda", "cupy")
@pytest.mark.parametrize("shape", [(70, 40000), (40, 65536)], ids=str)
@pytest.mark.parametrize("rms", [False, True])
def test_a_cluster_holds_a_long_row(backend, shape, rms):
    if cuda_device(0).target.max_cluster < 4:
        pytest.skip("this GPU has no clusters")
    for launches in Case(random(shape, bfloat16), rms=rms, skip=bfloat16).check(backend):
        assert [launch.geometry.cluster > 1 for launch in main_launches(launches)] == [True]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "make", [lambda: Case(random((2, 4500))), lambda: Case(random((2, 700, 4)), 1)], ids=["rows", "columns"]
)
def test_a_device_with_small_blocks_cuts_rows_into_parts(small_device, make):
    forward, backward = make().check(small_device)
    assert [kernel for kernel in kernels_of(forward) if kernel != "copy"] == ["forward", "merge", "forward"]
    assert kernels_of(backward) == ["backward", "sum_terms", "backward", "sum_terms"]


def test_the_parts_of_a_very_long_row_are_merged_by_a_whole_block(small_device):
    x = random((1, 150_000)) + 1000
    x[0, 0] = 1e6
    with eaves.explain() as launches:
        y = eaves.layer_norm(small_device.put(x), x.shape[1])
    assert launches[1].constants["TEAM"] == 64
    assert_close(small_device.get(y), reference.layer_norm(x, x.shape[1]))


def test_many_rows_add_up_without_drift(backend):
    """Equal terms are the worst case for a chain of additions."""
    x = np.tile(random((1, 96), bfloat16), (8000, 1))
    Case(placed(x, 0), skip=np.zeros_like(x), dy=np.full_like(x, 0.3)).check(backend)


@pytest.mark.parametrize("wrt", [["x"], ["bias"]], ids=str)
def test_a_gradient_that_is_not_wanted_is_not_made(backend, wrt):
    _, backward = ROWS["whole vectors"]().check(backend, wrt)
    assert kernels_of(backward) == (["backward"] if wrt == ["x"] else ["backward", "sum_terms"])


def test_the_parameters_of_a_long_row_need_no_sums_over_it(backend):
    _, backward = LONG["columns"]().check(backend, ["weight"])
    assert kernels_of(backward) == ["backward", "sum_terms"]


@on("numpy")
@pytest.mark.parametrize("axis", [1, 2])
def test_a_large_result_bypasses_the_cache(backend, axis, monkeypatch):
    monkeypatch.setattr("eaves.runtime.plan.Plan.bypasses_cache", lambda *_: True)
    for launches in Case(random((3, 48, 80)), axis, skip=float32).check(backend):
        assert main_launches(launches)[0].constants["tiling"].nontemporal


@on("numpy", "opencl", "cupy")
@pytest.mark.parametrize("axis", [1, 3])
def test_each_array_may_have_a_layout_of_its_own(backend, axis):
    x = random((2, 6, 5, 6))
    for of_x, of_skip, of_dy in [("cropped", "fortran", "stepped"), ("reversed", "offset", "channels_last")]:
        skip, dy = LAYOUTS[of_skip](like(x, float32, 5)), LAYOUTS[of_dy](like(x, float32, 6))
        Case(LAYOUTS[of_x](x), axis, skip=skip, dy=dy).check(backend)


@on("numpy", "opencl", "cuda")
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 1, 3, 2), (1, 0, 2, 3)], ids=["reordered", "interleaved", "after"])
def test_several_normalized_axes_may_lie_in_any_order(backend, order):
    axis, count = (1, 3) if order[1] == 3 else (1, 2)
    Case(random((4, 4, 6, 4)).transpose(order), axis, count).check(backend)


@on("numpy")
def test_more_axes_than_a_kernel_takes_cost_one_copy(backend):
    forward, _ = Case(random((3,) * 6 + (8,))[(np.s_[:2],) * 6], affine=False).check(backend)
    assert kernels_of(forward) == ["copy", "forward"]


@pytest.mark.sanitize
@on("opencl", "cuda")
@pytest.mark.parametrize(("shape", "dtype"), [((3, 70, 40), float32), ((2, 3, 9001), bfloat16)])
def test_each_sample_may_have_parameters_of_its_own(backend, shape, dtype):
    """Only `convert` asks for that, so this calls the planners."""
    x, dy, (samples, _, width) = random(shape, dtype), random(shape, dtype, seed=1), shape
    weight, bias = np.split(random((samples, 2 * width), bfloat16, seed=2), 2, 1)
    options, form = Options((width,), None, True, IDENTITY, modulates=True), ShapeAndType(weight.shape, float32)
    held = [backend.put(each) for each in (x, dy, weight, bias)]
    y, _, statistics = planner.forward(held[0], None, None, *held[2:], 1e-5, options, None, planner.Result(), True)
    arrays = *held[:2], None, statistics, *held[2:], 1e-5
    gradients = planner.backward(*arrays, options, planner.Wanted(True, form, form))[:3]
    for sample in range(samples):
        expected_y, _, saved = reference.layer_norm(
            x[sample], width, weight[sample], bias[sample], return_sum=True, return_saved=True
        )
        expected = expected_y, *reference.layer_norm_backward(dy[sample], x[sample], saved)
        for found, wanted in zip((y, *gradients), expected, strict=True):
            assert_close(backend.get(found)[sample], wanted)
