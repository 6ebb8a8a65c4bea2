"""`saved`: it is made from outside statistics too, and nothing that the caller does later changes it."""

import numpy as np
import pytest
from backends import random
from batch_norm_cases import Case

import eaves
from eaves.ops.batch_norm import reference
from eaves.runtime.accuracy import assert_close


def test_statistics_from_elsewhere(backend):
    x = backend.put(np.array([[0], [2], [6]], np.float32))
    residual = backend.put(np.array([[1], [-1], [1]], np.float32))
    saved = eaves.batch_norm_saved(x, [2], [4], [3], [1], training=False, eps=0, residual=residual, activation="relu")
    gradients = eaves.batch_norm_backward(backend.put(np.ones((3, 1), np.float32)), x, saved)
    assert [backend.get(each).ravel().tolist() for each in gradients] == [[0, 0, 1.5], [2], [1], [0, 0, 1]]
    assert (backend.get(saved.mean), backend.get(saved.var)) == ([2], [4])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "relu6", "residual": True},
        {"activation": "relu", "channel_axis": (1, 2)},
        {"activation": "silu", "residual": True, "lengths": [9, 0, 4, 7]},
    ],
    ids=str,
)
def test_it_gives_the_gradients_of_forward(backend, options, training):
    case = Case(random((4, 3, 9)), training=training, **options)
    y, expected = case.expected()
    statistics = [moment.value.astype(np.float32) for moment in (expected.mean, expected.var)]
    x, *parameters = map(backend.put, (case.x, *statistics, *case.parameters[2:]))
    residual = backend.put(case.residual)
    saved = eaves.batch_norm_saved(x, *parameters, residual=residual, lengths=case.lengths, **case.options)
    gradients = eaves.batch_norm_backward(backend.put(case.dy), x, saved)
    found = {name: backend.get(each) for name, each in gradients._asdict().items() if each is not None}
    assert len(found) == 3 + (case.residual is not None)
    case.compare({"y": y.value.astype(np.float32), **found})


def test_the_decomposition_makes_the_same(torch_backend):
    case = Case(random((4, 3, 9)), activation="relu", residual=True, lengths=[9, 0, 4, 7])
    case.parameters[:2] = case.expected().saved.mean.value, case.expected().saved.var.value
    x, dy, residual, *parameters = map(torch_backend.put, (case.x, case.dy, case.residual, *case.parameters))

    def gradients():
        saved = eaves.batch_norm_saved(x, *parameters, residual=residual, lengths=case.lengths, **case.options)
        return eaves.batch_norm_backward(dy, x, saved)

    with torch_backend.torch.autograd.forward_ad.dual_level(), eaves.explain() as launches:
        decomposed = gradients()
    assert not launches
    torch_backend.torch.testing.assert_close(decomposed, gradients())


@pytest.mark.parametrize(
    ("mean", "var", "error", "words"),
    [(None, [1] * 3, TypeError, "mean must be an array"), ([0] * 3, [1] * 2, ValueError, "^var must have shape")],
)
def test_bad_statistics_are_refused(mean, var, error, words):
    with pytest.raises(error, match=words):
        eaves.batch_norm_saved(random((4, 3)), mean, var, training=True)


@pytest.mark.parametrize("is_from_moments", [False, True])
def test_the_caller_may_reuse_the_residual_and_the_lengths(backend, is_from_moments):
    case = Case(random((4, 3, 9)), activation="silu", residual=True, lengths=np.array([9, 3, 4, 7]), training=False)
    x, *parameters = map(backend.put, (case.x, *case.parameters))
    reused = {"residual": backend.put(case.residual.copy()), "lengths": backend.put(case.lengths.copy())}
    if is_from_moments:
        saved = eaves.batch_norm_saved(x, *parameters, **reused, **case.options)
    else:
        _, saved = eaves.batch_norm(x, *parameters, **reused, **case.options, return_saved=True)
    for name in ("lengths", "residual"):
        reused[name][...] = backend.put(np.zeros_like(backend.get(reused[name])))
        if name == "residual" and hasattr(backend, "torch"):
            with pytest.raises(ValueError, match="residual has been changed in place"):
                eaves.batch_norm_backward(backend.put(case.dy), x, saved)
        else:
            dx = eaves.batch_norm_backward(backend.put(case.dy), x, saved).dx
            assert_close(backend.get(dx), reference.batch_norm_backward(case.dy, case.x, case.expected().saved).dx)


@pytest.mark.parametrize("size", [1e18, 1.5e19, 1e30])
@pytest.mark.parametrize("shape", [(1000, 1), (1000, 16), (2, 1, 500)])
def test_squares_that_overflow_never_give_a_plausible_number(backend, shape, size):
    signs = np.resize(np.float32([-1, 1]), 1000).reshape(shape[0], 1, -1).repeat(shape[1], 1).reshape(shape)
    y = backend.get(eaves.batch_norm(backend.put(signs * np.float32(size))))
    if not np.isnan(y).all() or (backend.kernels == "cpu" and size == 1e18):
        np.testing.assert_allclose(y, signs, rtol=1e-5)
