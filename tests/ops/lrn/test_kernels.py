"""Each kernel and each of its geometries against the definition, with `explain` to show that it ran.

Tests share the geometries, since every new one is a compilation.
"""

import numpy as np
import pytest
from backends import FLOATS, LAYOUTS, bfloat16, float16, float32, float64, is_plain, kernels_of, placed, random

import eaves
from eaves.ops.lrn import reference
from eaves.ops.lrn.cpu import windows as cpu_windows
from eaves.runtime.accuracy import assert_close

WITHIN, LAST = {"region": "within"}, {"channel_axis": -1}


def check(backend, x, size, dy=None, **options):
    """Forward with the scale, and backward. Returns the launches of both."""
    options = {"alpha": 1.5, "k": 0.7} | options
    dy = random(x.shape, x.dtype.newbyteorder("="), seed=1) if dy is None else dy
    held = backend.put(x)
    with eaves.explain() as launches:
        y, scale = map(backend.get, eaves.lrn(held, size, return_scale=True, **options))
        dx = backend.get(eaves.lrn_backward(backend.put(dy), held, size, **options))
    expected = reference.lrn(x, size, return_scale=True, **options)
    assert_close(y, expected.y)
    assert_close(scale, expected.scale)
    assert_close(dx, reference.lrn_backward(dy, x, size, **options))
    assert y.dtype == dx.dtype == x.dtype.newbyteorder("=")
    assert scale.dtype == (float64 if y.dtype == float64 else float32)
    return launches


# The shape, type, size and options. Then the axis of a GPU thread's strip, the axes that sums are exchanged along, and
# the width of the vectors. Then how many of the window's axes run from line to line on the CPU, and inside a line.
SMALL = {
    "channels-first": ((2, 37, 301), float32, 5, {}, (1, [], 1), (1, 0)),
    "channels-first-vectors": ((2, 21, 24), bfloat16, (3, 0), {}, (1, [], 2), (0, 1)),
    "channels-last": ((131, 40), float16, 4, LAST, (0, [1], 8), (0, 1)),
    "three-channels": ((1500, 3), float32, 5, LAST, (0, [1], 1), (0, 1)),
    "long-line": ((2, 1, 4500), float32, (2, 9), WITHIN, (0, [1], 4), (0, 1)),
    "planes": ((2, 2, 19, 55), float32, 5, WITHIN, (1, [2], 1), (0, 2)),
    "small-planes": ((3, 9, 7, 6), float64, (0, 2), WITHIN, (0, [1, 2], 2), (0, 2)),
    "planes-channels-last": ((1, 9, 45, 24), float32, (1, 2), WITHIN | LAST, (0, [1], 2), (1, 1)),
    "half-planes-channels-last": ((1, 19, 21, 24), float16, 9, WITHIN | LAST, (0, [1], 4), (1, 1)),
    "volumes": ((1, 1, 5, 23, 31), float32, (2, 1), WITHIN, (0, [1, 2], 1), (1, 2)),
}
QUICK = ("channels-last", "planes", "small-planes", "planes-channels-last")
# These have one kernel on a GPU, which is named, and a pass for each axis on the CPU.
MEDIUM = {
    "across-medium": ((2, 245, 19), float32, (20, 6), {}, "slide"),
    "across-first-axis": ((45, 301), bfloat16, (0, 16), {"channel_axis": 0}, "slide"),
    "within-medium": ((1, 2, 21, 37), float16, 10, WITHIN, "slide"),
    "within-longest-in-several-tiles": ((1, 1, 33, 301), float32, 31, WITHIN, "slide"),
    "within-medium-channels-last": ((2, 90, 70, 8), float32, (9, 1), WITHIN | LAST, "slide"),
    "across-medium-channels-last": ((131, 40), float32, 31, LAST, "tiles"),
}
LARGE = {
    "across": ((2, 45, 19), float32, (26, 6), {}, 1),
    "within": ((1, 2, 21, 37), float16, 33, WITHIN, 2),
}


def spoil(x):
    """A huge value, NaN and infinity, at both ends and in the middle."""
    huge = 6e4 if x.dtype == float16 else 1e9
    for index, value in zip([0, x.size // 3, x.size // 2, -1], [np.nan, huge, -np.inf, np.nan], strict=True):
        x.flat[index] = value
    return x


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.sanitize] * (name in QUICK)) for name in SMALL])
def test_small_windows_take_one_kernel(backend, name):
    shape, dtype, size, options, on_gpu, on_cpu = SMALL[name]
    forward, _ = launches = check(backend, random(shape, dtype, scale=2), size, **options)
    slides = name == "half-planes-channels-last" and backend.kernels != "cpu"
    assert kernels_of(launches) == ["tiles", "slide" if slides else "tiles"]
    if backend.kernels == "cpu":
        assert (len(forward.constants["window"].axes), len(forward.arguments["steps"])) == on_cpu
    else:
        strip_axis, windowed, vec = (forward.constants[name] for name in ("STRIP_AXIS", "WINDOWED", "VEC"))
        assert (strip_axis, [axis for axis in range(6) if windowed >> axis & 1 and axis != strip_axis], vec) == on_gpu


@pytest.mark.sanitize
@pytest.mark.parametrize("name", MEDIUM)
def test_medium_windows_take_one_kernel_on_a_gpu(backend, name):
    shape, dtype, size, options, on_gpu = MEDIUM[name]
    ran = kernels_of(check(backend, random(shape, dtype, scale=2), size, **options))
    assert set(ran) == {"axis_pass" if backend.kernels == "cpu" else on_gpu}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", LARGE)
def test_large_windows_take_a_pass_for_each_axis(backend, name):
    shape, dtype, size, options, axes = LARGE[name]
    assert kernels_of(check(backend, random(shape, dtype, scale=2), size, **options)) == ["axis_pass"] * 3 * axes


@pytest.mark.parametrize("case", [*SMALL.values(), *MEDIUM.values(), *LARGE.values()], ids=[*SMALL, *MEDIUM, *LARGE])
def test_special_values_touch_only_their_windows(backend, case):
    shape, dtype, size, options, *_ = case
    check(backend, spoil(random(shape, dtype)), size, **options)
    check(backend, random(shape, dtype), size, dy=spoil(random(shape, dtype, seed=1)), **options)


def test_a_scale_of_zero_beyond_the_edges_makes_no_nan(backend):
    shape, dtype, size, options, *_ = SMALL["planes"]
    x = random(shape, dtype)
    x[:, :, [0, -1]] = x[..., [0, -1]] = 0
    check(backend, x, size, k=0.0, **options)


def test_a_single_neighbour(backend):
    check(backend, random((60, 33)), 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_types(backend, dtype):
    check(backend, random((2, 37, 301), dtype, scale=3), 5)


@pytest.mark.parametrize(
    ("beta", "dtype"),
    [(beta, float32) for beta in (0, 0.5, 1, 0.6, 2, -1.3, 7.5)] + [(0.6, float64), (3, float64)],
    ids=str,
)
def test_any_beta(backend, beta, dtype):
    x = random((1500, 3), dtype, scale=3)
    check(backend, x, 5, beta=beta, **LAST)
    # Scales of zero, infinity and NaN, and then negative ones, which have whole powers only.
    for alpha, k, special in [(1.5, 0.0, np.inf), (-1.5, -0.7, np.nan)]:
        x[0], x[1, 0], x[2, 0] = 0, special, np.nan
        y, _ = eaves.lrn(backend.put(x), 5, alpha, beta, k, return_scale=True, **LAST)
        assert_close(backend.get(y), reference.lrn(x, 5, alpha, beta, k, **LAST))


@pytest.mark.parametrize("beta", [0.75, 0.9876543, -0.4321])
def test_powers_keep_their_digits_over_the_whole_range(backend, beta):
    x = (random((1500, 3)) * np.logspace(-17, 18, 1500)[:, None]).astype(float32)
    x[0] = 0
    y, _ = eaves.lrn(backend.put(x), 5, 1.0, beta, 0.0, return_scale=True, **LAST)
    expected = reference.lrn(x, 5, 1.0, beta, 0.0, **LAST)
    np.testing.assert_allclose(backend.get(y), expected.value, rtol=2e-6)


def test_sums_of_very_many_equal_terms_do_not_drift(backend):
    x = np.full((2, 12_000, 2), 0.3, float32)
    _, scale = eaves.lrn(backend.put(x), 30_000, 30_000.0, k=0.0, return_scale=True)
    np.testing.assert_allclose(backend.get(scale), 12_000 * float(x[0, 0, 0]) ** 2, rtol=2e-6)


def test_a_window_larger_than_the_data_costs_what_one_that_covers_it_does(backend):
    x = random((1500, 3))
    covering, vast = (check(backend, x, size, alpha=float(size), **LAST) for size in (5, 10**15))
    assert [(each.geometry, each.constants) for each in vast] == [(each.geometry, each.constants) for each in covering]


@pytest.mark.parametrize(("shape", "size"), [((3, 7, 11), 1), ((33, 1, 7), 5)])
def test_a_window_of_one_element(backend, shape, size):
    check(backend, random(shape), size)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    x = LAYOUTS[layout](random((2, 37, 301)))
    ran = kernels_of(check(backend, x if backend.takes_any_layout or is_plain(x) else x.astype(float32), 5))
    assert ran == ["tiles", "tiles"] or layout in ("unaligned", "swapped")


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [((2, 9, 5, 7), 5, {}), ((2, 2, 5, 15, 17), (1, 2), WITHIN), ((2, 37, 6, 7, 3), (2, 1), WITHIN | LAST)],
)
def test_cropped_views_are_used_where_they_lie(backend, shape, size, options):
    x = LAYOUTS["cropped"](random(shape))
    held, out = backend.put(x), backend.put(x)
    with eaves.explain() as launches:
        assert eaves.lrn_backward(held, held, size, 1.0, out=out, **options) is out
    assert kernels_of(launches) == ["tiles"]
    assert_close(backend.get(out), reference.lrn_backward(x, x, size, 1.0, **options))


def test_more_axes_than_a_kernel_takes(backend):
    x = placed(random((3,) * 7), 0)[(slice(2),) * 7]
    out = backend.put(x)
    with eaves.explain() as launches:
        _, scale = eaves.lrn(backend.put(x), 3, 1.0, out=out, return_scale=True)
    assert kernels_of(launches)[0] == kernels_of(launches)[-1] == "copy"
    expected = reference.lrn(x, 3, 1.0, return_scale=True)
    assert_close(backend.get(out), expected.y)
    assert_close(backend.get(scale), expected.scale)


def test_gradient_in_another_layout_or_type_or_broadcast(backend):
    x = random((2, 37, 301))
    check(backend, x, 5, dy=LAYOUTS["channels_last"](x))
    check(backend, x, 5, dy=np.broadcast_to(np.float32(0.5), x.shape))
    check(backend, x, 5, dy=x.astype(float16))


@pytest.mark.parametrize("backend", ["numpy", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((3, 70, 10_001), 5, {}),
        ((11_000, 193), 9, LAST),
        ((7, 100, 55, 55), 3, WITHIN),
        ((1, 70, 30, 1008), (3, 4), WITHIN | LAST),
    ],
)
def test_outputs_of_many_tiles_that_go_round_the_cache(backend, shape, size, options):
    launches = check(backend, random(shape), size, **options)
    assert backend.kernels != "cpu" or launches[0].constants["nontemporal"]


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_nontemporal_stores_start_anywhere_in_a_vector(backend):
    x = random((11_000, 193))
    out = backend.put(placed(x, 20))
    eaves.lrn(x, 9, 1.0, out=out)
    assert_close(out, reference.lrn(x, 9, 1.0))


@pytest.mark.parametrize("backend", ["numpy", "opencl", "cuda"], indirect=True)
@pytest.mark.parametrize("size", [(0, 1), (14, 0), 15, 16])
def test_the_longest_small_windows(backend, size):
    for shape, options, on_gpu in [((2, 50, 333), {}, "slide"), ((70, 336), LAST, "tiles")]:
        ran = kernels_of(check(backend, random(shape, float16), size, **options))
        past_small = ["axis_pass"] * 3 if backend.kernels == "cpu" else [on_gpu] * 2
        assert ran == (past_small if size == 16 else ["tiles"] * 2)


@pytest.mark.parametrize("backend", ["numpy", "cuda"], indirect=True)
@pytest.mark.parametrize(("shape", "size"), [((2, 2, 70, 300), 9), ((1, 2, 9, 40, 41), 5), ((2, 1, 9, 2, 12), 7)])
def test_wide_windows_in_float64(backend, shape, size):
    check(backend, random(shape, float64), size, **WITHIN)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_lines_too_long_for_32_bit_positions(backend, monkeypatch):
    monkeypatch.setattr(cpu_windows, "_LONGEST_PERIOD", 1 << 15)
    # No other test has this window, so the kernel is compiled here. The sources' digest would not tell it apart.
    monkeypatch.setattr("eaves.runtime.cpu.compiler.cached", lambda kind, key, build: build())
    check(backend, random((3, 1, 100_003)), (7, 6), **WITHIN)


@pytest.mark.parametrize(
    ("shape", "size", "kernels"),
    [((2, 2, 19, 75), 9, ["tiles"] * 2), ((1, 1, 6, 20, 21), 5, ["tiles", *["axis_pass"] * 6])],
)
def test_small_device(small_device, shape, size, kernels):
    launches = check(small_device, random(shape), size, **WITHIN)
    assert kernels_of(launches) == kernels
    assert all(launch.geometry.threads <= 64 for launch in launches)
