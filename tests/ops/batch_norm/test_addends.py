"""Backward with the gradient of a second consumer. Only `convert` reaches that, so these tests call the planner."""

import numpy as np
import pytest
from backends import bfloat16, float32, like, random
from batch_norm_cases import Case, channels_last, on

import eaves
from eaves.ops.batch_norm import planner, reference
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
    arrays = planner.BackwardArrays(x, backend.put(dy), saved._statistics, saved._mask, None, None)
    arrays = arrays._replace(**{f"{adds_to}_addend": backend.put(addend)})
    *gradients, _ = planner.backward(*arrays, None, saved._context, saved._had, False)

    _, expected_saved = case.expected()
    expected = reference.batch_norm_backward(
        dy + addend if adds_to == "dy" else dy, case.x, expected_saved, y=backend.get(y)
    )
    if adds_to == "dx":
        expected = expected._replace(dx=expected.dx.blended(addend, accumulate=1))
    for gradient, wanted in zip(gradients[: 3 + has_residual], expected, strict=False):
        assert_close(backend.get(gradient), wanted)
