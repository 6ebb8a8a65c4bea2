"""Each of the losses' kernels against the definition, and the shapes that choose it."""

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, bfloat16, float16, float32, kernels_of, random
from loss_cases import FORMULAS, check_loss, targets_for
from selection import with_short

# Each has the logits, their axis of classes, and the kernel that reads them on a GPU and on the CPU.
SHAPES = {
    "rows": (lambda dtype: random((9, 1024), dtype, 3), -1, "rows", "rows"),
    "ragged rows": (lambda dtype: random((7, 1237), dtype, 3), -1, "rows", "rows"),
    "short rows": (lambda dtype: random((301, 7), dtype, 3), -1, "short_rows", "columns"),
    "columns": (lambda dtype: random((2, 21, 12, 12), dtype, 3), 1, "columns", "columns"),
}


def first_passes(launches):
    return [kernel for kernel in kernels_of(launches) if kernel not in ("copy", "merge", "total")]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_kernel_computes_each_formula(backend, shape, formula):
    make, axis, on_gpu, on_cpu = SHAPES[shape]
    dtype = FLOATS[(list(SHAPES).index(shape) + list(FORMULAS).index(formula)) % len(FLOATS)]
    forward, backward = check_loss(backend, make(dtype), axis, **FORMULAS[formula])
    assert first_passes(forward) == [on_cpu if backend.kernels == "cpu" else on_gpu]
    assert kernels_of(backward) == [f"{on_gpu}_backward"] or (backend.kernels == "cpu" and len(backward) == 1)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", with_short(SHAPES, "columns"))
def test_backward_can_write_over_x(backend, shape):
    make, axis, *_ = SHAPES[shape]
    _, backward = check_loss(backend, make(bfloat16), axis, out="x", **FORMULAS["smoothed"] | {"reduction": "mean"})
    assert len(backward) == 1


@pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("classes", "dtype", "formula", "team"),
    [pytest.param(150, bfloat16, "smoothed", 2, marks=pytest.mark.sanitize), (255, float32, "entropy", 8)],
)
def test_teams_share_the_longer_short_rows(backend, classes, dtype, formula, team):
    forward, backward = check_loss(backend, random((131, classes), dtype, 3), -1, **FORMULAS[formula])
    assert [launch.constants["TEAM"] for launch in forward if launch.kernel == "short_rows"] == [team]
    assert kernels_of(backward) == ["short_rows_backward"]


@pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
@pytest.mark.parametrize("classes", [2, 7])
def test_a_vector_is_read_if_any_of_its_short_rows_counts(backend, classes):
    x, rows = random((997, classes), bfloat16, 3), np.arange(997)
    target = np.where(rows % 13 == 0, rows % classes, -100)
    x[target < 0] = np.nan
    check_loss(backend, x, -1, target, reduction="none")


@pytest.mark.parametrize("formula", ["mean", "capped", "entropy"])
@pytest.mark.parametrize("axis", [1, 0], ids=["rows", "columns"])
def test_few_long_rows_are_cut_into_parts(backend, axis, formula):
    x = random((3, 40_003) if axis else (9001, 4), scale=3)
    forward, _ = check_loss(backend, x, axis, **FORMULAS[formula])
    (reader,) = (launch for launch in forward if launch.kernel in ("rows", "columns"))
    assert reader.arguments["sizes"].parts > 1


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(2, 2500), (400, 3), (40, 50)], ids=str)
def test_a_device_with_small_blocks(small_device, shape):
    check_loss(small_device, random(shape), weight=np.ones(shape[1], float32))
    check_loss(small_device, random(shape[::-1]), 0, **FORMULAS["entropy"])


def test_very_many_blocks_are_summed_in_two_rounds(small_device):
    forward, _ = check_loss(small_device, random((70_000, 32)))
    assert kernels_of(forward).count("total") == 2


@pytest.mark.parametrize("classes", [1024, 1237])
def test_a_slice_of_the_logits_is_read_where_it_lies(backend, classes):
    x = random((3, 6, classes), bfloat16)
    labels = targets_for(x, -1)
    x[:, -1] = np.nan
    forward, backward = check_loss(backend, x[:, :-1], -1, labels[:, 1:])
    # Only the targets are copied, for `saved`. PyTorch does that itself for a tensor.
    assert {launch.arguments["source"].shape for launch in forward if launch.kernel.startswith("copy")} <= {(3, 5)}
    assert len(backward) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [1, -1])
def test_any_layout_of_every_array(backend, layout, axis):
    x, held = random((3, 10, 37), float16), LAYOUTS[layout]
    check_loss(backend, held(x), axis, held(targets_for(x, axis)), reduction="none")
    check_loss(backend, x, axis, out=held(x), reduction="none")


def test_more_axes_than_a_kernel_takes(backend):
    x = random((3,) * 8)[(slice(2),) * 8]
    check_loss(backend, x, 3, out=random((3,) * 8)[(slice(1, 3),) * 8], **FORMULAS["entropy"])


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_large_gradient_bypasses_the_cache(backend, axis):
    _, (launch,) = check_loss(backend, random((2, 150, 8192)), axis)
    assert backend.kernels != "cpu" or launch.constants["nontemporal"]


@pytest.mark.parametrize("axis", [1, 0], ids=["rows", "columns"])
def test_long_sums_do_not_drift(backend, axis):
    """Equal terms round alike, and a rising row moves its maximum at every chunk."""
    x = np.stack([np.full(600_000, -1.3), np.linspace(-4, 4, 600_000)]).astype(float32)
    x[0, -1] = 0
    x = x if axis else np.ascontiguousarray(x.T)
    check_loss(backend, x, axis, np.array([5, 599_999]), **FORMULAS["entropy"])
    check_loss(backend, x, axis, np.array([5, 599_999]), **FORMULAS["smoothed"])


@pytest.mark.parametrize("formula", ["weighted", "smoothed", "capped", "entropy"])
@pytest.mark.parametrize("shape", SHAPES)
def test_special_values_stay_in_their_rows(backend, shape, formula):
    make, axis, *_ = SHAPES[shape]
    x = make(FLOATS[(list(SHAPES).index(shape) + list(FORMULAS).index(formula)) % len(FLOATS)])
    rows = np.moveaxis(x, axis, -1)[(0,) * (x.ndim - 2)]
    target = targets_for(x, axis)
    own = target[(0,) * (x.ndim - 2)]
    rows[0, :-1], own[0] = -np.inf, x.shape[axis] - 1
    rows[1], own[1] = np.nan, -100
    rows[2, ::2], own[2] = -np.inf, 2
    rows[3, 3], rows[4, 1], rows[5] = np.nan, np.inf, -np.inf
    rows[6, 1:], own[6] = np.finfo(np.float16).min, 0
    options = FORMULAS[formula]
    check_loss(backend, x, axis, target, **options | ({} if formula == "entropy" else {"reduction": "none"}))


@pytest.mark.parametrize("softcap", [None, 30.0, 1e4])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_dominant_target_keeps_its_relative_accuracy(backend, shape, softcap):
    make, axis, *_ = SHAPES[shape]
    x = make(float32) / 3
    target = np.maximum(targets_for(x, axis), 0)
    np.put_along_axis(x, np.expand_dims(target, axis), 25, axis)
    check_loss(backend, x, axis, target, return_entropy=True, softcap=softcap)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", SHAPES)
def test_a_wrong_target_on_a_gpu_spoils_only_its_row(backend, shape):
    if backend.kernels == "cpu":
        pytest.skip("a target on the host is refused")
    make, axis, *_ = SHAPES[shape]
    x = make(bfloat16)
    target = targets_for(x, axis)
    target.flat[2:6] = -1, x.shape[axis], 2**62, -(2**63)
    check_loss(backend, x, axis, target, **FORMULAS["smoothed"])
