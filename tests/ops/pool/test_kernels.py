"""The kernels against PyTorch's pooling in float64. Only `convert` reaches them, so these tests call the planners."""

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, random

import eaves
from eaves.ops.pool import planner
from eaves.ops.pool.problem import Options
from eaves.runtime.accuracy import Expected, assert_close

torch = pytest.importorskip("torch")
functional = torch.nn.functional

pytestmark = pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
STEM = Options((3, 3), (2, 2), (1, 1), False, True)


def definition(x, dy, options):
    size, stride, padding, ceil_mode, is_max, counts_padding = options
    x, dy = (torch.from_numpy(np.array(each, float64, order="C")) for each in (x, dy))
    if is_max:
        y = functional.max_pool2d(x.requires_grad_(), size, stride, padding, ceil_mode=ceil_mode)
    else:
        y = functional.avg_pool2d(x.requires_grad_(), size, stride, padding, ceil_mode, counts_padding)
    return y.detach().numpy(), torch.autograd.grad(y, x, dy)[0].numpy()


def check(backend, x, options, layout=LAYOUTS["channels_last"]):
    dy = random(options.pooled_shape(x.shape), x.dtype, seed=1)
    with eaves.explain() as launches:
        y, places = planner.forward(backend.put(LAYOUTS["channels_last"](x)), None, options, True)
        dx = planner.backward(backend.put(layout(dy)), places, None, None, options, x.shape)
    expected_y, expected_dx = definition(x, dy, options)
    if options.is_max:
        np.testing.assert_array_equal(backend.get(y).astype(float64), expected_y)
    else:
        assert_close(backend.get(y), Expected(expected_y, definition(abs(x), dy, options)[0]))
    assert_close(backend.get(dx), Expected(expected_dx, definition(x, abs(dy), options)[1]))
    return kernels_of(launches)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 16, 12, 9), bfloat16, STEM),
        ((1, 6, 7, 8), float32, Options((2, 3), (2, 2), (0, 0), True, True)),
        ((2, 3, 6, 5), float64, Options((5, 5), (1, 1), (2, 2), False, True)),
        ((2, 8, 7, 7), float16, Options((2, 2), (2, 2), (0, 0), False, False, True)),
        ((2, 4, 8, 6), float32, Options((3, 3), (2, 2), (1, 1), True, False, True)),
        ((2, 4, 5, 6), float32, Options((3, 2), (3, 1), (1, 1), True, False, False)),
    ],
)
def test_windows(backend, shape, dtype, options):
    assert check(backend, random(shape, dtype), options) == ["pool", "pool_backward"]


def test_ties_infinities_and_nan_go_where_they_do_in_pytorch(backend):
    x = np.maximum(random((2, 16, 12, 9)), 0).astype(bfloat16)
    x[0, 0], x[0, 1, 3:6, 3], x[1, 2, 0, 0] = -np.inf, np.nan, np.inf
    check(backend, x, STEM)


def test_a_gradient_in_another_layout_is_copied(backend):
    assert len(check(backend, random((2, 16, 12, 9), bfloat16), STEM, np.asarray)) == 3


@pytest.mark.sanitize
@pytest.mark.parametrize(("channels", "dtype"), [(16, bfloat16), (3, float32)])
def test_the_options_for_a_batch_norm(backend, channels, dtype):
    x, factors, line = random((2, channels, 12, 9), dtype), random(channels, seed=2), random((3, channels), seed=3)
    factors[1] = 0
    dy, signs = random(STEM.pooled_shape(x.shape), dtype, seed=1), np.sign(factors)[:, None, None]
    held, held_dy = (backend.put(LAYOUTS["channels_last"](each)) for each in (x, dy))
    y, places = planner.forward(held, backend.put(factors), STEM, True)
    dx = planner.backward(held_dy, places, held, backend.put(line), STEM, x.shape)

    signed = x.astype(float64) * signs
    (expected_y, scattered), (centre, slope, offset) = definition(signed, dy, STEM), line[:, :, None, None]
    expected_y = expected_y * signs
    expected_y[:, 1] = x[:, 1][:, [0, 1, 3, 5, 7, 9]][:, :, [0, 1, 3, 5, 7]]  # The first of each window.
    np.testing.assert_array_equal(backend.get(y).astype(float64), expected_y)
    product = slope * (x.astype(float64) - centre)
    size = definition(signed, abs(dy), STEM)[1] + abs(product) + abs(offset)
    assert_close(backend.get(dx), Expected(scattered + product + offset, size))
