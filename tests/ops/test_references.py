"""The float64 definitions, against worked examples and PyTorch's autograd; and the rule that judges kernels by them."""

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan

from eaves.ops.batch_norm.reference import batch_norm, batch_norm_backward
from eaves.ops.lrn.reference import lrn, lrn_backward
from eaves.ops.row_conv.reference import row_conv, row_conv_backward
from eaves.ops.softmax.reference import log_softmax, log_softmax_backward, softmax, softmax_backward
from eaves.runtime.accuracy import Expected, assert_close, excess

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {None: lambda z: z, "relu": F.relu, "silu": F.silu}


def normals(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape) for shape in shapes]


def assert_worked(expected, values):
    np.testing.assert_allclose(expected.value.ravel(), np.ravel(values), rtol=1e-5, atol=1e-15)


def assert_like_torch(function, inputs, dy, y, gradients):
    leaves = [torch.tensor(array, requires_grad=True) for array in inputs]
    result = function(*leaves)
    assert_close(result.detach(), y)
    for found, gradient in zip(torch.autograd.grad(result, leaves, torch.tensor(dy)), gradients, strict=True):
        assert_close(found, gradient)


@pytest.mark.parametrize(
    ("dtype", "value", "passes", "fails"),
    [
        (np.float64, 1.0, 1 + 0.9e-12, 1 + 1.1e-12),
        (np.float32, 1.0, 1 + 0.9e-5, 1 + 1.1e-5),
        (np.float16, 1.0, 1 + 2**-10, 1 + 2**-9),
        (ml_dtypes.bfloat16, 3.0, 3 + 2**-6, 3 + 2**-5),
        (np.float16, 1e-9, 2**-24, 2**-23),
        (np.float16, 7e4, inf, 65504),
        (np.float32, 1e-39, 0, 1e-38),
        (np.float32, 2e-38, 2e-38, 0),
        (np.float32, 0.0, 0, 1e-40),
        (np.float32, 1.0, 1, nan),
        (np.float32, nan, nan, 0),
        (np.float32, -inf, -inf, inf),
        (np.float32, inf, inf, 3e38),
        (np.int8, 2.6, 3, 2),
        (np.int8, 300.0, 127, 126),
    ],
)
def test_the_rule_draws_its_line(dtype, value, passes, fails):
    expected = Expected(np.array([value]), np.abs([value]))
    assert excess(np.array([passes], dtype), expected) <= 1 < excess(np.array([fails], dtype), expected)


def test_a_mismatch_is_located():
    expected = Expected(np.ones((2, 2)), np.ones((2, 2)))
    with pytest.raises(AssertionError, match=r"1 of 4 .* at \(1, 0\), is 3.0 and should be 1.0"):
        assert_close([[1.0, 1.0], [3.0, 1.0]], expected)
    with pytest.raises(AssertionError, match="shape"):
        assert_close([1.0, 1.0], expected)


def test_blending_reads_out_only_to_accumulate():
    assert_worked(softmax([0, 0]).blended([nan, nan], 4), [2, 2])
    assert_worked(softmax([0, 0]).blended([1, 2], 4, -1), [1, 0])


def test_softmax_examples():
    assert_worked(log_softmax([-1e7] * 3), [-1.0986123] * 3)
    assert log_softmax([50, 0]).value == pytest.approx([-np.exp(-50), -50], rel=1e-15, abs=0)
    rows = [[-inf, -inf], [0, 0], [inf, 0], [nan, 0], [-inf, 3]]
    assert_worked(softmax(rows), [nan, nan, 0.5, 0.5, nan, nan, nan, nan, 0, 1])
    assert_worked(softmax(rows, zero_masked_rows=True), [0, 0, 0.5, 0.5, nan, nan, nan, nan, 0, 1])
    assert_worked(log_softmax(rows), [nan, nan, -np.log(2), -np.log(2), nan, nan, nan, nan, -inf, 0])


@pytest.mark.parametrize("axis", [-1, 0, (0, 2), None])
def test_softmax_is_pytorchs(axis):
    x, dy = normals((3, 4, 5), (3, 4, 5))

    def logarithm(x):
        return x - x.logsumexp((0, 1, 2) if axis is None else axis, keepdim=True)

    y = log_softmax(x, axis)
    assert_like_torch(logarithm, [x], dy, y, [log_softmax_backward(dy, y.value, axis)])
    y = softmax(x, axis)
    assert_like_torch(lambda x: logarithm(x).exp(), [x], dy, y, [softmax_backward(dy, y.value, axis)])


@pytest.mark.parametrize(
    ("x", "size", "alpha", "y", "dx"),
    [
        ([1, 2, 3, 4], 2, 2, [1 / 6, 2 / 14, 3 / 26, 4 / 17], [0.1111111, -0.0804989, -0.0493902, -0.0874061]),
        ([1, 2, 3, 4], (1, 0), 2, [1 / 2, 2 / 6, 3 / 14, 4 / 26], [-0.1111111, -0.11678, -0.0559111, -0.0088757]),
        ([1, 2], 5, 5, [1 / 6, 1 / 3], [0, -1 / 6]),
    ],
)
def test_lrn_examples(x, size, alpha, y, dx):
    assert_worked(lrn([x], size, alpha, 1), y)
    assert_worked(lrn_backward(np.ones((1, len(x))), [x], size, alpha, 1), dx)


def test_lrn_keeps_its_divisor_at_an_edge():
    _, scale = lrn(np.ones((1, 1, 3, 3)), 3, 9, 1, region="within", return_scale=True)
    assert_worked(scale, [5, 7, 5, 7, 10, 7, 5, 7, 5])


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({"size": (2, 1)}, lambda x: F.local_response_norm(x, 4, 0.9, 0.6, 2)),
        (
            {"size": 3, "channel_axis": -1},
            lambda x: F.local_response_norm(x.movedim(3, 1), 3, 0.9, 0.6, 2).movedim(1, 3),
        ),
        ({"size": 3, "region": "within"}, lambda x: x * (2 + 0.9 * F.avg_pool2d(x * x, 3, 1, 1)) ** -0.6),
    ],
)
def test_lrn_is_pytorchs(options, function):
    x, dy = normals((2, 6, 4, 5), (2, 6, 4, 5))
    options = {"alpha": 0.9, "beta": 0.6, "k": 2, **options}
    assert_like_torch(function, [x], dy, lrn(x, **options), [lrn_backward(dy, x, **options)])


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_batch_norm_leaves_padding_out(channel_axis):
    x = np.moveaxis([[[1, 3, nan]], [[5, nan, nan]]], 1, channel_axis)
    y, saved = batch_norm(x, [0], [1], training=True, channel_axis=channel_axis, lengths=[2, 1], return_saved=True)
    assert_worked(y, [-1.2247426, 0, 0, 1.2247426, 0, 0])
    assert_worked(saved.running_mean, [0.3])
    assert_worked(saved.running_var, [1.3])
    assert_worked(batch_norm_backward(x * 0 + 1, x, saved).dresidual, [1, 1, 0, 1, 0, 0])


@pytest.mark.parametrize(("length", "mean"), [(0, 2), (1, 2.3)])
def test_batch_norm_updates_only_what_it_can_estimate(length, mean):
    _, saved = batch_norm([[[5, 7]]], [2], [3], training=True, lengths=[length], return_saved=True)
    assert_worked(saved.running_mean, [mean])
    assert_worked(saved.running_var, [3])


def test_batch_norm_with_relu_at_its_step():
    x, dy, residual = np.c_[[0, 2, 6]], np.ones((3, 1)), np.c_[[1, -1, 1]]
    y, saved = batch_norm(x, [2], [4], [3], [1], eps=0, residual=residual, activation="relu", return_saved=True)
    assert_worked(y, [0, 0, 8])
    for gradient, values in zip(batch_norm_backward(dy, x, saved), ([0, 0, 1.5], 2, 1, [0, 0, 1]), strict=True):
        assert_worked(gradient, values)
    assert_worked(batch_norm_backward(dy, x, saved, y=np.c_[[0, 1e-7, 8]]).dresidual, [0, 1, 1])


def test_the_mean_may_be_two_units_off_and_no_more():
    x = np.float32([[9999], [10001]])
    y, unit = batch_norm(x, eps=0), np.spacing(np.float32(10000))
    assert excess(x - (10000 + 2 * unit), y) <= 1 < excess(x - (10000 + 3 * unit), y)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("axes", [(1,), (1, 3)])
def test_batch_norm_is_pytorchs(activation, training, axes):
    shape, channels, front = (4, 3, 5, 2), 3 * len(axes), (1, 2)[: len(axes)]
    x, residual, dy, weight, bias, mean = normals(*[shape] * 3, *[channels] * 3)
    running = [torch.tensor(mean), torch.tensor(mean**2)]

    def function(x, weight, bias, residual):
        moved = x.movedim(axes, front)
        z = F.batch_norm(moved.reshape(4, channels, -1), *running, weight, bias, training, 0.3)
        return ACTIVATIONS[activation](z.reshape(moved.shape).movedim(front, axes) + residual)

    options = {"channel_axis": axes, "residual": residual, "activation": activation, "return_saved": True}
    y, saved = batch_norm(x, mean, mean**2, weight, bias, training, 0.3, **options)
    assert_like_torch(function, [x, weight, bias, residual], dy, y, batch_norm_backward(dy, x, saved))
    assert_close(running[0], saved.running_mean if training else saved.mean)
    assert_close(running[1], saved.running_var if training else saved.var)


@pytest.mark.parametrize("starts", [[0, 3, 5], [0, 0, 3, 3, 5, 5]])
@pytest.mark.parametrize(
    ("lookback", "y", "dx", "dweight"),
    [
        (0, [321, 32, 3, 54, 5], [1, 11, 111, 1, 11], [15, 10, 3]),
        (1, [210, 321, 32, 540, 54], [11, 111, 110, 11, 110], [7, 15, 10]),
        (2, [100, 210, 321, 400, 540], [111, 110, 100, 110, 100], [1, 7, 15]),
    ],
)
def test_row_conv_examples(starts, lookback, y, dx, dweight):
    x, weight = np.c_[[1.0, 2, 3, 4, 5]], np.c_[[1, 10, 100]]
    assert_worked(row_conv(x, weight, starts, lookback=lookback), y)
    gradients = row_conv_backward(np.ones_like(x), x, weight, starts, lookback=lookback)
    assert_worked(gradients.dx, dx)
    assert_worked(gradients.dweight, dweight)
    x[3] = nan
    assert row_conv(x, weight, starts, lookback=lookback).value[:3, 0].tolist() == y[:3]


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("lookback", [1, 3])
def test_row_conv_is_a_depthwise_conv1d(activation, lookback):
    x, dy, weight, bias, state = normals((3, 6, 5), (3, 6, 5), (5, 1, 4), 5, (3, lookback, 5))
    lengths = [6, 0, 2]
    real = torch.arange(6)[:, None] < torch.tensor(lengths)[:, None, None]

    def function(x, weight, bias, state):
        joined = F.pad(torch.cat([state, x * real], 1).mT, (0, 3 - lookback))
        return ACTIVATIONS[activation](F.conv1d(joined, weight, bias, groups=5).mT) * real

    options = {"lookback": lookback, "bias": bias, "activation": activation, "lengths": lengths, "state": state}
    y, gradients = row_conv(x, weight, **options), row_conv_backward(dy, x, weight, **options)
    assert_like_torch(function, [x, weight, bias, state], dy, y, gradients)


def test_row_conv_returns_the_last_rows_of_state_and_sequence():
    x, weight, starts = np.c_[[1, 2, 3, 4]], np.ones((3, 1)), [0, 3, 3, 4]
    state = -np.arange(1, 7).reshape(3, 2, 1)
    assert_worked(row_conv(x, weight, starts, lookback=2, state=state, return_state=True).state, [2, 3, -3, -4, -6, 4])
    assert_worked(row_conv(x, weight, starts, lookback=2, return_state=True).state, [2, 3, 0, 0, 0, 4])
