"""The strided copy and fill, for layouts that no kernel reads or writes directly.

A CPU task copies one tile of the last two axes. A GPU block copies a run of elements, or transposes one tile through
shared memory where the two views have different fastest axes.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from eaves.runtime.dtypes import FLOATS, DType
from eaves.runtime.gpu.geometry import most_lanes, static_shared_bytes, with_strides
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.plan import GpuKernel, Grid, Plan, Tasks
from eaves.runtime.view import View, ceil_div, memory_order, merge_axes

_SOURCE = Path(__file__).parent / "gpu" / "copy.cl"
_NARROW_TILE, _WIDE_TILE = 32, 64
_GPU_ITEMS = 4
_CPU_TILE_ROWS, _CPU_TILE_COLUMNS = 64, 256


def copy_of(plan: Plan, source: View, order: Sequence[int] | None = None, dtype: DType | None = None) -> View:
    """A gapless copy, with its axes in `order` (slowest first; by default as they lie)."""
    order = memory_order(source.shape, source.strides) if order is None else order
    destination = plan.empty(source.shape, source.dtype if dtype is None else dtype, order)
    copy(plan, destination, source)
    return destination


def gapless(plan: Plan, view: View) -> View:
    """The view itself if it is contiguous, else a copy that is."""
    return view if view.is_contiguous else copy_of(plan, view, range(view.ndim))


def copy(plan: Plan, destination: View, source: View) -> None:
    """Copy between views of one shape that do not overlap. Differing float types are converted."""
    if destination.size == 0:
        return
    views = _fastest_axes_last(destination, source)
    real = plan.real
    plan.compute_in(destination.dtype, source.dtype)
    (_copy_on_cpu if plan.on_cpu else _copy_on_gpu)(plan, *views)
    plan.real = real


def is_fast_on_gpus(destination: View, source: View) -> bool:
    """Whether `copy` is one launch that moves whole vectors, or that transposes tiles."""
    destination, source = _fastest_axes_last(destination, source)
    return source.ndim <= MOST_DIMS and (_lanes(destination, source) > 1 or _transposes(source))


def fill(plan: Plan, destination: View, value: float) -> None:
    """Set every element of a view, and none of its gaps."""
    if destination.size == 0:
        return
    (flat,), _ = merge_axes([destination], memory_order(destination.shape, destination.strides))
    if plan.on_cpu:
        from eaves.runtime.cpu import copy as kernels

        plan.launch(kernels.fill, Tasks(flat.size // flat.shape[-1], flat.nbytes), destination=flat, value=float(value))
        return
    threads = min(256, plan.target.max_threads)
    for (part,) in _within_dims([flat]):
        plan.launch(
            GpuKernel(_SOURCE, "fill"),
            Grid(ceil_div(part.size, threads), threads),
            {"AXES": part.ndim},
            destination=part,
            destination_strides=part.strides,
            shape=part.shape,
            count=part.size,
            value=value,
        )


def _fastest_axes_last(destination: View, source: View) -> list[View]:
    """The views with the destination's fastest axis last, and the source's fastest (if another) before it."""
    views, _ = merge_axes([destination, source], memory_order(destination.shape, destination.strides))
    order = list(range(views[0].ndim))
    fastest = min(order, key=lambda axis: abs(views[1].strides[axis]) or math.inf)
    if fastest != order[-1]:
        order.remove(fastest)
        order.insert(-1, fastest)
    return [view.permute(order) for view in views]


def _copy_on_cpu(plan: Plan, destination: View, source: View) -> None:
    from eaves.runtime.cpu import copy as kernels

    if destination.ndim == 1:
        destination, source = destination.unsqueeze(0), source.unsqueeze(0)
    *planes, rows, columns = destination.shape
    tiles = math.prod(planes) * ceil_div(rows, _CPU_TILE_ROWS) * ceil_div(columns, _CPU_TILE_COLUMNS)
    constants = {"tile_rows": _CPU_TILE_ROWS, "tile_columns": _CPU_TILE_COLUMNS}
    plan.launch(kernels.copy, Tasks(tiles, 4 * source.nbytes), constants, destination=destination, source=source)


def _copy_on_gpu(plan: Plan, destination: View, source: View) -> None:
    threads = min(256, plan.target.max_threads)
    for destination_part, source_part in _within_dims([destination, source]):
        shape, vec = source_part.shape, _lanes(destination_part, source_part)
        if _transposes(source_part):
            tile_bytes = _WIDE_TILE * (_WIDE_TILE + 2) * source.itemsize
            vec = vec if tile_bytes <= static_shared_bytes(plan.target) else 1
            tile = _WIDE_TILE if vec > 1 else _NARROW_TILE
            blocks = math.prod((*shape[:-2], *(ceil_div(n, tile) for n in shape[-2:])))
            name, constants = "copy_tiles", {"TILE": tile}
        else:
            shape = (*shape[:-1], shape[-1] // vec)
            blocks = ceil_div(math.prod(shape), threads * _GPU_ITEMS)
            name, constants = "copy", {"ITEMS": _GPU_ITEMS}
        plan.launch(
            GpuKernel(_SOURCE, name),
            Grid(blocks, threads),
            {"AXES": len(shape), "VEC": vec, **constants},
            **with_strides({"destination": destination_part, "source": source_part}),
            shape=shape,
        )


def _transposes(source: View) -> bool:
    return source.ndim > 1 and min(source.shape[-2:]) >= 8 and 0 < abs(source.strides[-2]) < abs(source.strides[-1])


def _lanes(destination: View, source: View) -> int:
    """Only whole vectors of floats are used, so that few kernels are compiled."""
    views = [destination, source.permute([*range(source.ndim - 2), -1, -2]) if _transposes(source) else source]
    lanes = most_lanes(views)
    return lanes if source.dtype in FLOATS and all(view.has_vectors(lanes) for view in views) else 1


def _within_dims(views: list[View]) -> list[list[View]]:
    """Parts of the views that have no more axes than a GPU kernel takes."""
    extra = views[0].shape[: max(views[0].ndim - MOST_DIMS, 0)]
    parts = []
    for indices in itertools.product(*map(range, extra)):
        part = views
        for index in indices:
            part = [view.select(0, index) for view in part]
        parts.append(part)
    return parts
