"""Which GPU kernel serves a problem, and in what geometry."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from eaves.ops.lrn.passes import RESULT, Pass, passes
from eaves.ops.lrn.problem import ANY_BETA, Problem
from eaves.runtime.gpu.geometry import REGISTERS, WARP, kernel_beside, most_lanes, widest_vector, with_strides
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import ceil_div

TILES, SWEEP = (kernel_beside(__file__, name) for name in ("tiles", "sweep"))

_GROUP = 256
_SECTOR_BYTES = 32
_VALUES = 16
"""How many float32 results a thread makes, as a rule."""
_SCHEDULER_REGISTERS = REGISTERS // 4
_MOST_RESIDENT = 16
_STATIC_SHARED_BYTES = 47 << 10
_SHORTEST_ROW = 16
_LONGEST_RUN = 8


class Holding(NamedTuple):
    """A thread makes `rows` vectors of `vec` elements with at most `registers`, in a group of at most `threads`."""

    vec: int
    rows: int
    threads: int
    registers: int = 255


class Side(NamedTuple):
    """One axis of the box of threads. Boxes lie `step` seats apart, and `margin` seats precede those that write."""

    tiles: int
    seats: int
    step: int
    margin: int = 0


def solve(plan: Plan, problem: Problem) -> None:
    if not (problem.window.is_small and _tiles(plan, problem)):
        for each in passes(plan, problem):
            _sweep(plan, problem, each)


def _tiles(plan: Plan, problem: Problem) -> bool:
    """False if the device's groups are too small for the window."""
    problem, walked = _with_walked_axis(problem)
    window, shape, target = problem.window, problem.shape, plan.target
    holding = hold(plan, problem, walked)
    grains = [1] * (len(shape) - 1) + [holding.vec]
    grains[walked] = holding.rows
    reach = (window.size - 1,) * 2 if problem.is_backward else (window.before, window.after)
    halos = [
        (ceil_div(reach[0], grain), ceil_div(reach[1], grain)) if axis in window.axes and axis != walked else (0, 0)
        for axis, grain in enumerate(grains)
    ]
    extents = list(map(ceil_div, shape, grains))
    sides = arrange(extents, halos, holding.threads, holding.vec * problem.out.itemsize)
    if sides is None:
        return False
    if walked not in window.axes:
        sides[walked] = sides[walked]._replace(step=sides[walked].seats * holding.rows)
    tiles, seats, steps, margins = zip(*sides, strict=True)
    threads = WARP * ceil_div(math.prod(seats), WARP) if target.arch else holding.threads
    plan.launch(
        TILES,
        Grid(math.prod(tiles), threads, resident=_resident(threads, holding.registers)),
        {
            "BACKWARD": problem.is_backward,
            "KEEPS_SCALE": problem.scale is not None,
            "QUARTERS": problem.formula.quarters,
            "BEFORE": window.before,
            "AFTER": window.after,
            "AXES": len(shape),
            "WINDOWED": sum(1 << axis for axis in window.axes),
            "WALKED": walked,
            "ROWS": holding.rows,
            "VEC": holding.vec,
        },
        **with_strides(problem.named),
        **problem.formula.scalars,
        shape=shape,
        tile_counts=tiles,
        tile_inverses=tuple(map(_inverse, tiles)),
        seats=seats,
        seat_inverses=tuple(map(_inverse, seats)),
        steps=steps,
        margins=margins,
    )
    return True


def _with_walked_axis(problem: Problem) -> tuple[Problem, int]:
    """Threads walk the window's slowest axis, unless its rows are too short to load well: then the axis outside it."""
    shape, axes = problem.shape, problem.window.axes
    slowest = axes[0] if axes else len(shape) - 1
    row = math.prod(shape[slowest + 1 :])
    if row >= _SHORTEST_ROW or (len(axes) > 1 and row * shape[slowest] > _GROUP):
        return problem, slowest
    if slowest > 0 or len(shape) == MOST_DIMS:
        return problem, max(slowest - 1, 0)
    window = replace(problem.window, axes=tuple(axis + 1 for axis in axes))
    return replace(problem.with_views(lambda view: view.unsqueeze(0)), window=window), 0


def hold(plan: Plan, problem: Problem, walked: int) -> Holding:
    window, length, is_backward = problem.window, problem.shape[walked], problem.is_backward
    halo = window.size - 1 if walked in window.axes else 0
    exchanges = sum(axis != walked for axis in window.axes)
    slides_along_lanes = problem.x.ndim - 1 in window.axes

    values = _VALUES * 4 // plan.real.itemsize
    # Wide vectors leave room for few rows, of which the halo would be too large a share.
    widest = values // min(2 * halo or 1, length) or 1
    if exchanges == 1 and halo > 2 and not (slides_along_lanes or is_backward):
        # Channels-last planes: the group's slice of channels needs whole sectors, and narrows as the halo grows.
        values, widest = 2 * values, 4 if halo > 4 or problem.x.itemsize == 2 else 2
    vec = widest_vector(problem.views, min(widest, most_lanes([problem.x, problem.out])))
    rows = min(values // vec, _VALUES) if length > 1 else 1
    if not exchanges and 0 < halo <= 4 and (is_backward or problem.x.itemsize == 2):
        rows += rows // 2
    if halo:
        rows = 2 * ceil_div(length, 2 * ceil_div(length, rows))

    # Small groups overlap one another's phases best. Large ones lose less to margins and to part-used sectors.
    has_short_lines = exchanges == 1 and slides_along_lanes and WARP <= problem.shape[-1] <= 2 * WARP * vec
    is_small = has_short_lines or (is_backward and not exchanges)
    threads = min(_GROUP * 2 if exchanges > 1 else _GROUP // 2 if is_small else _GROUP, plan.target.max_threads)
    room = min(plan.target.shared_bytes, _STATIC_SHARED_BYTES) // plan.real.itemsize
    while exchanges and (rows + halo * is_backward) * vec * threads > room:
        threads //= 2
    if plan.real.itemsize > 4:
        return Holding(vec, rows, threads)
    return Holding(vec, rows, threads, _registers(problem, vec, rows + halo, halo, exchanges))


def _registers(problem: Problem, vec: int, rows: int, halo: int, exchanges: int) -> int:
    """The loaded values, and enough on top that nothing spills."""
    size, extras = problem.window.size, (problem.formula.quarters == ANY_BETA) + (problem.scale is not None)
    if problem.is_backward:
        loads = 2 * rows + halo
        return loads * vec + 5 * loads // 8 + 24 + max(size, 5) + 8 * extras
    needed = max(rows * vec + 20 + exchanges * max(size, 8), 80 if rows * vec > 32 else 0) + 8 * extras
    # A plain walk in float32 fills the memory system with half the threads, and more of them only slow it.
    return needed if exchanges or problem.x.itemsize == 2 else max(needed, 64)


def arrange(
    extents: Sequence[int], halos: Sequence[tuple[int, int]], threads: int, thread_bytes: int
) -> list[Side] | None:
    """The box that covers the array in the fewest groups, with a charge for cutting the fastest axis short."""

    def boxes(axis: int, room: int) -> Iterator[list[Side]]:
        if axis == 0 and halos[0] == (0, 0):
            # Batches of any size get the same box, and so the same compiled kernel.
            yield [Side(ceil_div(extents[0], room), room, room)]
            return
        limits = [room, *(1 << shift for shift in reversed(range(room.bit_length())))]
        for side in dict.fromkeys(_side(extents[axis], halos[axis], limit) for limit in limits):
            if side is not None:
                yield from ([*outer, side] for outer in (boxes(axis - 1, room // side.seats) if axis else [[]]))

    def cost(box: list[Side]) -> float:
        groups = math.prod(side.tiles for side in box[1:]) / box[0].step
        return groups * (1 + (box[-1].tiles > 1) * _SECTOR_BYTES / (box[-1].step * thread_bytes))

    return min(boxes(len(extents) - 1, threads), key=cost, default=None)


def _side(extent: int, halo: tuple[int, int], most_seats: int) -> Side | None:
    if extent <= most_seats:
        return Side(1, extent, extent)
    if most_seats <= sum(halo):
        return None
    tiles = ceil_div(extent, most_seats - sum(halo))
    step = ceil_div(extent, tiles)
    return Side(tiles, step + sum(halo), step, halo[0])


def _resident(threads: int, registers: int) -> int:
    """How many groups fit on a multiprocessor. Each of its four schedulers has its own registers, for whole warps."""
    warps = 4 * (_SCHEDULER_REGISTERS // (WARP * 8 * ceil_div(registers, 8)))
    return max(min(warps * WARP // threads, _MOST_RESIDENT), 1)


def _inverse(divisor: int) -> int:
    """A shift and a multiplier in one word: `n * multiplier >> shift` is `n // divisor` for all n below 2**31."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | ceil_div(1 << shift, divisor)


def _sweep(plan: Plan, problem: Problem, each: Pass) -> None:
    run, runs = min(_LONGEST_RUN, each.window.size + 1), list(problem.shape)
    length = runs[each.axis]
    runs[each.axis] = ceil_div(length, run)
    threads = min(_GROUP, plan.target.max_threads)
    plan.launch(
        SWEEP,
        Grid(ceil_div(math.prod(runs), threads), threads),
        {
            "STAGE": each.stage,
            "SQUARES": each.squares,
            "KEEPS_SCALE": each.stage == RESULT and each.extra is not None,
            "QUARTERS": problem.formula.quarters,
            "AXES": len(runs),
            "AXIS": each.axis,
            "RUN": run,
        },
        **with_strides(each.named),
        **problem.formula.scalars,
        runs=tuple(runs),
        length=length,
        before=each.window.before,
        after=each.window.after,
    )
