"""Drawn shapes, layouts, options and special values."""

import numpy as np
from backends import LAYOUTS, examples_for, float32, is_plain, random
from depthwise_cases import CASES, check
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from eaves.ops.depthwise_conv import reference

LENGTHS = st.integers(1, 9) | st.integers(1, 40)


def spoil(draw, *arrays):
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf]), max_size=2)):
        array = draw(st.sampled_from(arrays))
        array[tuple(draw(st.integers(0, length - 1)) for length in array.shape)] = special


def result_shape(x, weight, options):
    try:
        return reference.depthwise_conv(x[:1, :1], weight[:1], **options).value.shape[2:]
    except ValueError:  # The window is longer than the padded input.
        assume(False)


def test_any_size_matches_the_definition(backend):
    """These draws reuse the compiled kernels of the shared cases."""

    @settings(max_examples=settings().max_examples // 5)
    @given(st.data())
    def run(data):
        case = CASES[data.draw(st.sampled_from(list(CASES)))]
        lengths = [data.draw(LENGTHS if len(case.window) < 3 else st.integers(1, 9)) for _ in case.window]
        # A GPU has another kernel for widths that are whole vectors, and a single column has no layout.
        lengths[-1] = lengths[-1] * 8 if case.vec == 4 and not case.layout else 2 * lengths[-1] + 1
        case = case._replace(shape=(data.draw(st.integers(1, 6)), case.shape[1], *lengths))
        x, weight, bias = case.arrays()
        dy = random((*x.shape[:2], *result_shape(x, weight, case.options)), x.dtype, seed=1)
        spoil(data.draw, x, weight, dy)
        check(backend, x, weight, bias, dy, **case.options)

    run()


def test_any_window_and_layout_match_the_definition(backend):
    @settings(max_examples=examples_for(backend).max_examples // 3)
    @given(st.data())
    def run(data):
        def for_each_axis(strategy):
            return tuple(data.draw(strategy) for _ in range(axes))

        axes, channels = data.draw(st.sampled_from([2, 1, 3])), data.draw(st.sampled_from([4, 1, 3, 18]))
        x = random((data.draw(st.integers(1, 3)), channels, *for_each_axis(st.integers(1, 60 // axes))), float32)
        weight = random((channels, 1, *for_each_axis(st.integers(1, 5))), seed=2)
        options = {
            "stride": for_each_axis(st.sampled_from([2, 1, 1, 3, 5])),
            "padding": for_each_axis(st.tuples(st.integers(0, 4), st.integers(0, 4))),
            "dilation": for_each_axis(st.sampled_from([1, 1, 2, 3])),
        }
        dy = random((*x.shape[:2], *result_shape(x, weight, options)), seed=1)
        spoil(data.draw, x, weight, dy)
        x, weight, dy = (LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](array) for array in (x, weight, dy))
        x, weight, dy = (
            each if backend.takes_any_layout or is_plain(each) else each.astype(float32) for each in (x, weight, dy)
        )
        check(backend, x, weight, random(channels, seed=3), dy, **options)

    run()
