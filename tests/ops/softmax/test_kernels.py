"""Each kernel against the definition, with `explain` to show that it ran."""

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, bfloat16, float16, float32, float64, kernels_of, placed, random

import eaves
from eaves.ops.softmax import reference
from eaves.runtime.accuracy import assert_close


def check(backend, x, axis=-1, log=False, dy=None):
    """Forward and backward. Returns the forward kernels."""
    name = "log_softmax" if log else "softmax"
    with eaves.explain() as launches:
        y = getattr(eaves, name)(backend.put(x), axis)
    assert_close(backend.get(y), getattr(reference, name)(x, axis))
    dy = random(x.shape, x.dtype.newbyteorder("="), seed=1) if dy is None else dy
    dx = getattr(eaves, f"{name}_backward")(backend.put(dy), y, axis)
    assert_close(backend.get(dx), getattr(reference, f"{name}_backward")(dy, backend.get(y), axis))
    assert backend.get(dx).dtype == backend.get(y).dtype == x.dtype.newbyteorder("=")
    return kernels_of(launches)


SPLIT = ["summarise_parts", "finish_parts"]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "on_cpu", "on_gpu"),
    [
        ((1001, 2), -1, float32, ["packed_rows"], ["short_rows"]),
        ((700, 21), -1, bfloat16, ["rows"], ["short_rows"]),
        ((37, 197), -1, float16, ["rows"], ["rows"]),
        ((9, 2500), -1, float64, ["rows"], None),
        ((2, 300_001), -1, float32, SPLIT, None),
        ((2, 21, 9, 16), 1, float32, ["columns"], ["columns"]),
        ((2, 3, 65, 65), 1, bfloat16, ["columns"], ["columns"]),
        ((2, 19, 4099), 1, float32, ["columns"], ["columns"]),
        ((2, 150, 3, 5), 1, bfloat16, ["columns"], ["columns"]),
        ((3, 100, 49), 1, float32, ["columns"], ["columns"]),
        ((21_000, 72), 0, float16, ["columns"], ["columns", "merge", "columns"]),
        ((2, 5001, 49), 1, bfloat16, ["columns"], ["columns", "merge", "columns"]),
    ],
)
def test_each_kernel(backend, shape, axis, dtype, on_cpu, on_gpu, log):
    ran = check(backend, random(shape, dtype, scale=4), axis, log)
    assert ran == (on_cpu if backend.kernels == "cpu" else on_gpu or ["rows"] * len(ran))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "axis"), [((333, 3), -1), ((37, 197), -1), ((2, 300_001), -1), ((5000, 8), 0)])
def test_scale_comes_after_the_maximum_is_subtracted(backend, shape, axis, name):
    x, dy = random(shape, scale=4) + np.float32(1e5), random(shape, seed=1)
    x.flat[1] = -np.inf
    y = getattr(eaves, name)(backend.put(x), axis, scale=1 / 0.7)
    assert_close(backend.get(y), getattr(reference, name)(x, axis, scale=1 / 0.7))
    dx = getattr(eaves, f"{name}_backward")(backend.put(dy), y, axis, scale=1 / 0.7)
    assert_close(backend.get(dx), getattr(reference, f"{name}_backward")(dy, backend.get(y), axis, scale=1 / 0.7))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_types(backend, dtype):
    check(backend, random((5, 256), dtype, scale=4))


def test_a_row_of_very_many_parts(backend):
    ran = check(backend, random((1, 2_200_000), scale=2), log=True)
    assert ran == (SPLIT if backend.kernels == "cpu" else ["rows", "merge", "rows"])


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_the_longest_row_that_keeps_its_exponentials_on_the_cpu(backend):
    assert check(backend, random((8, 1 << 18), bfloat16, scale=4)) == ["rows"]


@pytest.mark.parametrize("step", [1, 2])
def test_parts_of_a_row_in_place_that_lie_far_apart_or_are_masked(backend, step):
    x = random((2, 300_001 * step), scale=4)[:, ::step]
    x[0, :100_000], x[0, 200_000:], x[1, -9:] = -np.inf, x[0, 200_000:] - 40, 60
    expected, out = reference.softmax(x), backend.put(x)
    assert_close(backend.get(eaves.softmax(out, out=out)), expected)


@pytest.mark.parametrize("width", [3, 4, 5, 7, 8, 12, 16])
def test_short_widths(backend, width):
    check(backend, random((333, width), scale=4))


@pytest.mark.parametrize("width", [9000, 20_000, 50_257, 128_256, 262_144])
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_rows_that_fill_a_cluster(backend, width):
    check(backend, random((3, width), bfloat16, scale=4), log=True)
    check(backend, random((3, width), scale=4))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_columns_that_need_a_large_block(backend):
    assert check(backend, random((2, 1000, 64), float16, scale=4), axis=1, log=True) == ["columns"]


@pytest.mark.sanitize
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 3000, 72), float32), ((2, 1500, 40), bfloat16), ((1, 9000, 8), float32)]
)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_columns_that_fill_a_cluster(backend, shape, dtype, log):
    x = random(shape, dtype, scale=4)
    x[0, : shape[1] // 2, 1], x[0, -1, 2] = -np.inf, 60
    with eaves.explain() as launches:
        eaves.softmax(backend.put(x), 1)
    if backend.torch.cuda.get_device_capability() >= (9, 0):
        assert [launch.geometry.cluster > 1 for launch in launches] == [True]
    check(backend, x, axis=1, log=log)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    check(backend, LAYOUTS[layout](random((2, 5, 6, 7))), axis=1)


@pytest.mark.parametrize("axis", [-1, 1, (1, 2, 3), None, (0, 2)])
def test_cropped_views_are_used_where_they_lie(backend, axis):
    x = LAYOUTS["cropped"](random((2, 5, 6, 7)))
    out = backend.put(x)
    with eaves.explain() as launches:
        assert eaves.softmax(backend.put(x), axis, out=out) is out
    assert len(launches) == 1
    assert_close(backend.get(out), reference.softmax(x, axis))


def test_more_axes_than_a_kernel_takes(backend):
    ran = check(backend, random((2,) * 10), axis=(0, 2, 4, 6, 8))
    assert ran[0] == ran[-1] == "copy"


def test_gradient_in_another_layout_or_broadcast(backend):
    x = LAYOUTS["channels_last"](random((2, 6, 4, 5)))
    check(backend, x, axis=1)
    check(backend, x, axis=1, log=True, dy=np.broadcast_to(np.float32(0.5), x.shape))


@pytest.mark.parametrize("width", [1, 7, 1025, 50_257])
def test_odd_widths_at_every_alignment(backend, width):
    x = random((3, width), float16, scale=3)
    for skip_in, skip_out in [(n, n) for n in range(8)] + [(1, 0), (0, 3), (4, 0), (7, 5)]:
        out = backend.put(placed(x, 2 * skip_out))
        eaves.softmax(backend.put(placed(x, 2 * skip_in)), out=out)
        assert_close(backend.get(out), reference.softmax(x))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1050, 2049), -1), ((1_100_000, 2), -1), ((2, 9, 120_000), 1), ((2, 1_100_001), -1)]
)
@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_outputs_that_go_round_the_cache(backend, shape, axis):
    x = random(shape)
    with eaves.explain() as launches:
        y = eaves.softmax(backend.put(x), axis)
    assert launches[-1].constants["nontemporal"]
    assert_close(backend.get(y), reference.softmax(x, axis))


def test_short_ragged_rows_go_through_the_cache():
    with eaves.explain() as launches:
        eaves.softmax(np.zeros((40_000, 257), float32))
    assert not launches[-1].constants["nontemporal"]


@pytest.mark.parametrize(("shape", "axis"), [((300, 21), -1), ((3, 5000), -1), ((2, 300, 8), 1)])
def test_small_device(small_device, shape, axis):
    check(small_device, random(shape, scale=4), axis)


@pytest.mark.short
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "axis", "log"),
    [
        ((70, 2), -1, False),
        ((70, 21), -1, False),
        ((5, 197), -1, True),
        ((1, 33_001), -1, True),
        ((2, 21, 12), 1, False),
        ((1400, 16), 0, True),
    ],
)
def test_small_cases_of_each_kernel(backend, shape, axis, log):
    check(backend, random(shape, scale=4), axis, log)
