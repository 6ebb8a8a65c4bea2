"""The GPU kernels for samples without gaps, against the definition."""

import numpy as np
import pytest
from backends import bfloat16, float16, float32, placed, random
from row_conv_checks import case, check, gradient_for, on, transposed

import eaves
from eaves.runtime.accuracy import Expected, assert_close

pytestmark = pytest.mark.parametrize("backend", ["opencl", "cuda", "cupy"], indirect=True)

GAPLESS = ["gapless"], ["gapless_backward", "sum_partials"]


def time_last(shape, dtype=bfloat16, **more):
    """The tests share one filter, since compiling takes most of their time."""
    return case(shape, 7, 2, dtype, layout=transposed, bias=random(shape[-1], dtype, seed=3), **more)


def with_padding(arguments, lengths):
    """The arguments and a gradient, both of which hold NaN beyond the lengths."""
    dy, padding = gradient_for(arguments["x"]), np.arange(arguments["x"].shape[1]) >= np.array(lengths)[:, None]
    arguments["x"][padding] = dy[padding] = np.nan
    return arguments | {"lengths": np.array(lengths)}, dy


@pytest.mark.parametrize("shape", [(3, 25, 301), (3, 101, 77), (2, 7001, 3), (1, 3328, 1)], ids=str)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_channels_begin_anywhere_in_a_block_and_in_a_vector(backend, shape, activation):
    arguments = time_last(shape, activation=activation)
    arguments["x"] = placed(arguments["x"].swapaxes(1, 2), 6).swapaxes(1, 2)
    assert check(backend, arguments) == GAPLESS


@pytest.mark.sanitize
@pytest.mark.parametrize(("time", "dtype", "activation"), [(128, float16, "silu"), (16, float32, None)])
def test_rows_that_would_begin_on_one_bank_are_skewed(backend, time, dtype, activation):
    arguments, dy = with_padding(time_last((3, time, 4224 // time), dtype, activation=activation), [time, 0, 11])
    with eaves.explain() as launches:
        assert check(backend, arguments, dy) == GAPLESS
    assert [launch.constants.get("SKEWED") for launch in launches] == [True, True, None]


@pytest.mark.sanitize
def test_a_few_interleaved_channels(backend):
    arguments, dy = with_padding(case((3, 777, 9), 7, 6, bfloat16, activation="relu"), [777, 400, 1])
    assert check(backend, arguments, dy) == GAPLESS


@pytest.mark.parametrize("wrt", [("x",), ("weight", "bias")])
def test_some_gradients_alone(backend, wrt):
    _, backward = check(backend, time_last((3, 101, 77), activation="silu"), wrt=wrt)
    assert backward == GAPLESS[1][: len(wrt)]


def test_samples_may_lie_apart(backend):
    arguments = time_last((6, 101, 77))
    assert check(backend, arguments | {"x": arguments["x"][::2]}) == GAPLESS


def test_an_infinity_stays_in_its_windows(backend):
    arguments = time_last((2, 101, 77))
    dy = gradient_for(arguments["x"])
    arguments["x"][0, [0, 100], 5] = dy[1, [0, 100], 7] = np.inf
    assert check(backend, arguments, dy, is_finite=False) == GAPLESS


def test_long_sums_of_like_terms_stay_accurate(backend):
    x = transposed(np.full((16_000, 26, 64), 0.1, float32))
    x, dy = backend.put(x), backend.put(np.ones_like(x))
    with eaves.explain() as launches:
        dweight = eaves.row_conv_backward(dy, x, np.ones((12, 64), float32), lookback=1).dweight
    sums, _ = launches
    assert sums.kernel == "gapless_backward"
    assert sums.arguments["sizes"].tile_samples > sums.constants["SUMMED_SAMPLES"]
    total = 16_000 * (26 - abs(np.arange(12)[:, None] - 1)) * np.full(64, float(float32.type(0.1)))
    assert_close(backend.get(dweight), Expected(total, total))


@pytest.mark.sanitize
def test_garbage_lengths_touch_nothing_else(backend):
    given = on(backend, time_last((3, 128, 33), float16, activation="silu"))
    given["lengths"] = backend.put(np.array([2**31 - 1, -(2**31), 129], np.int32))
    with eaves.explain() as launches:
        results = eaves.row_conv(**given), eaves.row_conv_backward(given["x"], **given).dx
    assert launches[0].kernel == "gapless"
    assert all(np.isfinite(backend.get(result)).all() for result in results)


@pytest.mark.parametrize(
    ("shape", "lookback", "dtype", "layout"),
    [
        ((40, 50, 130), 15, bfloat16, transposed),
        ((3, 3500, 2), 31, float32, transposed),
        ((2, 999, 3), 0, float16, None),
    ],
)
def test_the_longest_filter_on_nvidia(backend, shape, lookback, dtype, layout):
    if backend.kernels == "opencl" and "NVIDIA" not in backend.queue.device.vendor:
        pytest.skip("other devices leave such filters to other kernels")
    assert check(backend, case(shape, 32, lookback, dtype, layout=layout, activation="silu")) == GAPLESS
