"""Pooling, which only `convert` uses: of channels-last images on a GPU, and the maxima of planes on a CPU."""

import math
from typing import Any

from eaves.ops.pool import planner
from eaves.ops.pool.problem import LARGEST_WINDOW, Options
from eaves.runtime.operation import Backward, Operation


def pool(x: Any, window: Options) -> Any:
    """The result is channels-last."""
    return FORWARD.call((x, None), (window, False))[0]


def max_pool_planes(x: Any, window: Options, needs_gradient: bool) -> Any:
    """For a CPU. The result is contiguous, and its gradient is that of PyTorch's `gather`."""
    y, indices = MAXIMA.call((x,), (window,))
    return x.flatten(2).gather(2, indices.flatten(2)).view(y.shape) if needs_gradient else y


def max_window(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Options | None:
    """From the arguments of PyTorch's `max_pool2d` to the window, or to None if no kernel takes it."""
    is_usual = _pair(dilation) == (1, 1) and not return_indices
    return _window(x, kernel_size, stride, padding, ceil_mode, True, False) if is_usual else None


def avg_window(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Options | None:
    """As `max_window`, for `avg_pool2d`."""
    is_usual = divisor_override is None
    return _window(x, kernel_size, stride, padding, ceil_mode, False, count_include_pad) if is_usual else None


def _window(x: Any, size: Any, stride: Any, padding: Any, *flags: bool) -> Options | None:
    size, stride, padding = _pair(size), _pair(stride or size), _pair(padding)
    if len(x.shape) != 4 or size is None or stride is None or padding is None or math.prod(size) > LARGEST_WINDOW:
        return None
    for length, window, step, margin in zip(x.shape[2:], size, stride, padding, strict=True):
        if not (0 < step <= window <= length + 2 * margin < 1 << 30 and 0 <= 2 * margin <= window):
            return None
    ceil_mode, is_max, counts_padding = [bool(flag) for flag in flags]
    return Options(size, stride, padding, ceil_mode, is_max, counts_padding)


def _pair(value: Any) -> Any:
    """Two integers, or None."""
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    return pair if len(pair) == 2 and all(isinstance(each, int) for each in pair) else None


FORWARD = Operation(
    "pool",
    planner.forward,
    ("y", "places"),
    constants=("factors",),
    lacks_kernels=lambda call: call.x.is_cpu,
    decomposition=f"{__package__}.decomposition:forward",
    gradient=lambda call, _: Backward(BACKWARD, (call.options, tuple(call.x.shape)), reads={"x": None}),
)
BACKWARD: Operation = Operation(
    "pool_backward",
    planner.backward,
    ("dx",),
    lacks_kernels=lambda call: call.dy.is_cpu,
    decomposition=f"{__package__}.decomposition:backward",
)
MAXIMA = Operation(
    "pool_maxima",
    planner.maxima,
    ("y", "indices"),
    is_constant=True,
    decomposition=f"{__package__}.decomposition:maxima",
)
