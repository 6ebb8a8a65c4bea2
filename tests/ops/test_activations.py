"""Every activation in every layer that takes one, forward and backward."""

import numpy as np
import pytest
from backends import bfloat16, float16, float32, float64, kernels_of, random
from batch_norm_cases import NATIVE, Case, channels_last
from group_norm_cases import Case as GroupCase
from row_conv_checks import case, check

import eaves
from eaves.ops.common.activations import NAMES, QUICK_GELU

Z = [-4, -3, 0, 1, 3, 6, np.nan]
CORNERS = {
    "relu": ([0, 0, 0, 1, 3, 6], [0, 0, 0, 1, 1, 1]),
    "relu6": ([0, 0, 0, 1, 3, 6], [0, 0, 0, 1, 1, 0]),
    "hardswish": ([0, 0, 0, 2 / 3, 3, 6], [0, 0, 1 / 2, 5 / 6, 1, 1]),
    "leaky_relu": ([-0.04, -0.03, 0, 1, 3, 6], [0.01, 0.01, 0.01, 1, 1, 1]),
    ("leaky_relu", -2.0): ([8, 6, 0, 1, 3, 6], [-2, -2, -2, 1, 1, 1]),
    "gelu": (
        [-0.000126685, -0.004049694, 0, 0.8413447, 2.99595, 6],
        [-0.0005036, -0.0119457, 0.5, 1.083315, 1.011946, 1],
    ),
}
EVERY = [*(name for name in NAMES if name not in (None, "swish", "leaky_relu")), QUICK_GELU, ("leaky_relu", -0.3)]


def through_batch_norm(x, dy, activation):
    _, saved = y_and_saved = eaves.batch_norm(x, [0], [1], eps=0, activation=activation, return_saved=True)
    return y_and_saved[0], eaves.batch_norm_backward(dy, x, saved).dx


def through_group_norm(x, dy, activation):
    """Groups of one value leave only the residual."""
    y, saved = eaves.group_norm(dy, 1, residual=x, activation=activation, return_saved=True)
    return y, eaves.group_norm_backward(dy, dy, saved).dresidual


def through_row_conv(x, dy, activation):
    options = {"weight": [[1]], "lookback": 0, "activation": activation}
    return eaves.row_conv(x, **options), eaves.row_conv_backward(dy, x, **options, wrt=["x"]).dx


@pytest.mark.parametrize("layer", [through_batch_norm, through_group_norm, through_row_conv])
@pytest.mark.parametrize("activation", CORNERS, ids=str)
def test_the_corners_are_pytorchs_and_nan_passes(backend, layer, activation):
    z = np.array(Z, float32)[:, None]
    y, dz = (backend.get(each).ravel() for each in layer(backend.put(z), backend.put(np.ones_like(z)), activation))
    np.testing.assert_allclose([y[:-1], dz[:-1]], CORNERS[activation], rtol=1e-5, atol=1e-7)
    assert np.isnan(y[-1])


@pytest.mark.parametrize("dtype", [float32, float64])
def test_gelu_tanh_keeps_its_digits_in_the_negative_tail_and_does_not_overflow(backend, dtype):
    huge = np.finfo(dtype).max
    z = np.array([-huge, -6, -3, 0, 1, 12, huge, np.nan], dtype)[:, None]
    y, dz = map(backend.get, through_batch_norm(backend.put(z), backend.put(np.ones_like(z)), "gelu_tanh"))
    np.testing.assert_allclose(y[:, 0], [0, -8.439647e-11, -0.003637392, 0, 0.841192, 12, huge, np.nan], rtol=1e-5)
    np.testing.assert_allclose(dz[:, 0], [0, -7.709974e-10, -0.01158417, 0.5, 1.082964, 1, 1, np.nan], rtol=1e-5)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(3, 1), (4, 16)], ids=["packed afterwards", "whole bytes"])
def test_the_mask_is_that_of_z_before_it_is_rounded(backend, shape):
    x = backend.put(np.full(shape, 6, float16))
    ones = np.ones(shape[1])
    y, saved = eaves.batch_norm(x, 1e-4 * ones, ones, eps=0, activation="relu6", return_saved=True)
    assert (backend.get(y) == 6).all()
    assert (backend.get(eaves.batch_norm_backward(x, x, saved).dx) == 6).all()


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", EVERY, ids=str)
def test_batch_norm(backend, activation, residual):
    each = Case(channels_last(random((6, 16, 5, 4), bfloat16)), activation=activation, residual=residual)
    each.parameters[2] *= 4
    each.check(backend)


@NATIVE
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("activation", EVERY, ids=str)
def test_batch_norm_of_odd_planes(backend, activation, dtype, training):
    each = Case(random((6, 3, 7, 7), dtype), activation=activation, residual=True, training=training)
    each.parameters[2] *= 4
    each.check(backend)


@NATIVE
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", EVERY, ids=str)
def test_group_norm(backend, activation, residual):
    GroupCase(channels_last(random((3, 16, 5, 4), bfloat16)), 4, activation, residual).check(backend)


@pytest.mark.parametrize("activation", EVERY, ids=str)
def test_row_conv(backend, activation):
    check(backend, case((2, 50, 8), 4, 2, full=True) | {"activation": activation})


def test_a_new_slope_compiles_nothing(backend):
    x, constants = backend.put(random((8, 16))), []
    for slope in (0.1, 0.2):
        with eaves.explain() as launches:
            eaves.batch_norm(x, activation=("leaky_relu", slope))
            eaves.row_conv(x, np.ones((2, 16)), lookback=0, activation=("leaky_relu", slope))
        constants.append((kernels_of(launches), [launch.constants for launch in launches]))
    assert constants[0] == constants[1]
