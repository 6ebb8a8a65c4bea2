"""Pooling's planners. The arrays are `(batch, channels, height, width)`, and a GPU's results are channels-last."""

from eaves.ops.pool.problem import Options
from eaves.runtime import checks
from eaves.runtime.copy import copy_of, gapless
from eaves.runtime.dtypes import int64, uint8
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.signature import Sizes
from eaves.runtime.view import View

CHANNELS_LAST = (0, 2, 3, 1)


@planned()
def forward(plan: Plan, x: View, factors: View | None, /, options: Options, saves: bool) -> tuple[View, View | None]:
    """Returns y and, if a maximum `saves`, the place in its window that each came from. See pool.cl for `factors`."""
    plan.compute_in(x.dtype)
    shape = options.pooled_shape(x.shape)
    y = plan.empty(shape, x.dtype, CHANNELS_LAST)
    places = plan.empty(shape, uint8, CHANNELS_LAST) if saves and options.is_max else None
    if plan.is_outline:
        return y, places
    plan.back_end(__package__).forward(
        plan, options, _pixels(plan, x), _pixels(plan, y), places, factors and gapless(plan, factors)
    )
    return y, places


@planned(integers=["places"])
def backward(
    plan: Plan, dy: View, places: View | None, x: View | None, line: View | None, /, options: Options, shape: Sizes
) -> View:
    """`line` is None, or a gapless and aligned (3, channels) of reals for `x`: see pool.cl."""
    checks.shape("dy", dy, options.pooled_shape(shape))
    plan.compute_in(dy.dtype)
    dx = plan.empty(shape, dy.dtype, CHANNELS_LAST)
    if plan.is_outline:
        return dx
    plan.back_end(__package__).backward(
        plan,
        options,
        _pixels(plan, dx),
        _pixels(plan, dy),
        places and _dense(plan, places),
        x and _pixels(plan, x),
        line,
    )
    return dx


@planned()
def maxima(plan: Plan, x: View, /, options: Options) -> tuple[View, View]:
    """On a CPU, the contiguous result of max pooling, and the index of each maximum within its plane."""
    plan.compute_in(x.dtype)
    y, indices = (plan.empty(options.pooled_shape(x.shape), dtype) for dtype in (x.dtype, int64))
    if not plan.is_outline:
        views = [view.reshape((x.shape[0] * x.shape[1], *view.shape[2:])) for view in (gapless(plan, x), y, indices)]
        plan.back_end(__package__).find_maxima(plan, options, *views)
    return y, indices


def _pixels(plan: Plan, view: View) -> View:
    """`(batch, height, width, channels)`, with no gaps between a pixel's channels."""
    return (view if view.strides[1] == 1 else copy_of(plan, view, CHANNELS_LAST)).permute(CHANNELS_LAST)


def _dense(plan: Plan, view: View) -> View:
    is_dense = view.permute(CHANNELS_LAST).is_contiguous and view.misalignment(8) == 0
    return view if is_dense else copy_of(plan, view, CHANNELS_LAST)
