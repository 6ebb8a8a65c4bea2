"""What layer and RMS norm promise: known hard cases, their arguments, and their errors."""

import pickle

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, placed, random

import eaves
from eaves.ops.layer_norm import reference
from eaves.runtime.accuracy import assert_close


def put(backend, values, dtype=float32):
    return backend.put(np.array(values, dtype))


def assert_values(backend, found, expected, rtol=1e-5):
    np.testing.assert_allclose(backend.get(found).astype(float64), expected, rtol=rtol, atol=1e-7)


def test_the_sum_and_its_gradient(backend):
    x, skip, ones = (put(backend, values) for values in ([1, 2, 6], [1, 0, -1], [1, 1, 1]))
    y, s, saved = eaves.layer_norm(x, 3, [1, 2, 3], [0, 0, 1], 0, skip=skip, return_sum=True, return_saved=True)
    assert_values(backend, y, [-0.7071068, -1.414214, 5.242641])
    assert_values(backend, s, [2, 2, 5])
    assert_values(backend, eaves.layer_norm_backward(ones, s, saved, dsum=ones, wrt=["x"]).dx, [0.6464466, 1.353553, 1])
    assert (backend.get(saved.mean), backend.get(saved.var)) == (3, pytest.approx(2))


def test_special_rows(backend):
    """A mean that dwarfs the spread, constant rows of any size, and a NaN that stays in its row."""
    rows = [[9999, 10000, 10001], [0.1] * 3, [3e38] * 3, [1, np.nan, 2], [1, np.inf, 2], [-3e38, 0, 3e38]]
    y = backend.get(eaves.layer_norm(put(backend, rows), 3, bias=np.array([1, 2, 3], float32)))
    np.testing.assert_allclose(y[0], [1 - 1.22474, 2, 4.22474], rtol=1e-4)
    assert y[1:3].tolist() == [[1, 2, 3]] * 2
    assert np.isnan(y[3:]).all()


def test_eps_is_not_rounded_to_a_half_type(backend):
    y = eaves.layer_norm(put(backend, [0, 0], float16), 2, bias=[1, 2], eps=1e-12)
    assert backend.get(y).tolist() == [1, 2]


def test_the_sum_is_rounded_before_it_is_normalized(backend):
    x, skip = (put(backend, values, bfloat16) for values in ([256, 256], [1, 0]))
    y, s = eaves.layer_norm(x, 2, skip=skip, return_sum=True)
    assert (backend.get(s).tolist(), backend.get(y).tolist()) == ([256, 256], [0, 0])
    assert backend.get(eaves.layer_norm(x, 2, skip=skip)).tolist() == [0, 0]


def test_more_rows_than_a_grid_axis_once_had(backend):
    y = eaves.layer_norm(put(backend, [[0, 2]] * 65_537), 2)
    assert_values(backend, y, [[-0.999995, 0.999995]] * 65_537)


def test_nothing_is_divided_by_the_weight(backend):
    x = put(backend, [3, 4])
    _, saved = eaves.rms_norm(x, 2, [0, 1], 1e-6, return_saved=True)
    dx, dweight, dbias = eaves.rms_norm_backward(put(backend, [1, 1]), x, saved)
    assert_values(backend, dx, [-0.1357645, 0.1018234])
    assert_values(backend, dweight, [0.8485281, 1.131371])
    assert dbias is saved.mean is None


def test_backward_never_changes_dy(backend):
    """This is x + rms_norm(x), where one array is the gradient of both terms."""
    x, dy = put(backend, [3, 4]), put(backend, [1, 0])
    _, saved = eaves.rms_norm(x, 2, eps=1e-6, return_saved=True)
    assert_values(backend, eaves.rms_norm_backward(dy, x, saved, dsum=dy).dx, [1.181019, -0.1357645])
    assert backend.get(dy).tolist() == [1, 0]


def test_a_half_weight_gets_a_gradient_that_was_summed_in_float32(backend):
    x = put(backend, np.ones((4096, 2)), bfloat16)
    _, saved = eaves.rms_norm(x, 2, put(backend, [1, 1], bfloat16), 1e-6, return_saved=True)
    dweight = backend.get(eaves.rms_norm_backward(x, x, saved).dweight)
    assert (dweight.dtype, dweight.tolist()) == (bfloat16, [4096, 4096])


def test_a_float32_weight_leaves_the_result_half(backend):
    x, skip = (put(backend, values, bfloat16) for values in ([1, 1], [2, 3]))
    y = backend.get(eaves.rms_norm(x, 2, put(backend, [1, 2]), 1e-6, skip=skip))
    np.testing.assert_array_equal(y, np.array([0.848528, 2.26274], bfloat16), strict=True)


@pytest.mark.parametrize(
    ("x_type", "skip_type", "s_type"),
    [(float16, bfloat16, float32), (bfloat16, float32, float32), (float32, float64, float64)],
)
def test_the_sum_has_the_promoted_type_which_sets_the_default_eps(x_type, skip_type, s_type):
    x, skip = (random((2, 5), dtype, scale=1e-4, seed=seed) for seed, dtype in enumerate((x_type, skip_type)))
    y, s = eaves.rms_norm(x, 5, skip=skip, return_sum=True)
    assert y.dtype == s.dtype == s_type
    assert_close(y, reference.rms_norm(s, 5, eps=float(np.finfo(s_type).eps)))


def test_out_may_be_skip_and_the_sum_outlives_an_x_that_is_overwritten(backend):
    values, others = random((3, 8)), random((3, 8), seed=1)
    x, skip = backend.put(values), backend.put(others)
    assert eaves.layer_norm(x, 8, return_sum=True)[1] is x
    assert eaves.layer_norm(x, 8, skip=skip, out=skip) is skip
    assert_close(backend.get(skip), reference.layer_norm(values, 8, skip=others))
    y, s = eaves.layer_norm(x, 8, out=x, return_sum=True)
    assert y is x
    np.testing.assert_array_equal(backend.get(s), values)


def test_channels_are_normalized_in_either_order_without_a_copy():
    x = random((2, 6, 4, 5))
    for held in (x, LAYOUTS["channels_last"](x)):
        with eaves.explain() as launches:
            y = eaves.layer_norm(held, 6, axis=1)
        assert (kernels_of(launches), y.strides) == (["forward"], held.strides)
        assert_close(y, reference.layer_norm(x, 6, axis=1))


def test_a_misaligned_weight_does_not_narrow_the_vectors(backend):
    x, weight = random((3, 8)), placed(random(8, seed=1), 4)
    with eaves.explain() as launches:
        y = eaves.layer_norm(backend.put(x), 8, backend.put(weight))
    assert launches[-1].constants.get("VEC", 4) == 4
    assert_close(backend.get(y), reference.layer_norm(x, 8, weight))


def test_saved_serves_another_layout_a_changed_weight_and_a_pickle():
    x, dy, weight = random((3, 4, 5)), random((3, 4, 5), seed=1), random(5, seed=2)
    expected = reference.layer_norm_backward(dy, x, reference.layer_norm(x, 5, weight, return_saved=True)[1])
    _, saved = eaves.layer_norm(x, 5, weight, return_saved=True)
    weight[:] = 0
    gradients = eaves.layer_norm_backward(dy, np.asfortranarray(x), pickle.loads(pickle.dumps(saved)))
    assert_close(gradients.dx, expected.dx)
    assert_close(gradients.dweight, expected.dweight)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_empty_inputs(backend, shape):
    x = backend.put(np.zeros(shape, float32))
    y, saved = eaves.layer_norm(x, shape[1], np.ones(shape[1], float32), return_saved=True)
    dx, dweight, dbias = eaves.layer_norm_backward(x, x, saved, wrt=("x", "weight", "bias"))
    assert tuple(y.shape) == tuple(dx.shape) == shape
    assert backend.get(dweight).tolist() == backend.get(dbias).tolist() == [0] * shape[1]
    assert np.isnan(backend.get(saved.var)).tolist() == [True] * shape[0]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"normalized_shape": 4}, ValueError, r"normalized_shape \(4,\) in its last axes, but has shape \(3, 4, 5\)"),
        ({"normalized_shape": (1, 3, 4, 5)}, ValueError, "x must have the normalized_shape"),
        ({"normalized_shape": ()}, ValueError, "normalized_shape must have at least one length"),
        ({"normalized_shape": 5.0}, TypeError, "normalized_shape must be an integer"),
        ({"axis": 1}, ValueError, "from axis=1 on"),
        ({"axis": 3}, ValueError, "from axis=3 on"),
        ({"axis": -4}, ValueError, "from axis=-4 on"),
        ({"axis": (2,)}, TypeError, "axis must be an integer"),
        ({"weight": np.ones(4)}, ValueError, r"weight must have shape \(5,\)"),
        ({"bias": np.ones((1, 5))}, ValueError, r"bias must have shape \(5,\)"),
        ({"skip": np.ones(5)}, ValueError, r"skip must have shape \(3, 4, 5\)"),
        ({"eps": -1}, ValueError, "eps must be 0 or more"),
        ({"dtype": float16}, TypeError, "out must have dtype float16"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
    ],
)
@pytest.mark.parametrize("function", [eaves.layer_norm, eaves.rms_norm])
def test_bad_arguments_are_refused_before_anything_is_written(function, arguments, error, words):
    out = np.zeros((3, 4, 5), float32)
    with pytest.raises(error, match=words):
        function(random(out.shape), **{"normalized_shape": 5, "out": out} | arguments)
    assert not out.any()


def test_bad_arguments_of_backward_are_refused():
    x = random((3, 5))
    _, saved = eaves.layer_norm(x, 5, return_saved=True)
    for arguments, error, words in [
        ({"saved": (1, 2)}, TypeError, "saved must come from layer_norm"),
        ({"saved": eaves.rms_norm(x, 5, return_saved=True)[1]}, TypeError, "not from the other norm"),
        ({"s": x[:2]}, ValueError, "s must have shape"),
        ({"s": x.astype(float64)}, TypeError, "s must have the dtype that it had in forward"),
        ({"dy": None}, TypeError, "dy must be an array"),
        ({"dy": x[0]}, ValueError, "dy must have shape"),
        ({"dsum": x[0]}, ValueError, "dsum must have shape"),
        ({"wrt": ["skip"]}, ValueError, "wrt must be a subset"),
    ]:
        with pytest.raises(error, match=words):
            eaves.layer_norm_backward(**{"dy": x, "s": x, "saved": saved} | arguments)
