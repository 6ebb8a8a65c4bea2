"""Worked examples, and what the functions promise about their arguments and results."""

import numpy as np
import pytest
from backends import LAYOUTS, float32, kernels_of, random
from depthwise_cases import CASES, check

import eaves
from eaves.ops.depthwise_conv import reference
from eaves.runtime.accuracy import assert_close


def image(values, *shape):
    """One sample of one channel, or one channel's window."""
    values = np.array(values, float32)
    return values.reshape(1, 1, *(shape or values.shape))


@pytest.mark.parametrize(
    ("x", "window", "options", "y"),
    [
        (image(range(36), 6, 6), image([[1, 1], [1, 1]]), {"stride": 2, "dilation": 3}, [[42, 50], [90, 98]]),
        (image([[2]]), image(range(25), 5, 5), {"padding": 2}, [[24]]),
        (image([[1, 2], [3, 4]]), image([[1, 10], [100, 1000]]), {"padding": "same"}, [[4321, 402], [43, 4]]),
        (image([[1, 2], [3, 4]]), image([[1, 10], [100, 1000]]), {"padding": "valid"}, [[4321]]),
        (
            image([[1, 2], [3, 4]]),
            image([[np.nan, np.inf], [np.inf, 5]]),
            {"padding": [(1, 0)] * 2, "stride": 2},
            [[5]],
        ),
    ],
)
def test_worked_results(backend, x, window, options, y):
    assert np.array_equal(backend.get(eaves.depthwise_conv(backend.put(x), window, **options)), image(y))
    assert np.array_equal(reference.depthwise_conv(x, window, **options).value, image(y))


def test_a_worked_gradient(backend):
    dy, x, window = image([[1, 1], [1, 1]]), image(range(16), 4, 4), image(range(1, 10), 3, 3)
    dx, dweight, dbias = eaves.depthwise_conv_backward(backend.put(dy), backend.put(x), window, None, 2, 1)
    assert np.array_equal(backend.get(dx), image([[5, 10, 5, 6], [10, 20, 10, 12], [5, 10, 5, 6], [8, 16, 8, 9]]))
    assert np.array_equal(backend.get(dweight), image([[5, 10, 12], [10, 20, 24], [18, 36, 40]]))
    assert dbias is None


def test_one_window_expanded_over_all_channels(backend):
    x, weight, bias = CASES["3-first"].arrays()
    check(backend, x, np.broadcast_to(weight[:1], weight.shape), np.broadcast_to(bias[:1], bias.shape), padding=1)


@pytest.mark.parametrize("layout", ["fortran", "stepped", "reversed", "swapped"])
def test_other_layouts_give_the_same(backend, layout):
    x, weight, bias = CASES["3-first"].arrays()
    dy = np.broadcast_to(float32.type(0.5), x.shape)
    check(backend, LAYOUTS[layout](x), LAYOUTS[layout](weight), LAYOUTS[layout](bias), dy, padding=1)


def test_channels_on_the_last_axis(backend):
    x, weight, bias = CASES["3-last"].arrays()
    x = np.moveaxis(x, 1, -1)
    assert (
        "copy" not in kernels_of(check(backend, x, weight, bias, padding=1, channel_axis=-1))
        or backend.kernels == "cpu"
    )


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((2, 3, 4, 5), (0, 1, 2, 3)),
        ((2, 3, 4, 5), (3, 2, 1, 0)),
        ((2, 3, 1, 5), (0, 2, 3, 1)),
        ((1, 3, 1, 1), (0, 1, 2, 3)),
    ],
)
def test_the_result_has_the_memory_order_of_x(shape, order):
    def in_order(shape):
        return random([shape[axis] for axis in order]).transpose(np.argsort(order))

    x, weight = in_order(shape), random((3, 1, 3, 3))
    y = eaves.depthwise_conv(x, weight, padding=2)
    assert y.strides == in_order(y.shape).strides
    assert_close(y, reference.depthwise_conv(x, weight, padding=2))
    assert eaves.depthwise_conv_backward(y, x, weight, padding=2).dx.strides == x.strides


def test_out_may_be_x_or_have_another_order(backend):
    x, weight, bias = CASES["3-first"].arrays()
    expected, held = reference.depthwise_conv(x, weight, bias, padding=1), backend.put(x)
    for out in (backend.put(LAYOUTS["channels_last"](x)), held):
        assert eaves.depthwise_conv(held, weight, bias, padding=1, out=out) is out
        assert_close(backend.get(out), expected)


def test_lists_and_parameters_of_other_types():
    assert eaves.depthwise_conv([[[1, 2, 3]]], [[[1, 10]]], [100]).tolist() == [[[121, 132]]]
    x = random((2, 3, 19, 20))
    gradients = eaves.depthwise_conv_backward(x, x, np.ones((3, 1, 3, 3)), np.ones(3, np.float16), padding=1)
    assert [gradient.dtype.name for gradient in gradients] == ["float32", "float64", "float16"]


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 0, 5, 5), (2, 3, 0, 5)])
def test_empty_inputs_give_empty_results_and_zero_gradients(backend, shape):
    x, weight, bias = backend.put(random(shape)), random((shape[1], 1, 3, 3)), random(shape[1])
    y = eaves.depthwise_conv(x, weight, bias)
    assert tuple(y.shape) == (*shape[:2], 3 if shape[2] else 0, 3)
    dx, dweight, dbias = map(backend.get, eaves.depthwise_conv_backward(y, x, weight, bias))
    assert dx.shape == shape
    assert np.array_equal(dweight, np.zeros_like(weight))
    assert np.array_equal(dbias, np.zeros_like(bias))


def test_a_window_larger_than_the_data_costs_no_more_than_one_that_covers_it(backend):
    x, weight = random((2, 2, 20, 3)), random((2, 1, 2001, 3))
    launches = check(backend, x, weight, padding="same")
    tables = [launch.arguments["table"] for launch in launches if "table" in launch.arguments]
    assert {table.shape for table in tables} == {(39 * 3 + 1, 2)}


def test_a_stride_and_a_dilation_beyond_32_bits(backend):
    x, weight, far = random((2, 3, 4, 5)), random((3, 1, 3, 3)), 1 << 40
    check(backend, x, weight, stride=(far, 1), padding=(1, far), dilation=(1, far))


@pytest.mark.parametrize("name", ["3-last", "3-first", "any-window"])
def test_a_new_image_size_compiles_nothing(backend, name):
    case, variants = CASES[name], set()
    for batch, height, width in ((2, 19, 20), (1, 1, 4), (5, 3, 64), (3, 150, 12)):
        x, weight, bias = map(backend.put, case._replace(shape=(batch, case.shape[1], height, width)).arrays())
        with eaves.explain() as launches:
            y = eaves.depthwise_conv(x, weight, bias, **case.options)
            eaves.depthwise_conv_backward(y, x, weight, bias, **case.options)
        blocks = [(getattr(each.geometry, "threads", 0), getattr(each.geometry, "min_blocks", 0)) for each in launches]
        variants.add(repr([(launch.kernel, launch.constants) for launch in launches] + blocks))
    assert len(variants) == 1


def test_results_do_not_depend_on_the_thread_count():
    x, weight, _ = CASES["3-first"]._replace(shape=(8, 6, 100, 120)).arrays()
    before, results = eaves.get_num_threads(), []
    try:
        for threads in (1, 3):
            eaves.set_num_threads(threads)
            results.append(eaves.depthwise_conv_backward(x, x, weight, padding=1).dweight)
    finally:
        eaves.set_num_threads(before)
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((3, 5))}, ValueError, "x must have samples, channels"),
        ({"x": np.ones((2, 3, 5, 5), complex)}, TypeError, "x must"),
        ({"weight": None}, TypeError, "weight must be an array"),
        ({"weight": np.ones((6, 1, 3, 3))}, ValueError, r"weight must have shape \(3, 1, \*window\)"),
        ({"weight": np.ones((3, 3, 3, 3))}, ValueError, "weight must have shape"),
        ({"weight": np.ones((3, 1, 3))}, ValueError, "with 2 positive lengths"),
        ({"weight": np.ones((3, 1, 0, 3))}, ValueError, "positive lengths"),
        ({"bias": np.ones(4)}, ValueError, r"bias must have shape \(3,\)"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must have one entry, or one for each of 2"),
        ({"dilation": 2**70}, ValueError, "dilation must be at least 1 and below"),
        ({"dilation": 3}, ValueError, "spans 7 elements along an axis on which x has only 5"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": [(1, 2, 3), 0]}, ValueError, "an integer or a pair"),
        ({"padding": "full"}, ValueError, "padding must be one of"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"channel_axis": 2}, ValueError, "channel_axis must be 1 or -1"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"out": np.ones((2, 3, 5, 5))}, ValueError, r"out must have shape \(2, 3, 3, 3\)"),
        ({"dy": np.ones((2, 3, 5, 5))}, ValueError, r"dy must have shape \(2, 3, 3, 3\)"),
        ({"dy": None}, TypeError, "dy must be an array"),
        ({"dy": np.ones((2, 3, 3, 3)), "wrt": ["bias"]}, ValueError, "bias must be an array"),
        ({"dy": np.ones((2, 3, 3, 3)), "wrt": ["state"]}, ValueError, "wrt must be a subset"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    function = eaves.depthwise_conv_backward if "dy" in changes else eaves.depthwise_conv
    with pytest.raises(error, match=message):
        function(**{"x": np.ones((2, 3, 5, 5)), "weight": np.ones((3, 1, 3, 3))} | changes)
