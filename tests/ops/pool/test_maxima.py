"""The CPU's max pooling against NumPy's windows, so that it is also tested on platforms without PyTorch."""

import numpy as np
import pytest
from backends import float32, float64, random
from numpy.lib.stride_tricks import sliding_window_view

from eaves.ops.pool import planner
from eaves.ops.pool.problem import Options


@pytest.mark.sanitize
@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize(("dtype", "size", "stride"), [(float32, 3, 2), (float64, 5, 1)])
def test_each_maximum_and_its_index(backend, dtype, size, stride):
    x, padding = random((2, 3, 9, 41), dtype), size // 2
    y, indices = planner.maxima(backend.put(x), Options((size,) * 2, (stride,) * 2, (padding,) * 2, False, True))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=-np.inf)
    expected = sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride].max((4, 5))
    np.testing.assert_array_equal(y, expected, strict=True)
    np.testing.assert_array_equal(np.take_along_axis(x.reshape(6, -1), indices.reshape(6, -1), 1), y.reshape(6, -1))
