"""Launches resize.cl."""

import math

from eaves.ops.resize.problem import Options
from eaves.runtime.gpu.geometry import kernel_beside, widest_vector, with_strides
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

FORWARD, BACKWARD = (kernel_beside(__file__, name) for name in ("resize", "resize_backward"))

_BLOCK = 256
_RUN = 4
"""In forward a thread makes so many results along the axis, and works out its place once for them all."""


def resize(plan: Plan, source: View, target: View, options: Options, step: float, is_backward: bool) -> None:
    """The views are `(outer, middle, axis, inner)`."""
    vec, threads = widest_vector([source, target]), min(_BLOCK, plan.target.max_threads)
    run = 1 if is_backward else _RUN
    outer, middle, length, inner = target.shape
    work = outer, middle, ceil_div(length, run), inner // vec
    plan.launch(
        BACKWARD if is_backward else FORWARD,
        Grid(ceil_div(math.prod(work), threads), threads),
        {"VEC": vec, "RUN": run, "IS_LINEAR": options.is_linear, "ALIGNS_CORNERS": options.aligns_corners},
        **with_strides({"source": source, "target": target}),
        work=work,
        source_length=source.shape[2],
        target_length=length,
        step=step,
    )
