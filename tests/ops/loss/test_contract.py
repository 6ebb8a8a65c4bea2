"""What the losses promise: worked examples, types, empty inputs, `saved`, and errors."""

import pickle

import numpy as np
import pytest
from backends import bfloat16, float16, float32, random
from loss_cases import check_loss, targets_for

import eaves

inf, nan = np.inf, np.nan


def loss_and_gradient(backend, x, target, dtype=float32, dy=1.0, **options):
    x = backend.put(np.array(x, dtype))
    loss, saved = eaves.cross_entropy(x, target, return_saved=True, **options)
    return backend.get(loss), backend.get(eaves.cross_entropy_backward(dy, x, saved))


@pytest.mark.parametrize(
    ("x", "target", "options", "loss", "dx"),
    [
        ([[1, 2, 3]], [2], {}, 0.407606, [[0.0900306, 0.2447285, -0.334759]]),
        ([1, 2, 3], 2, {}, 0.407606, [0.0900306, 0.2447285, -0.334759]),
        ([[1, 2, 3]], [2], {"z_loss": 0.1}, 1.568784, [[0.1513883, 0.4115161, 0.1186168]]),
        ([[1e7, 1e7, 1e7]], [0], {}, 1.098612, [[-2 / 3, 1 / 3, 1 / 3]]),
        (
            [[1, 2, 3], [nan, nan, nan], [0, 0, 0]],
            [2, -100, 0],
            {"weight": [1, 2, 3], "label_smoothing": 0.1},
            0.630966,
            [[0.0569388, 0.1607615, -0.2177003], [0, 0, 0], [-0.1416667, 0.075, 0.0666667]],
        ),
        ([[1, -inf, 3]], [2], {"scale": 0.5, "softcap": 2}, 0.3771993, [[0.147686, 0, -0.0937298]]),
        ([[1, -inf, 3]], [2], {"label_smoothing": 0.1}, inf, [[0.0858696, 0, -0.0525363]]),
        ([[1, -inf, 3]], [1], {"label_smoothing": 1}, inf, [[-0.2141304, 0, 0.5474637]]),
        ([[1, -inf, 3]], [1], {}, inf, [[0.1192029, 0, 0.8807971]]),
        ([[1, 2, 3]], [-100], {}, nan, [[0, 0, 0]]),
        ([[1, 2, 3]], [1], {"ignore_index": 1, "reduction": "sum"}, 0, [[0, 0, 0]]),
    ],
)
def test_worked_examples(backend, x, target, options, loss, dx):
    for found, expected in zip(loss_and_gradient(backend, x, target, **options), (loss, dx), strict=True):
        np.testing.assert_allclose(found, np.array(expected, float32), rtol=1e-5, strict=True)


def test_log_prob_and_entropy(backend):
    x = backend.put(np.array([[0, -inf, 1], [20, 0, -inf]], float32))
    log_prob, entropy, saved = eaves.log_prob(x, [0, 0], return_entropy=True, return_saved=True)
    np.testing.assert_allclose(backend.get(log_prob), [-1.313262, -2.061154e-9], rtol=1e-5)
    np.testing.assert_allclose(backend.get(entropy), [0.5822031, 4.328423e-8], rtol=1e-5)
    dx = eaves.log_prob_backward(None, x, saved, dentropy=[1, 0])
    np.testing.assert_allclose(backend.get(dx), [[0.1966119, 0, -0.1966119], [0, 0, 0]], rtol=1e-5)
    dx = eaves.log_prob_backward([1, 0], x, saved)
    np.testing.assert_allclose(backend.get(dx), [[0.7310586, 0, -0.7310586], [0, 0, 0]], rtol=1e-5)


def test_a_half_is_scaled_in_float32(backend):
    y = backend.get(eaves.log_prob(backend.put(np.array([[101, 100]], bfloat16)), [1], scale=1 / 0.7))
    np.testing.assert_allclose(y, np.array([-1.643401], float32), rtol=1e-6, strict=True)


def test_classes_masked_by_the_lowest_float(backend):
    x = random((5, 40))
    x[:, 1::2] = np.finfo(float32).min
    check_loss(backend, x, -1, np.arange(0, 10, 2), return_entropy=True, scale=2.0)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "uint64"])
def test_targets_of_any_integer_type(backend, dtype):
    x, ignore_index = random((40, 200)), 255 if dtype.startswith("u") else -1
    target = targets_for(x[:, :127] if dtype == "int8" else x, -1, ignore_index)
    check_loss(backend, x, -1, target.astype(dtype), ignore_index=ignore_index)


def test_a_loss_scaler_on_the_mean_of_many_half_rows(backend):
    x = random((2**20, 2), float16)
    loss, dx = loss_and_gradient(backend, x, np.zeros(len(x), np.uint8), float16, dy=65536.0)
    wrong = 1 / (1 + np.exp(x[:, 0].astype(float) - x[:, 1]))
    np.testing.assert_allclose(loss, -np.log1p(-wrong).mean(), rtol=1e-5)
    np.testing.assert_allclose(dx[:, 1], wrong / 16, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (3, 0)], ids=str)
def test_no_rows_and_no_classes(backend, shape, reduction):
    check_loss(backend, random(shape), -1, np.full(shape[:-1], -100), reduction=reduction)


def test_saved_is_small_and_holds_its_own_copies(backend):
    x, target, weight = random((6, 5000)), np.arange(6), np.linspace(1, 2, 5000)
    expected = loss_and_gradient(backend, x, target, weight=weight)
    _, saved = eaves.cross_entropy(backend.put(x), target, weight=weight, return_saved=True)
    target[:], weight[:] = 0, 0
    assert backend.get(saved._call().statistics).size <= 5 * len(x)
    saved = pickle.loads(pickle.dumps(saved)) if backend.kernels == "cpu" else saved
    dx = eaves.cross_entropy_backward(1, backend.put(np.asfortranarray(x)), saved)
    np.testing.assert_allclose(backend.get(dx), expected[-1], rtol=1e-6)


def test_the_bits_do_not_depend_on_the_threads():
    x, before = random((300, 4000)), eaves.get_num_threads()
    try:
        losses = {eaves.set_num_threads(n) or eaves.cross_entropy(x, targets_for(x, -1)).tobytes() for n in (1, 2, 5)}
    finally:
        eaves.set_num_threads(before)
    assert len(losses) == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": [0, 3]}, ValueError, r"target must lie in \[0, 3\) .* but holds 3"),
        ({"target": [-1, 0]}, ValueError, "but holds -1"),
        ({"target": [0.0, 1.0]}, TypeError, "target must hold integers"),
        ({"target": [True, False]}, TypeError, "target must hold integers"),
        ({"target": None}, TypeError, "target must be an array"),
        ({"target": [0, 1, 2]}, ValueError, r"target must have shape \(2,\)"),
        ({"x": np.zeros((2, 3, 1), float32)}, ValueError, "axis must be given"),
        ({"x": np.zeros((), float32)}, ValueError, "x must have an axis"),
        ({"axis": 2}, ValueError, "axis must lie in"),
        ({"axis": (1,)}, TypeError, "axis must be an integer"),
        ({"weight": [1, 2]}, ValueError, r"weight must have shape \(3,\)"),
        ({"reduction": "average"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must lie in"),
        ({"z_loss": nan}, ValueError, "z_loss must be finite"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"softcap": inf}, ValueError, "softcap must be positive and finite"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index must fit"),
    ],
)
def test_bad_arguments_are_refused(backend, change, error, message):
    arguments = {"x": np.zeros((2, 3), float32), "target": [0, 1]} | change
    with pytest.raises(error, match=message):
        eaves.cross_entropy(backend.put(arguments.pop("x")), **arguments)


def test_a_target_of_floats_on_the_device_is_refused(backend):
    with pytest.raises(TypeError, match="index must hold integers"):
        eaves.log_prob(backend.put(random((2, 3))), backend.put(np.zeros(2, float32)))


def test_bad_backward_arguments_are_refused(backend):
    x = backend.put(random((2, 3)))
    _, saved = eaves.log_prob(x, [0, 1], return_saved=True)
    for call, error, message in [
        (lambda: eaves.cross_entropy_backward(1, x, saved), TypeError, "saved must come from cross_entropy"),
        (lambda: eaves.log_prob_backward([1, 1], x, None), TypeError, "saved must come from log_prob"),
        (lambda: eaves.log_prob_backward(None, x, saved), TypeError, "dy must be an array"),
        (lambda: eaves.log_prob_backward(1, x, saved), ValueError, r"dy must have shape \(2,\)"),
        (lambda: eaves.log_prob_backward([1, 1], x, saved, dentropy=[1, 1]), ValueError, "return_entropy=True"),
        (lambda: eaves.log_prob_backward([1, 1], backend.put(random((2, 4))), saved), ValueError, "x must have shape"),
        (lambda: eaves.log_prob_backward([1, 1], x, saved, out=backend.put(random((2, 3), float16))), TypeError, "out"),
    ]:
        with pytest.raises(error, match=message):
            call()
