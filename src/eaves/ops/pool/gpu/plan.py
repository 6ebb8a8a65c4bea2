"""Launches pool.cl. Its views are `(batch, height, width, channels)`."""

import math

from eaves.ops.pool.problem import Options
from eaves.runtime.gpu.geometry import kernel_beside, widest_vector, with_strides
from eaves.runtime.plan import Argument, GpuKernel, Grid, Plan
from eaves.runtime.view import Shape, View, ceil_div

FORWARD, BACKWARD = (kernel_beside(__file__, name) for name in ("pool", "pool_backward"))

_BLOCK = 256


def forward(plan: Plan, options: Options, x: View, y: View, places: View | None, factors: View | None) -> None:
    _launch(plan, FORWARD, options, y.shape[1:3], [x, y], places=places, factors=factors)


def backward(
    plan: Plan, options: Options, dx: View, dy: View, places: View | None, x: View | None, line: View | None
) -> None:
    lengths = zip(dx.shape[1:3], options.padding, options.stride, strict=True)
    cells = tuple(ceil_div(length + padding, stride) for length, padding, stride in lengths)
    _launch(
        plan, BACKWARD, options, cells, [dx, dy, *filter(None, [x])], places=places, line=line, **with_strides({"x": x})
    )


def _launch(
    plan: Plan, kernel: GpuKernel, options: Options, plane: Shape, images: list[View], **others: Argument
) -> None:
    """A thread takes one vector of channels, at one point of this plane."""
    whole, pooled, *_ = images
    vec, threads = widest_vector(images), min(_BLOCK, plan.target.max_threads)
    batch, _, _, channels = whole.shape
    work = batch, *plane, channels // vec
    constants = {"VEC": vec, "IS_MAX": options.is_max, "COUNTS_PADDING": options.counts_padding}
    for flag, name in (("SAVES", "places"), ("SIGNED", "factors"), ("ADDS_LINE", "line")):
        constants[flag] = others.get(name) is not None
    for name, (down, across) in (("SIZE", options.size), ("STRIDE", options.stride), ("PADDING", options.padding)):
        constants |= {f"{name}_H": down, f"{name}_W": across}
    plan.launch(
        kernel,
        Grid(ceil_div(math.prod(work), threads), threads),
        constants,
        **with_strides({"whole": whole, "pooled": pooled}),
        **others,
        work=work,
        shape=whole.shape,
        pooled_shape=pooled.shape,
    )
