"""A second consumer's gradient, and a second norm. Only `convert` reaches those, so these tests call the planners."""

from dataclasses import replace

import numpy as np
import pytest
from backends import bfloat16, float32, like, random
from batch_norm_cases import Case, channels_last, on

import eaves
from eaves.ops.batch_norm import planner, reference
from eaves.ops.common.activations import IDENTITY, RELU
from eaves.ops.common.norm import ShapeAndType
from eaves.runtime.accuracy import assert_close


def in_eighths(x, seed):
    """Values whose sums are exact in any type, since the kernels round dz as autograd would."""
    values = like(x, x.dtype, seed=seed)
    values[...] = np.round(values.astype(float32) * 8) / 8
    return values


@pytest.mark.sanitize
@on("opencl", "cupy")
@pytest.mark.parametrize(("adds_to", "has_residual"), [("dy", True), ("dy", False), ("dx", False)])
@pytest.mark.parametrize(
    ("shape", "layout", "dtype"), [((9, 24, 20, 21), channels_last, bfloat16), ((5, 3, 9, 7), np.asarray, float32)]
)
def test_backward_adds_a_second_gradient(backend, shape, layout, dtype, adds_to, has_residual):
    case = Case(layout(random(shape, dtype)), residual=has_residual, activation="relu")
    wider = layout(random((shape[0], shape[1] + 8, *shape[2:]), dtype))
    dy, addend = in_eighths(case.x, 4), in_eighths(wider, 5)[:, : shape[1]]
    x, parameters = backend.put(case.x), map(backend.put, case.parameters)
    y, saved = eaves.batch_norm(x, *parameters, residual=backend.put(case.residual), return_saved=True, **case.options)
    call = saved._call()
    arrays = planner.BackwardArrays(x, backend.put(dy), call.statistics, call.mask, None, None)
    arrays = arrays._replace(**{f"{adds_to}_addend": backend.put(addend)})
    *gradients, _ = planner.backward(*arrays, None, call.options, call.wanted, False)

    _, expected_saved = case.expected()
    expected = reference.batch_norm_backward(
        dy + addend if adds_to == "dy" else dy, case.x, expected_saved, y=backend.get(y)
    )
    if adds_to == "dx":
        expected = expected._replace(dx=expected.dx.blended(addend, accumulate=1))
    for gradient, wanted in zip(gradients[: 3 + has_residual], expected, strict=False):
        assert_close(backend.get(gradient), wanted)


@pytest.mark.sanitize
@on("opencl", "cupy")
@pytest.mark.parametrize(
    ("shape", "layout", "dtype"), [((9, 24, 20, 21), channels_last, bfloat16), ((5, 3, 9, 7), np.asarray, float32)]
)
def test_two_norms_whose_results_are_added(backend, shape, layout, dtype):
    x, second_x = layout(random(shape, dtype)), layout(random(shape, dtype, 3, seed=9))
    weight, bias, second_weight, second_bias = random((4, shape[1]), seed=7)
    dy, addend, running = in_eighths(x, 4), in_eighths(x, 5), np.ones((2, shape[1]), float32)
    plain, relu = (planner.Options((1,), activation, True) for activation in (IDENTITY, RELU))
    first = planner.Operands(backend.put(x), None, backend.put(second_x), None, backend.put(weight), backend.put(bias))
    tracked = map(backend.put, (second_weight, second_bias, *running))
    second = planner.Operands(first.residual, None, None, None, *tracked, momentum=0.5, eps=1e-5)
    second_statistics = planner.measure(*second, plain)
    y, statistics, mask = planner.paired_forward(*first._replace(eps=1e-5), second_statistics, relu)
    arrays = first.x, second.x, backend.put(dy), backend.put(addend), statistics, second_statistics, mask
    options = planner.BackwardOptions(tuple(step // x.itemsize for step in x.strides), (1,), RELU, True)
    gradients = planner.paired_backward(*arrays, options, ShapeAndType((shape[1],), float32))

    residual, second_saved = reference.batch_norm(second_x, weight=second_weight, bias=second_bias, return_saved=True)
    options = {"residual": residual.value, "activation": "relu", "return_saved": True}
    expected_y, saved = reference.batch_norm(x, weight=weight, bias=bias, **options)
    assert_close(backend.get(y), replace(expected_y, size=expected_y.size + residual.size))
    mean = second_x.astype(np.float64).mean((0, 2, 3))
    np.testing.assert_allclose(backend.get(second.running_mean), (1 + mean) / 2, rtol=1e-5)
    *expected, dz = reference.batch_norm_backward(dy + addend, x, saved, y=backend.get(y))
    *second_expected, _ = reference.batch_norm_backward(dz.value, second_x, second_saved)
    for gradient, wanted in zip(gradients, (*expected, *second_expected), strict=True):
        assert_close(backend.get(gradient), wanted)
