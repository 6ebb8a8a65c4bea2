"""The depthwise convolutions that the tests share, since every new window is a compilation, and their check."""

from typing import Any, NamedTuple

from backends import LAYOUTS, bfloat16, float16, float32, float64, random

import eaves
from eaves.ops.depthwise_conv import reference
from eaves.runtime.accuracy import assert_close


class Case(NamedTuple):
    shape: tuple[int, ...]
    window: tuple[int, ...]
    dtype: Any
    layout: str
    options: dict[str, Any]
    gpu_kernel: str = "slide"
    vec: int | None = None

    def arrays(self):
        x = random(self.shape, self.dtype)
        weight_type = float64 if self.dtype == float64 else float32
        weight, bias = random((self.shape[1], 1, *self.window), weight_type, seed=2), random(self.shape[1], seed=3)
        return LAYOUTS[self.layout](x) if self.layout else x, weight, bias


LAST, FIRST = "channels_last", ""
CASES = {
    "3-last": Case((3, 20, 19, 13), (3, 3), bfloat16, LAST, {"padding": 1}, vec=4),
    "3-first": Case((2, 3, 19, 20), (3, 3), float32, FIRST, {"padding": 1}, vec=4),
    "3-stride-odd-planes": Case((2, 5, 17, 37), (3, 3), float16, FIRST, {"stride": 2, "padding": 1}, vec=1),
    "5-stride-last": Case((2, 6, 18, 31), (5, 5), float32, LAST, {"stride": 2, "padding": ((1, 2), (2, 2))}, vec=2),
    "dilated-odd-channels": Case(
        (1, 19, 15, 23), (3, 2), float64, LAST, {"padding": (2, 3), "dilation": (2, 3)}, vec=1
    ),
    "any-window": Case((2, 3, 11, 41), (2, 4), float32, FIRST, {"stride": 3, "padding": 4, "dilation": 2}, "direct"),
    "volume": Case((2, 4, 5, 6, 9), (3, 3, 3), bfloat16, LAST, {"stride": (2, 1, 1), "padding": 1}, vec=2),
    "7-last": Case((2, 18, 14, 9), (7, 7), bfloat16, LAST, {"padding": 3}),
    "7-first": Case((2, 3, 9, 28), (7, 7), bfloat16, FIRST, {"padding": 3}, vec=4),
    "line-stride": Case((9, 3, 136), (4,), float32, FIRST, {"stride": 2, "padding": [(2, 0)]}, vec=4),
    "large-volume": Case((1, 17, 4, 6, 45), (2, 2, 35), float32, LAST, {"stride": (1, 1, 5), "padding": 9}, "direct"),
}


def check(backend, x, weight, bias=None, dy=None, wrt=None, **options):
    """Forward and backward. Returns the launches of both."""
    expected = reference.depthwise_conv(x, weight, bias, **options)
    if dy is None:
        dy = random(expected.value.shape, x.dtype, seed=1)
    if dy.flags.c_contiguous and x.strides[1] < x.strides[-1]:
        dy = LAYOUTS[LAST](dy)
    held = [backend.put(array) for array in (x, weight, bias)]
    with eaves.explain() as launches:
        y = backend.get(eaves.depthwise_conv(*held, **options))
        gradients = eaves.depthwise_conv_backward(backend.put(dy), *held, wrt=wrt, **options)
    assert_close(y, expected)
    assert y.dtype == x.dtype.newbyteorder("=")
    wanted = reference.depthwise_conv_backward(dy, x, weight, bias, **options)
    for name, found, owner, value in zip(("x", "weight", "bias"), gradients, (x, weight, bias), wanted, strict=True):
        assert (found is not None) == (owner is not None and (wrt is None or name in wrt))
        if found is not None:
            assert_close(backend.get(found), value)
            assert backend.get(found).dtype == owner.dtype.newbyteorder("=")
    return launches
