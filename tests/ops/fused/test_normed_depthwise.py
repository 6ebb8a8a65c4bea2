"""The kernels of a depthwise convolution between norms, against PyTorch in float64. These tests call the planners."""

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, random

import eaves
from eaves.ops.batch_norm.planner import Options
from eaves.ops.common.activations import HARDSWISH, IDENTITY, RELU6, SILU
from eaves.ops.common.norm import ShapeAndType, Wanted
from eaves.ops.depthwise_conv.problem import Window
from eaves.runtime.accuracy import Expected, assert_close

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from eaves.ops.fused.normed_depthwise import Convolution, backward, inference, training  # noqa: E402

pytestmark = pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
EPS, LAST = 1e-3, LAYOUTS["channels_last"]
FUNCTIONS = {IDENTITY: torch.clone, RELU6: F.relu6, SILU: F.silu, HARDSWISH: F.hardswish}


def exact(*arrays):
    return [torch.from_numpy(np.array(each, float64, order="C")).requires_grad_() for each in arrays]


def convolved(x, taps, offset, window):
    (top, left), (bottom, right) = window.before, window.after
    return F.conv2d(F.pad(x, (left, right, top, bottom)), taps, offset, window.stride, groups=len(taps))


def assert_near(found, expected):
    """The errors of a sum grow with its terms, for which the largest result stands in."""
    expected = expected.detach().numpy()
    assert_close(found, Expected(expected, np.full_like(expected, abs(expected).max())))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "window"),
    [
        ((3, 8, 9, 7), float32, RELU6, Window((1, 1), (1, 1), (1, 1))),
        ((2, 6, 8, 11), float32, SILU, Window((2, 2), (0, 1), (1, 1))),
        ((2, 3, 70, 5), float64, HARDSWISH, Window((2, 2), (1, 1), (1, 1))),
    ],
)
def test_training(backend, shape, dtype, activation, window):
    channels = shape[1]
    x, taps = LAST(3 + random(shape, dtype)), random((channels, 1, 3, 3), dtype, seed=1)
    weight, bias, offset = 2 * random((3, channels), dtype, seed=2)
    leaves = exact(x, weight, bias, taps, offset)
    mean, var = torch.zeros(channels).double(), torch.ones(channels).double()
    normalized = F.batch_norm(leaves[0], mean, var, *leaves[1:3], True, 0.25, EPS)
    expected = convolved(FUNCTIONS[activation](normalized), *leaves[3:], window)
    dy = LAST(random(tuple(expected.shape), dtype, seed=3))

    x, weight, bias, taps, offset = map(backend.put, (x, weight, bias, taps, offset))
    running = backend.put(np.zeros(channels, dtype)), backend.put(np.ones(channels, dtype))
    how, form = Convolution(window, IDENTITY, dy.dtype), ShapeAndType((channels,), dy.dtype)
    norm = x, None, None, None, weight, bias, *running, None, 0.25, EPS
    y, statistics = training(*norm, taps, offset, Options((1,), activation, True), how, True)
    with eaves.explain() as launches:
        kept = x, backend.put(dy), statistics, EPS
        gradients = backward(*kept, taps, offset, activation, how, Wanted(True, form, form, False))
    assert kernels_of(launches) == ["make_table", "slide_backward", "sum_partials", "backward"]
    wanted = expected, mean, var, *torch.autograd.grad(expected, leaves, *exact(dy))
    for found, each in zip((y, *running, *gradients), wanted, strict=True):
        assert_near(backend.get(found), each)


@pytest.mark.sanitize
@pytest.mark.parametrize(("size", "dtype", "has_first"), [(3, bfloat16, True), (5, float16, False)])
def test_inference_is_one_pass(backend, size, dtype, has_first):
    x, taps, window = (
        LAST(random((2, 8, 9, 7), dtype)),
        random((8, 1, size, size), seed=1),
        Window((1, 1), (1, 1), (1, 1)),
    )
    first, second = ((mean, np.exp(var), scale, shift) for mean, var, scale, shift in random((2, 4, 8), seed=2))

    def normalized(values, norm):
        return F.batch_norm(values, *(each.detach() for each in exact(*norm)), eps=EPS)

    values, exact_taps = exact(x, taps)
    values = F.relu6(normalized(values, first)) if has_first else values
    expected = F.silu(normalized(convolved(values, exact_taps, None, window), second))
    norms = *(map(backend.put, first) if has_first else [None] * 4), EPS, *map(backend.put, second), EPS
    with eaves.explain() as launches:
        options = RELU6 if has_first else IDENTITY, Convolution(window, SILU, x.dtype)
        y = inference(backend.put(x), backend.put(taps), None, *norms, *options)
    assert kernels_of(launches) == ["make_table", "slide"]
    assert_near(backend.get(y), expected)
