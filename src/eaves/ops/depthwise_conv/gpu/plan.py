"""Launches slide.cl for small windows, and direct.cl for all others."""

from pathlib import Path
from typing import Any, NamedTuple

from eaves.ops.depthwise_conv.gpu import strips
from eaves.ops.depthwise_conv.gpu.tiles import Tile, choose_tile
from eaves.ops.depthwise_conv.problem import Gradients, Norm, Problem
from eaves.runtime import symbolic
from eaves.runtime.gpu.geometry import WARP, kernel_beside
from eaves.runtime.plan import Argument, GpuKernel, Grid, Plan
from eaves.runtime.view import View, ceil_div

SLIDE, SLIDE_BACKWARD, DIRECT, DIRECT_BACKWARD = (
    kernel_beside(__file__, name) for name in ("slide", "slide_backward", "direct", "direct_backward")
)
DIRECT_PARTIALS, MAKE_TABLE, SUM_PARTIALS = (
    GpuKernel(Path(__file__).with_name(file), name, DIRECT.layer)
    for file, name in (("direct.cl", "direct_partials"), ("table.cl", "make_table"), ("table.cl", "sum_partials"))
)

_BLOCK = 256


class Strides(NamedTuple):
    sample: int = 0
    plane: int = 0
    row: int = 0
    column: int = 0
    channel: int = 0


def forward(plan: Plan, problem: Problem, y: View) -> None:
    _convolve(plan, problem, _table(plan, problem), None, y)


def backward(plan: Plan, problem: Problem, dy: View, dz: View | None, gradients: Gradients) -> None:
    """`dz` is space for the gradient before the activation, if there is one."""
    dx, makes_partials = gradients.dx, bool(gradients.dweight or gradients.dbias or gradients.norm_sums)
    table = _table(plan, problem) if dx or dz else None
    if table and dz:
        _convolve(plan, problem, table, dy, dz)
        dy = dz
    if _slides(problem, [problem.x, dy, *filter(None, [dx])]):
        partials = _slide_backward(plan, problem, table, dy, dx, makes_partials)
    else:
        if dx:
            constants = {"CHANNELS_LAST": problem.is_channels_last}
            arguments = _images(dy=dy, dx=dx) | _shape(problem)
            plan.launch(DIRECT_BACKWARD, _thread_each(plan, dx.size), constants, table=table, **arguments)
        partials = _direct_partials(plan, problem, dy) if makes_partials else None
    if partials:
        _sum_partials(plan, problem, partials, dy, gradients)


def _slides(problem: Problem, images: list[View]) -> bool:
    can_slide = strips.can_slide(problem, images)
    if problem.before and not can_slide:
        raise ValueError("no kernel applies a norm to the input of this window")
    return can_slide


def _table(plan: Plan, problem: Problem) -> View:
    table, bias = plan.empty((problem.taps + 1 + 3 * bool(problem.before), problem.channels), plan.real), problem.bias
    norms = {"before": problem.before or Norm(), "after": problem.after or Norm()}
    threads = min(_BLOCK, plan.target.max_threads)
    plan.launch(
        MAKE_TABLE,
        Grid(ceil_div(table.size, threads), threads),
        **_images(weight=problem.weight.unsqueeze(0)),
        bias=bias,
        bias_stride=bias.strides[0] if bias else 0,
        table=table,
        height=problem.height,
        width=problem.width,
        taps=problem.taps,
        channels=problem.channels,
        **{f"{place}_{name}": value for place, norm in norms.items() for name, value in norm._asdict().items()},
    )
    return table


def _convolve(plan: Plan, problem: Problem, table: View, dy: View | None, y: View) -> None:
    """Write the result to y or, if dy is given, the gradient before the activation."""
    constants = {"ACTIVATION": problem.activation.c, "GATES": dy is not None, "CHANNELS_LAST": problem.is_channels_last}
    arguments = {**_images(x=problem.x, dy=dy, y=y), **_shape(problem), "slope": problem.activation.slope}
    images = [problem.x, y, *filter(None, [dy])]
    if _slides(problem, images):
        tile = choose_tile(plan, problem, images, is_backward=False)
        division, grid = strips.divide(plan, problem, tile, is_backward=False)
        arguments |= {"division": division, "input_slope": problem.input_activation.slope}
        plan.launch(SLIDE, grid, constants | _constants(problem, tile), table=table, **arguments)
    else:
        plan.launch(DIRECT, _thread_each(plan, y.size), constants, table=table, **arguments)


def _slide_backward(
    plan: Plan, problem: Problem, table: View | None, dy: View, dx: View | None, makes_partials: bool
) -> View | None:
    tile = choose_tile(plan, problem, [problem.x, dy, *filter(None, [dx])], is_backward=True)
    division, grid = strips.divide(plan, problem, tile, is_backward=True)
    groups = division.slots // (tile.threads // tile.across)
    outer, inner = (groups * division.tiles, 1) if problem.is_channels_last else (groups, division.tiles)
    partials = plan.empty((problem.sums, outer, problem.channels, inner), plan.real) if makes_partials else None
    plan.launch(
        SLIDE_BACKWARD,
        grid,
        {**_constants(problem, tile), "MAKES_DX": dx is not None, "MAKES_PARTIALS": makes_partials},
        **_images(x=problem.x, dy=dy, dx=dx),
        **_shape(problem),
        table=table,
        partials=partials,
        division=division,
        input_slope=problem.input_activation.slope,
    )
    return partials


def _direct_partials(plan: Plan, problem: Problem, dy: View) -> View:
    inner = 1 if problem.is_channels_last else symbolic.minimum(ceil_div(problem.width.result_length, 4), WARP)
    rows = problem.samples * problem.depth.result_length * problem.height.result_length
    threads = 4 * plan.target.units * plan.target.sm_threads
    outer = symbolic.minimum(ceil_div(threads, (problem.taps + 1) * problem.channels * inner), rows)
    partials = plan.empty((problem.taps + 1, outer, problem.channels, inner), plan.real)
    plan.launch(
        DIRECT_PARTIALS,
        _thread_each(plan, partials.size),
        {"CHANNELS_LAST": False},
        **_images(x=problem.x, dy=dy),
        **_shape(problem),
        partials=partials,
        outer=outer,
        inner=inner,
    )
    return partials


def _sum_partials(plan: Plan, problem: Problem, partials: View, dy: View, gradients: Gradients) -> None:
    sums, outer, channels, inner = partials.shape
    across, threads = 8, min(_BLOCK, plan.target.max_threads)
    plan.launch(
        SUM_PARTIALS,
        Grid(ceil_div(sums * channels, across), threads, dependent_launch=True),
        {"ACROSS": across, "IN_FLIGHT": 8},
        **_images(x=problem.x, dy=dy, dweight=gradients.dweight and gradients.dweight.unsqueeze(0)),
        **_shape(problem),
        dbias=gradients.dbias,
        norm_sums=gradients.norm_sums,
        partials=partials,
        outer=outer,
        inner=inner,
    )


def _thread_each(plan: Plan, elements: int) -> Grid:
    threads = min(_BLOCK, plan.target.max_threads)
    return Grid(ceil_div(elements, threads), threads, dependent_launch=True)


def _constants(problem: Problem, tile: Tile) -> dict[str, Any]:
    constants: dict[str, Any] = {"VEC": tile.vec, "COLUMNS": tile.columns, "AHEAD": tile.ahead, "ACROSS": tile.across}
    for letter, axis in zip("DHW", problem.axes, strict=True):
        constants |= {f"SIZE_{letter}": axis.size, f"PADDING_{letter}": axis.padding // axis.dilation}
    strides = {"STRIDE_H": problem.height.stride, "STRIDE_W": problem.width.stride}
    if problem.before:
        constants |= {"NORMALIZES": True, "INPUT_ACTIVATION": problem.input_activation.c}
    return {**constants, **strides, "CHANNELS_LAST": problem.is_channels_last}


def _images(**views: View | None) -> dict[str, Argument]:
    """Each view, and its strides as the argument `name_strides`."""
    strides = {f"{name}_strides": Strides(*view.strides) if view else Strides() for name, view in views.items()}
    return {**views, **strides}


def _shape(problem: Problem) -> dict[str, Argument]:
    depth, height, width = problem.axes
    return {"depth": depth, "height": height, "width": width, "samples": problem.samples, "channels": problem.channels}
