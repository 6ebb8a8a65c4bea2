"""The CPU's max pooling of contiguous planes, against PyTorch's."""

import copy

import pytest
import torch
from torch import nn

import eaves.nn
from eaves.ops.pool import op


@pytest.mark.parametrize(
    ("shape", "dtype", "window"),
    [
        ((2, 3, 12, 41), torch.float32, {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((1, 2, 7, 19), torch.float64, {"kernel_size": (2, 3), "stride": 2, "ceil_mode": True}),
        ((2, 1, 6, 17), torch.float32, {"kernel_size": 5, "stride": 1, "padding": 2}),
    ],
)
def test_ties_infinities_and_nan_go_where_they_do_in_pytorch(shape, dtype, window):
    x = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).relu()
    x[0, 0, :4], x[0, -1, 3:6, 9], x[-1, 0, -1, -1] = -torch.inf, torch.nan, torch.inf
    found = op.MAXIMA.call((x,), (op.max_window(x, **window),))
    expected = nn.functional.max_pool2d(x, **window, return_indices=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_converted_model_uses_it():
    theirs = nn.Sequential(nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True))
    ours, x = eaves.nn.convert(copy.deepcopy(theirs)), torch.randn(4, 4, 64, 64, requires_grad=True)
    with eaves.explain() as launches:
        found, expected = ((y := model(x), torch.autograd.grad(y.sin().sum(), x)) for model in (ours, theirs))
    assert "maxima" in [launch.kernel for launch in launches]
    torch.testing.assert_close(found, expected, check_stride=True)
