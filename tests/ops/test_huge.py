"""Each layer on more than 2**31 elements. This needs 14 GB, so it runs only with EAVES_HUGE set.

The data repeats one block, so the definition on that block gives the whole result.
"""

import os

import numpy as np
import pytest
from backends import bfloat16, float32, random

import eaves
from eaves.ops.batch_norm import reference as batch_norm
from eaves.ops.depthwise_conv import reference as depthwise_conv
from eaves.ops.group_norm import reference as group_norm
from eaves.ops.layer_norm import reference as layer_norm
from eaves.ops.loss import reference as loss
from eaves.ops.lrn import reference as lrn
from eaves.ops.row_conv import reference as row_conv
from eaves.ops.softmax import reference as softmax
from eaves.runtime.accuracy import Expected, assert_close

pytestmark = pytest.mark.skipif(not os.environ.get("EAVES_HUGE"), reason="needs 14 GB: set EAVES_HUGE=1")


class Repeated:
    """A block, repeated along a first axis. `x` serves as its own gradient, to save memory."""

    def __init__(self, backend, shape, channels_last=False):
        self.backend, self.block = backend, random(shape, bfloat16)
        self.repeats = (2**31 + 2**24) // self.block.size
        stored = backend.put(np.moveaxis(self.block, 1, -1) if channels_last else self.block)
        x = stored.repeat(self.repeats, *[1] * (len(shape) - 1))
        self.x = x.movedim(-1, 1) if channels_last else x

    def last(self, result):
        return self.backend.get(result[-len(self.block) :])

    def check(self, result, expected):
        for start in (0, self.repeats // 2, self.repeats - 1):
            assert_close(self.backend.get(result.narrow(0, start * len(self.block), len(self.block))), expected)


@pytest.mark.parametrize(("shape", "axis"), [((7, 5), -1), ((7, 1001), -1), ((3, 21, 1024), 1)])
def test_softmax_of_many_rows(torch_backend, shape, axis):
    data = Repeated(torch_backend, shape)
    y = eaves.softmax(data.x, axis)
    data.check(y, softmax.softmax(data.block, axis))
    data.check(eaves.softmax_backward(data.x, y, axis), softmax.softmax_backward(data.block, data.last(y), axis))


@pytest.mark.parametrize(("shape", "axis"), [((7, 31), -1), ((7, 1001), -1), ((3, 21, 1024), 1)])
def test_cross_entropy_of_many_rows(torch_backend, shape, axis):
    data = Repeated(torch_backend, shape)
    target = np.random.default_rng(0).integers(min(shape[axis], 256), size=np.delete(shape, axis), dtype=np.uint8)
    repeated = torch_backend.put(target).repeat(data.repeats, *[1] * (target.ndim - 1))
    y, saved = eaves.cross_entropy(data.x, repeated, axis, return_saved=True)
    expected, expected_saved = loss.cross_entropy(data.block, target, axis, return_saved=True)
    assert_close(torch_backend.get(y), expected)
    dx = eaves.cross_entropy_backward(float(data.repeats), data.x, saved)
    data.check(dx, loss.cross_entropy_backward(1.0, data.block, expected_saved))


def test_log_prob_of_one_row(torch_backend):
    data = Repeated(torch_backend, (10_007,))
    y, saved = eaves.log_prob(data.x, len(data.x) - 1, return_saved=True)
    expected = loss.log_prob(data.block, len(data.block) - 1).value - np.log(data.repeats)
    assert_close(torch_backend.get(y), Expected(expected, abs(expected)))
    assert eaves.log_prob_backward(1.0, data.x, saved)[-2:].float().round().tolist() == [0, 1]


def test_softmax_of_one_row(torch_backend):
    data = Repeated(torch_backend, (10_007,))
    expected = softmax.softmax(data.block).value / data.repeats
    data.check(eaves.softmax(data.x), Expected(expected, expected))


@pytest.mark.parametrize("region", ["across", "within"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_lrn(torch_backend, region, channels_last):
    data = Repeated(torch_backend, (3, 24, 27, 27), channels_last)
    data.check(eaves.lrn(data.x, 5, 1.0, region=region), lrn.lrn(data.block, 5, 1.0, region=region))
    expected = lrn.lrn_backward(data.block, data.block, 5, 1.0, region=region)
    data.check(eaves.lrn_backward(data.x, data.x, 5, 1.0, region=region), expected)


@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm(torch_backend, channels_last):
    data = Repeated(torch_backend, (3, 24, 28, 28), channels_last)
    y, saved = eaves.batch_norm(data.x, activation="relu", return_saved=True)
    expected, expected_saved = batch_norm.batch_norm(data.block, activation="relu", return_saved=True)
    data.check(y, expected)
    gradients = batch_norm.batch_norm_backward(data.block, data.block, expected_saved, y=data.last(y))
    data.check(eaves.batch_norm_backward(data.x, data.x, saved).dx, gradients.dx)


@pytest.mark.parametrize(
    ("shape", "channels_last"), [((3, 24, 28, 28), False), ((3, 24, 28, 28), True), ((7, 64), False)]
)
def test_group_norm(torch_backend, shape, channels_last):
    data = Repeated(torch_backend, shape, channels_last)
    y, saved = eaves.group_norm(data.x, 4, activation="silu", return_saved=True)
    expected, expected_saved = group_norm.group_norm(data.block, 4, activation="silu", return_saved=True)
    data.check(y, expected)
    gradients = group_norm.group_norm_backward(data.block, data.block, expected_saved)
    data.check(eaves.group_norm_backward(data.x, data.x, saved).dx, gradients.dx)


@pytest.mark.parametrize("shape", [(7, 1000), (3, 24, 1024)])
def test_layer_norm(torch_backend, shape):
    data = Repeated(torch_backend, shape)
    y, saved = eaves.layer_norm(data.x, shape[1], axis=1, return_saved=True)
    expected, expected_saved = layer_norm.layer_norm(data.block, shape[1], axis=1, return_saved=True)
    data.check(y, expected)
    gradients = layer_norm.layer_norm_backward(data.block, data.block, expected_saved)
    data.check(eaves.layer_norm_backward(data.x, data.x, saved).dx, gradients.dx)


@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise_conv(torch_backend, channels_last):
    data, weight = Repeated(torch_backend, (3, 24, 28, 28), channels_last), random((24, 1, 3, 3), float32)
    expected = depthwise_conv.depthwise_conv(data.block, weight, padding=1)
    data.check(eaves.depthwise_conv(data.x, weight, padding=1), expected)
    ours = eaves.depthwise_conv_backward(data.x, data.x, weight, padding=1)
    gradients = depthwise_conv.depthwise_conv_backward(data.block, data.block, weight, padding=1)
    data.check(ours.dx, gradients.dx)
    assert_close(torch_backend.get(ours.dweight), gradients.dweight.blended(0, data.repeats))


def test_row_conv(torch_backend):
    data, weight = Repeated(torch_backend, (301, 256)), random((4, 256), float32)
    starts = np.arange(data.repeats + 1) * len(data.block)
    data.check(eaves.row_conv(data.x, weight, starts, lookback=3), row_conv.row_conv(data.block, weight, lookback=3))
    ours = eaves.row_conv_backward(data.x, data.x, weight, starts, lookback=3)
    expected = row_conv.row_conv_backward(data.block, data.block, weight, lookback=3)
    data.check(ours.dx, expected.dx)
    assert_close(torch_backend.get(ours.dweight), expected.dweight.blended(0, data.repeats))
