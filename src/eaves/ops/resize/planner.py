"""The planners of resizing. It is two passes, each along one axis, with reals between them.

Forward takes the width first, as PyTorch's formula does. The pass that moves the larger image then runs along the
height, where whole rows are vectors in either memory format.
"""

from eaves.ops.resize.problem import Options
from eaves.runtime.copy import copy_of
from eaves.runtime.dtypes import DType
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.signature import Sizes
from eaves.runtime.view import View, merge_axes

HEIGHT, WIDTH = 2, 3


@planned()
def forward(plan: Plan, x: View, /, options: Options, size: Sizes, is_channels_last: bool, dtype: DType) -> View:
    """x is `(batch, channels, height, width)`, and `size` has the result's height and width."""
    return _resize(plan, x, options, size, is_channels_last, dtype, is_backward=False)


@planned()
def backward(plan: Plan, dy: View, /, options: Options, size: Sizes, is_channels_last: bool, dtype: DType) -> View:
    """`size` and `dtype` are those of forward's x."""
    return _resize(plan, dy, options, size, is_channels_last, dtype, is_backward=True)


def _resize(
    plan: Plan, x: View, options: Options, size: Sizes, is_channels_last: bool, dtype: DType, is_backward: bool
) -> View:
    plan.compute_in(x.dtype, dtype)
    order = [0, HEIGHT, WIDTH, 1] if is_channels_last else [0, 1, HEIGHT, WIDTH]
    y = plan.empty((*x.shape[:2], *size), dtype, order)
    if plan.is_outline or not y.size:
        return y
    if any(_lines(order, axis, x) is None for axis in (HEIGHT, WIDTH)):
        x = copy_of(plan, x, order)
    smaller, larger = (y, x) if is_backward else (x, y)
    between = plan.empty((*smaller.shape[:WIDTH], larger.shape[WIDTH]), plan.real, order)
    first, second = (HEIGHT, WIDTH) if is_backward else (WIDTH, HEIGHT)
    for axis, source, target in ((first, x, between), (second, between, y)):
        step = options.step(axis - HEIGHT, smaller.shape[axis], larger.shape[axis])
        lines = _lines(order, axis, source), _lines(order, axis, target)
        plan.back_end(__package__).resize(plan, *lines, options, step, is_backward)
    return y


def _lines(order: list[int], axis: int, image: View) -> View | None:
    """The image as `(outer, middle, axis, inner)`, if its strides allow that. `inner` has no gaps."""
    place = order.index(axis)
    (lines,), counts = merge_axes([image], order[:1], order[1:place], [axis], order[place + 1 :])
    return lines if counts == [1] * 4 and lines.strides[-1] == 1 else None
