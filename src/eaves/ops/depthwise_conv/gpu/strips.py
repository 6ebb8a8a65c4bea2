"""Which problems slide.cl takes, and how it divides them among threads. strips.cl explains tiles and strips."""

from typing import NamedTuple

from eaves.ops.depthwise_conv.gpu.tiles import Tile
from eaves.ops.depthwise_conv.problem import Axis, Problem
from eaves.runtime import symbolic
from eaves.runtime.gpu.geometry import WARP, resident_blocks
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

_MOST_TAPS = 169
"""From about 81 on, backward spills registers. It still takes far fewer instructions than direct.cl."""
_LONGEST_SIDE = 21
"""A cursor has 32 bits to say which of its vectors lie inside the image."""
_LARGEST_INDEX = 1 << 30
"""The kernels count rows, columns, threads and the bytes between rows in 32 bits."""
_MOST_TERMS = 400
"""How many products a thread adds to one sum. Even equal terms then round by less than 1e-5 of it, in float32."""
_STRIP_ROWS = (64, 32, 16, 8, 4)
_REPEATS = (2, 3, 4, 6)
"""A thread of backward may take so many strips, and then writes its partial sums once for all."""


class Division(NamedTuple):
    tiles: int
    """Across the width."""
    rows: int
    """Of one strip."""
    strips: int
    """Down one plane."""
    planes: int
    slots: int
    """How many threads share the strips of one tile, in all planes and samples."""


class Geometry(NamedTuple):
    division: Division
    grid: Grid


def can_slide(problem: Problem, images: list[View]) -> bool:
    _, height, width = problem.axes
    planes, rows, columns = (_cells(axis) * axis.stride + axis.dilation - 1 for axis in problem.axes)
    most_strips = problem.samples * planes * rows
    most_threads = (most_strips + WARP) * columns * problem.channels
    steps = [(image.strides[-3] * height.dilation, image.strides[-2] * width.dilation) for image in images]
    return (
        problem.taps <= _MOST_TAPS
        and all(axis.size <= _LONGEST_SIDE for axis in problem.axes)
        and all(axis.padding % axis.dilation == 0 and axis.padding < axis.size * axis.dilation for axis in problem.axes)
        and all(axis.stride == 1 or (axis.stride == 2 and axis.dilation == 1) for axis in (height, width))
        and all((_cells(axis) + 64 * axis.dilation) * axis.stride < _LARGEST_INDEX for axis in problem.axes)
        and all(abs(step) * 8 < _LARGEST_INDEX for pair in steps for step in pair)
        and most_strips < _LARGEST_INDEX
        and most_threads < 4 * _LARGEST_INDEX
    )


def divide(plan: Plan, problem: Problem, tile: Tile, is_backward: bool) -> Geometry:
    """Long strips read the fewest rows twice, and short ones keep every multiprocessor busy to the end."""
    longest = _MOST_TERMS // tile.columns
    candidates = [_geometry(plan, problem, tile, is_backward, min(rows, longest), 1) for rows in _STRIP_ROWS]
    if is_backward:
        rows = candidates[0].division.rows
        repeats = [symbolic.minimum(each, longest // rows) for each in _REPEATS]
        candidates += [
            _geometry(plan, problem, tile, is_backward, min(_STRIP_ROWS[0], longest), each) for each in repeats
        ]

    def cost(geometry: Geometry) -> float:
        division, grid = geometry
        repeats = ceil_div(problem.samples * division.planes * division.strips, division.slots)
        warm_up = 2 + (problem.height.size - 1) / problem.height.stride / (2 if is_backward else 1)
        resident = plan.target.units * grid.min_blocks
        waves = grid.blocks / resident + ceil_div(grid.blocks, resident)
        return waves * (repeats * (division.rows + warm_up) + 3 * is_backward)

    return symbolic.cheapest(candidates, cost)


def _geometry(plan: Plan, problem: Problem, tile: Tile, is_backward: bool, most_rows: int, repeats: int) -> Geometry:
    """Each thread takes `repeats` strips."""
    depth, height, width = problem.axes
    rows, columns = (_cells(axis) if is_backward else axis.result_length for axis in (height, width))
    planes = depth.result_length
    if is_backward:
        planes = symbolic.maximum(depth.length, (planes - 1) * depth.stride + 1)
    tiles = ceil_div(columns, tile.columns * width.dilation) * width.dilation
    rows = ceil_div(rows, height.dilation)
    runs = ceil_div(rows, most_rows)
    strips, down = runs * height.dilation, tile.threads // tile.across
    groups = ceil_div(problem.samples * planes * strips, repeats * down)
    blocks = ceil_div(groups * tiles * (problem.channels // tile.lanes(problem)), tile.across)
    shared_bytes = tile.exchange_bytes(plan, problem) if is_backward else 0
    resident = resident_blocks(plan.target, tile.threads, registers=tile.registers, shared_bytes=shared_bytes)
    grid = Grid(blocks, tile.threads, min_blocks=resident, dependent_launch=True)
    return Geometry(Division(tiles, ceil_div(rows, runs), strips, planes, groups * down), grid)


def _cells(axis: Axis) -> int:
    """The results along an axis, or more if some inputs would otherwise lie under none."""
    return symbolic.maximum(ceil_div(axis.length, axis.stride), axis.result_length)
