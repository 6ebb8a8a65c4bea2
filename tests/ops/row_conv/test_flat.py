"""The CPU kernel for rows without gaps, against the definition."""

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, random
from row_conv_checks import case, gradient_for, offsets, on

import eaves
from eaves.ops.row_conv import reference
from eaves.runtime.accuracy import assert_close

pytestmark = pytest.mark.parametrize("backend", ["numpy"], indirect=True)


def forward(backend, arguments, kernel="flat"):
    with eaves.explain() as launches:
        y = backend.get(eaves.row_conv(**on(backend, arguments)))
    assert kernels_of(launches) == [kernel]
    return y


def check(backend, arguments, kernel="flat"):
    assert_close(forward(backend, arguments, kernel), reference.row_conv(**arguments))


@pytest.mark.parametrize(("width", "context"), [(1, 4), (2, 24), (3, 1), (3, 15), (7, 4), (33, 4), (257, 3)])
def test_vectors_start_at_any_channel_of_sequences_that_span_tiles(backend, width, context):
    lengths = 0, 1, 70, 0, 2, 3, 140_000 // width, 17, 600, 1, 0
    arguments = case((sum(lengths), width), context, context // 2, starts=offsets(*lengths))
    check(backend, arguments | {"bias": random(width, seed=3), "activation": "silu"})


@pytest.mark.parametrize(("time", "context", "lookback"), [(1, 4, 3), (2, 20, 0), (4, 300, 150), (8, 7, 3), (32, 4, 0)])
@pytest.mark.parametrize("width", [16, 80, 601])
def test_short_sequences(backend, time, context, lookback, width):
    check(backend, case((7, time, width), context, lookback))


@pytest.mark.parametrize("dtype", [float16, bfloat16, float64])
def test_types(backend, dtype):
    check(backend, case((3, 101, 3), 4, 2, dtype))


@pytest.mark.parametrize("dilation", [2, 37, 500])
def test_dilations(backend, dilation):
    check(backend, case((2, 200, 3), 5, 3, dilation=dilation))


@pytest.mark.parametrize("accumulate", [0.0, -0.5])
def test_padding_is_not_read_and_gets_no_result(backend, accumulate):
    lengths = np.array([30_000, 0, 77, 21_846])
    arguments = case((4, 30_000, 3), 5, 1, lengths=lengths, bias=random(3, seed=3))
    arguments["x"][np.arange(30_000) >= lengths[:, None]] = np.nan
    old = gradient_for(arguments["x"])
    y = forward(backend, arguments | {"out": old, "accumulate": accumulate})
    assert_close(y, reference.row_conv(**arguments).blended(old, accumulate=accumulate))


def test_an_infinity_stays_in_its_windows_and_its_sequence(backend):
    arguments = case((300, 3), 7, 3, starts=offsets(100, 101, 99))
    arguments["x"][[100, 150, 200], [0, 1, 2]] = np.inf
    check(backend, arguments)


@pytest.mark.short
def test_samples_may_lie_apart_and_the_filter_in_any_way(backend):
    arguments = case((6, 101, 3), 4, 2, bias=LAYOUTS["stepped"](random(3, seed=3)))
    check(backend, arguments | {"x": arguments["x"][::-2, 5:], "weight": LAYOUTS["fortran"](arguments["weight"])})


@pytest.mark.parametrize(("shape", "other"), [((3, 200, 2), "along_time"), ((50, 4, 48), "filter_rows")])
def test_rows_with_gaps_take_another_kernel_to_the_same_bits(backend, shape, other):
    arguments = case(shape, 4, 2, float32)
    cropped = arguments | {"x": LAYOUTS["cropped"](arguments["x"])}
    np.testing.assert_array_equal(forward(backend, arguments), forward(backend, cropped, other))
