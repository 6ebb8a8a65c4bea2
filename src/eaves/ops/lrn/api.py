"""The public functions."""

import math
from collections.abc import Sequence
from typing import Any

from eaves.ops.lrn import planner
from eaves.ops.lrn.problem import Options
from eaves.runtime import checks
from eaves.runtime.arrays import is_tensor

Size = int | Sequence[int]


def lrn(
    x: Any,
    size: Size = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "across",
    channel_axis: int = 1,
    out: Any = None,
    return_scale: bool = False,
) -> Any:
    """`x * scale**-beta`, where `scale = k + alpha * mean(x**2)` over a window round each element.

    `size` is the window's length, or how far it reaches `(before, after)` an element; an even length reaches one
    further after. It runs "across" the channels, or "within" each channel along all the spatial axes. Outside the
    array counts as zero. `return_scale` gives `(y, scale)`.
    """
    options = _options(size, alpha, beta, k, region, channel_axis)
    if is_tensor(x):
        import eaves.ops.lrn.autograd as autograd

        return autograd.forward(x, out, options, bool(return_scale))
    return planner.forward(x, out, options, None, bool(return_scale))


def lrn_backward(
    dy: Any,
    x: Any,
    size: Size = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    region: str = "across",
    channel_axis: int = 1,
    out: Any = None,
) -> Any:
    """The gradient of x, from the arguments of `lrn` and the gradient `dy` of its result."""
    options = _options(size, alpha, beta, k, region, channel_axis)
    checks.given("dy", dy)
    if is_tensor(x):
        import eaves.ops.lrn.autograd as autograd

        return autograd.backward(x, dy, out, options)
    return planner.backward(x, dy, out, options)


def _options(size: Size, alpha: float, beta: float, k: float, region: str, channel_axis: int) -> Options:
    checks.choice("region", region, ("across", "within"))
    before, after = _reach(size)
    axis = channel_axis if type(channel_axis) is int else checks.integer("channel_axis", channel_axis)
    return before, after, _finite("alpha", alpha), _finite("beta", beta), _finite("k", k), region, axis


def _reach(size: Size) -> tuple[int, ...]:
    reach = checks.integers("size", size)
    if not isinstance(size, (tuple, list)):
        reach = (reach[0] - 1) // 2, reach[0] // 2
    if len(reach) != 2 or reach[0] < 0 or reach[1] < 0:
        raise ValueError(f"size must be at least 1, or a pair (before, after) of at least 0 each, not {size!r}")
    return reach


def _finite(name: str, value: float) -> float:
    number = value if type(value) is float else checks.number(name, value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, not {value!r}")
    return number
