"""The kernels against PyTorch's `interpolate` in float64. Only `convert` uses them, so these call the planners."""

import numpy as np
import pytest
from backends import LAYOUTS, bfloat16, float16, float32, float64, kernels_of, random

import eaves
from eaves.ops.resize import planner
from eaves.ops.resize.problem import Options
from eaves.runtime.accuracy import Expected, assert_close

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.parametrize("backend", ["opencl", "cuda"], indirect=True)
NEAREST, LINEAR, ALIGNED = Options(False, False), Options(True, False), Options(True, True)


def definition(x, dy, options):
    x, dy = (torch.from_numpy(np.array(each, float64, order="C")) for each in (x, dy))
    size = {"size": dy.shape[2:]} if options.height_factor is None else {"scale_factor": options[2:]}
    mode = {"mode": "bilinear", "align_corners": options.aligns_corners} if options.is_linear else {}
    y = torch.nn.functional.interpolate(x.requires_grad_(), **size, **mode)
    return y.detach().numpy(), torch.autograd.grad(y, x, dy)[0].numpy()


def check(backend, x, size, options, is_channels_last, dtype=None, layout=None):
    layout = layout or (LAYOUTS["channels_last"] if is_channels_last else np.asarray)
    dy = random((*x.shape[:2], *size), dtype or x.dtype, seed=1)
    with eaves.explain() as launches:
        y = planner.forward(backend.put(layout(x)), options, size, is_channels_last, dy.dtype)
        dx = planner.backward(backend.put(layout(dy)), options, x.shape[2:], is_channels_last, x.dtype)
    for found, *expected in zip((y, dx), definition(x, dy, options), definition(abs(x), abs(dy), options), strict=True):
        assert_close(backend.get(found), Expected(*expected))
        assert (np.argmin(backend.get(found).strides) == 1) == is_channels_last
    return kernels_of(launches)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "dtype", "size", "options", "is_channels_last"),
    [
        ((2, 8, 5, 3), bfloat16, (10, 12), NEAREST, True),
        ((2, 3, 4, 6), float16, (16, 24), LINEAR, False),
        ((2, 3, 5, 7), float64, (13, 8), LINEAR, True),
        ((1, 2, 5, 7), float64, (33, 20), ALIGNED, False),
        ((2, 4, 1, 1), float32, (9, 6), ALIGNED, True),
        ((2, 4, 1, 2), float32, (8, 8), LINEAR, True),
        ((1, 2, 5, 7), float64, (8, 16), Options(True, False, 1.7, 2.3), False),
    ],
)
def test_sizes_and_modes(backend, shape, dtype, size, options, is_channels_last):
    kernels = check(backend, random(shape, dtype), size, options, is_channels_last)
    assert kernels == ["resize"] * 2 + ["resize_backward"] * 2


def test_a_wider_result(backend):
    check(backend, random((2, 8, 4, 4), bfloat16), (8, 16), LINEAR, True, float32)


def test_images_with_gaps_are_copied(backend):
    assert len(check(backend, random((2, 3, 4, 6), float16), (16, 24), LINEAR, False, layout=LAYOUTS["stepped"])) == 6
