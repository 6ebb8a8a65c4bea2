"""Launches multiply_add.cl and rotate.cl."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from eaves.ops.common.activations import Activation
from eaves.ops.common.gpu.sum_terms import sum_terms
from eaves.runtime.gpu.geometry import WARP, kernel_beside, most_lanes, resident_blocks, widest_vector, with_strides
from eaves.runtime.plan import GpuKernel, Grid, Plan
from eaves.runtime.view import View, ceil_div

FORWARD, BACKWARD, ROTATE = (
    kernel_beside(__file__, name) for name in ("multiply_add", "multiply_add_backward", "rotate")
)

_ARRAYS = {
    FORWARD: ("x", "bias", "factor", "skip", "y"),
    BACKWARD: ("dy", "x", "bias", "factor", "dx", "dbias", "dfactor", "dskip"),
}
_MAY_BE_SUMS = ("dbias", "dfactor", "dskip")
_BLOCK = 256
_REGISTERS = 80
"""Three blocks then fit on a multiprocessor, and one computes an activation while the others load."""
_NARROW_TILE = 8
"""So many vectors are one cache line. A tile of this width wastes few threads on a short row."""
_BATCH = 2
"""A thread loads this many rows at a time."""
_ROUNDS = 4
"""With this many batches for each thread, the blocks' sums are about a hundredth of the memory traffic. An activation
of one array needs as many, since it leaves few instructions to spare for working out addresses."""


class _Tiles(NamedTuple):
    """The blocks' shares of `(samples, rows, channels)`: see multiply_add.cl."""

    grid: Grid
    constants: dict[str, Any]
    counts: tuple[int, int, int]
    """The samples, the tiles down the rows of one, and the tiles across a row."""


def multiply_add(plan: Plan, views: Mapping[str, View], activation: Activation) -> None:
    rounds = _ROUNDS if activation and "factor" not in views else 1
    _launch(plan, FORWARD, _tile(plan, views, rounds), views, {}, activation)


def multiply_add_backward(plan: Plan, views: Mapping[str, View], activation: Activation) -> None:
    """A gradient whose rows have a stride of 0 is a sum over them. Each tile writes its own terms of that sum."""
    totals = {name: views[name] for name in _MAY_BE_SUMS if name in views and views[name].strides[1] == 0}
    tiles = _tile(plan, views, _ROUNDS if totals else 1)
    (samples, parts, _), channels = tiles.counts, views["dy"].shape[-1]
    terms = {name: plan.empty((parts, samples, channels), plan.real) for name in totals}
    written = {name: view.permute((1, 0, 2)) for name, view in terms.items()}
    _launch(plan, BACKWARD, tiles, views, written, activation)
    for name, total in totals.items():
        shape = (parts, samples * channels) if total.strides[0] else (parts * samples, channels)
        sum_terms(plan, [terms[name].reshape(shape)], [total])


def rotate(plan: Plan, x: View, cos: View, sin: View, y: View, is_backward: bool) -> None:
    """The last axis of each view holds the channels."""
    views, half = {"x": x, "cos": cos, "sin": sin, "y": y}, x.shape[-1] // 2
    vec = widest_vector([view.narrow(-1, half, half) for view in views.values()], most_lanes([x, y]))
    vec = widest_vector(list(views.values()), vec)
    work, threads = (*x.shape[:-1], half // vec), min(_BLOCK, plan.target.max_threads)
    plan.launch(
        ROTATE,
        Grid(ceil_div(math.prod(work), threads), threads),
        {"VEC": vec, "AXES": x.ndim, "IS_BACKWARD": is_backward},
        **with_strides({"x": x, "cosines": cos, "sines": sin, "y": y}),
        work=work,
    )


def _tile(plan: Plan, views: Mapping[str, View], rounds: int) -> _Tiles:
    # A vector of channels comes from the cache, so its type need not narrow the accesses to memory.
    whole = [view for view in views.values() if view.strides[1] != 0]
    vec = widest_vector(list(views.values()), most_lanes(whole or views.values()))
    samples, rows, channels = next(iter(views.values())).shape
    vectors, threads = channels // vec, min(_BLOCK, plan.target.max_threads)
    across = min(WARP if vectors % WARP == 0 or vectors > 4 * WARP else _NARROW_TILE, threads)
    counts = samples, ceil_div(rows, threads // across * _BATCH * rounds), ceil_div(vectors, across)
    constants = {"VEC": vec, "ACROSS": across, "BATCH": _BATCH, "ROUNDS": rounds}
    resident = resident_blocks(plan.target, threads, registers=_REGISTERS if plan.real.itemsize == 4 else 255)
    return _Tiles(Grid(math.prod(counts), threads, min_blocks=resident), constants, counts)


def _launch(
    plan: Plan,
    kernel: GpuKernel,
    tiles: _Tiles,
    views: Mapping[str, View],
    terms: Mapping[str, View],
    activation: Activation,
) -> None:
    """`terms` has the arrays that the kernel writes in the place of the views that are sums."""
    flags = {}
    for name in _ARRAYS[kernel]:
        flags[f"HAS_{name.upper()}"] = name in views
        flags[f"REPEATS_{name.upper()}"] = name in views and views[name].strides[1] == 0
    plan.launch(
        kernel,
        tiles.grid,
        {**tiles.constants, **flags, "ACTIVATION": activation.c},
        **with_strides({name: terms.get(name, views.get(name)) for name in _ARRAYS[kernel]}),
        tiles=tiles.counts,
        shape=next(iter(views.values())).shape,
        slope=activation.slope,
    )
