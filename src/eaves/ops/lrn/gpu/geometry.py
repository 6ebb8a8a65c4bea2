"""The geometry of `tiles` and `slide`: the strip that a thread holds, and the tile that a block's threads cover."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from eaves.ops.lrn.problem import ANY_BETA, Problem
from eaves.runtime.gpu.geometry import WARP, most_lanes, resident_blocks, static_shared_bytes, widest_vector
from eaves.runtime.gpu.source import MOST_DIMS
from eaves.runtime.plan import Plan, Target
from eaves.runtime.view import ceil_div

BLOCK_THREADS = 256

_SECTOR_BYTES = 32
_VALUES = 16
"""How many float32 results a thread makes, as a rule."""
_SLIDING_REGISTERS = 30
"""A sliding thread needs these for its addresses and bounds."""
_SHORTEST_REGROUPED = 10
"""Under a shorter window, regrouping saves no more than its barriers cost."""
_MOST_STEPS = 1 << 20
"""A sliding thread counts its rows in 32 bits."""
_MOST_BLOCKS = 16
"""More blocks on a multiprocessor than this gain nothing, and only cap the registers."""


class Strip(NamedTuple):
    """A thread writes `rows` vectors of `vec` elements, one after another along `axis`."""

    axis: int
    vec: int
    rows: int
    most_threads: int
    """In one block."""
    registers: int = 255
    """What a thread needs so as not to spill."""
    slides: bool = False
    """Whether the thread goes on to further rows, as in slide.cl."""
    regroups: bool = False
    """Whether each `rows` neighbours along the window's other axis swap their values, as in window_sums.cl."""


class Halo(NamedTuple):
    """How many threads at each end of a tile's axis only supply their neighbours."""

    before: int = 0
    after: int = 0
    grain: int = 1
    """All the threads along the axis come to a multiple of this."""


class TileAxis(NamedTuple):
    """How blocks cover one axis of the array."""

    tiles: int
    threads: int
    """A block's threads along this axis, with its halo."""
    step: int
    """The distance between neighbouring tiles, in threads."""
    halo: int = 0
    """The threads before the first that writes."""


def choose_strip(plan: Plan, problem: Problem, axis: int) -> Strip:
    """The strip along `axis`. The rules come from timings on an H100."""
    window, length, is_backward = problem.window, problem.shape[axis], problem.is_backward
    if axis in window.axes and _slides(problem) and (axis > 0 or problem.x.ndim < MOST_DIMS):
        return _sliding_strip(plan, problem, axis)
    halo = window.size - 1 if axis in window.axes else 0
    exchanges = sum(other != axis for other in window.axes)
    slides_along_lanes = problem.x.ndim - 1 in window.axes

    values = _VALUES * 4 // plan.real.itemsize
    # Wide vectors leave room for few rows, of which the halo would be too large a share.
    widest = values // min(2 * halo or 1, length) or 1
    if exchanges == 1 and halo > 2 and not (slides_along_lanes or is_backward):
        # On channels-last planes, a block's slice of channels needs whole sectors, and narrows as the halo grows.
        values, widest = 2 * values, 4 if halo > 4 or problem.x.itemsize == 2 else 2
    vec = widest_vector(problem.views, min(widest, most_lanes([problem.x, problem.out])))
    rows = min(values // vec, _VALUES) if length > 1 else 1
    if not exchanges and 0 < halo <= 4 and (is_backward or problem.x.itemsize == 2):
        rows += rows // 2
    if halo:
        rows = 2 * ceil_div(length, 2 * ceil_div(length, rows))

    # Small blocks overlap one another's phases best. Large ones lose less to halos and to part-used sectors.
    has_short_lines = exchanges == 1 and slides_along_lanes and WARP <= problem.shape[-1] <= 2 * WARP * vec
    is_small = has_short_lines or (is_backward and not exchanges)
    threads = BLOCK_THREADS * 2 if exchanges > 1 else BLOCK_THREADS // 2 if is_small else BLOCK_THREADS
    threads = min(threads, plan.target.max_threads)
    while exchanges and (rows + halo * is_backward) * vec * threads > _shared_reals(plan):
        threads //= 2
    if plan.real.itemsize > 4:
        return Strip(axis, vec, rows, threads)
    return Strip(axis, vec, rows, threads, _registers(problem, vec, rows + halo, halo, exchanges))


def _slides(problem: Problem) -> bool:
    """Whether a short strip's halo would be too large. On channels-last planes, its block's takes a good part too."""
    window, is_half = problem.window, problem.x.itemsize == 2
    if not window.is_small or len(window.axes) != 2 or problem.x.ndim - 1 in window.axes:
        return not window.is_small
    if problem.is_backward:
        return is_half or window.size > 5
    return is_half and widest_vector(problem.views) == 1


def _sliding_strip(plan: Plan, problem: Problem, axis: int) -> Strip:
    window, words, is_backward = problem.window, plan.real.itemsize // 4, problem.is_backward
    # A thread keeps this many values in the queues of slide.cl, and needs this many more for each row of a step.
    kept, new = (7 * window.size // 2 - 3, 5) if is_backward else (3 * window.size // 2 - 1, 3)
    has_planes = len(window.axes) > 1
    # Only NVIDIA's devices regroup, since PoCL 3 miscompiles it in backward.
    regroups = has_planes and window.size >= _SHORTEST_REGROUPED and plan.target.arch > 0
    most = 1 if regroups else next(vec for vec in (4, 2, 1) if vec == 1 or vec * kept * words <= 64)
    vec = widest_vector(problem.views, min(most, most_lanes([problem.x, problem.out])))
    rows = max((4 if is_backward and has_planes and not regroups else 8) // vec, 2)
    registers = min((kept + new * rows) * vec * words + _SLIDING_REGISTERS + regroups * window.size // 2, 255)
    is_channels_last = has_planes and problem.x.ndim - 1 not in window.axes
    if is_channels_last and vec * problem.x.itemsize < 8:
        # A block needs whole sectors of channels at each of its pixels, and in backward twice the halo.
        threads = BLOCK_THREADS * (4 if is_backward or regroups else 2)
    else:
        has_long_rows = has_planes and problem.shape[-1] > BLOCK_THREADS // 2
        threads = BLOCK_THREADS if is_channels_last or has_long_rows else BLOCK_THREADS // 2
    threads = min(threads, _resident_threads(plan.target, registers), plan.target.max_threads)
    threads = min(threads, (_shared_reals(plan) // (rows * vec * WARP) - regroups) * WARP)
    return Strip(axis, vec, rows, threads, registers, slides=True, regroups=regroups)


def _shared_reals(plan: Plan) -> int:
    return static_shared_bytes(plan.target) // plan.real.itemsize


def _registers(problem: Problem, vec: int, rows: int, halo: int, exchanges: int) -> int:
    """The loaded values, and enough on top that nothing spills."""
    size, extras = problem.window.size, (problem.formula.quarters == ANY_BETA) + (problem.scale is not None)
    if problem.is_backward:
        loads = 2 * rows + halo
        return loads * vec + 5 * loads // 8 + 24 + max(size, 5) + 8 * extras
    needed = max(rows * vec + 20 + exchanges * max(size, 8), 80 if rows * vec > 32 else 0) + 8 * extras
    # Without exchanges, half the threads already fill the memory system in float32, and more of them only slow it.
    return needed if exchanges or problem.x.itemsize == 2 else max(needed, 64)


def min_blocks(target: Target, threads: int, registers: int) -> int:
    """How many blocks fit on a multiprocessor."""
    return max(min(_resident_threads(target, registers) // threads, resident_blocks(target, threads), _MOST_BLOCKS), 1)


def _resident_threads(target: Target, registers: int) -> int:
    """Each of a multiprocessor's four schedulers has its own registers, for whole warps."""
    # The estimates are tight for Hopper's code. Other architectures have other instructions, and get one step more.
    registers = min(registers + (0 if target.arch == 90 else 8), 255)
    return 4 * WARP * (target.sm_registers // 4 // (WARP * 8 * ceil_div(registers, 8)))


def tile_axes(problem: Problem, strip: Strip, target: Target) -> list[TileAxis] | None:
    """How blocks cover each axis, or None if a block is too small for the window's halo."""
    window = problem.window
    per_thread = [1] * (problem.x.ndim - 1) + [strip.vec]
    per_thread[strip.axis] = strip.rows
    before, after = (window.size - 1,) * 2 if problem.is_backward else (window.before, window.after)
    grain, exchanged = strip.rows if strip.regroups else 1, {*window.axes} - {strip.axis}
    halos = [
        Halo(ceil_div(before, count), ceil_div(after, count), grain) if axis in exchanged else Halo()
        for axis, count in enumerate(per_thread)
    ]
    extents = list(map(ceil_div, problem.shape, per_thread))
    if strip.slides:
        steps, extents[strip.axis] = extents[strip.axis], 1
    axes = _best_tile(extents, halos, strip.most_threads, strip.vec * problem.out.itemsize)
    if axes and strip.slides:
        # Strips are cut only to fill the device, and stay several windows long.
        wanted = ceil_div(2 * target.units * target.sm_threads, math.prod(extents))
        step = min(max(ceil_div(steps, wanted), ceil_div(8 * window.size, strip.rows)), steps, _MOST_STEPS)
        axes[strip.axis] = TileAxis(ceil_div(steps, step), 1, step)
    if axes and strip.axis not in window.axes:
        # Threads take such rows in turn, so the kernel counts this step in rows.
        axes[strip.axis] = axes[strip.axis]._replace(step=axes[strip.axis].threads * strip.rows)
    return axes


def _best_tile(extents: Sequence[int], halos: Sequence[Halo], threads: int, thread_bytes: int) -> list[TileAxis] | None:
    """The tile that covers the array in the fewest blocks, with a charge for cutting the fastest axis short."""

    def candidates(axis: int, room: int) -> Iterator[list[TileAxis]]:
        """Ways to cover the axes up to this one with `room` threads."""
        if axis == 0 and halos[0] == Halo():
            # Batches of any size get the same tile, and so the same compiled kernel.
            yield [TileAxis(ceil_div(extents[0], room), room, room)]
            return
        limits = [room, *(1 << shift for shift in reversed(range(room.bit_length())))]
        for cover, _ in groupby(_cover(extents[axis], halos[axis], limit) for limit in limits):
            if cover is not None:
                yield from (
                    [*outer, cover] for outer in (candidates(axis - 1, room // cover.threads) if axis else [[]])
                )

    def cost(tile: list[TileAxis]) -> float:
        slowest, fastest = tile[0], tile[-1]
        blocks = math.prod(axis.tiles for axis in tile[1:]) / slowest.step
        return blocks * (1 + (fastest.tiles > 1) * _SECTOR_BYTES / (fastest.step * thread_bytes))

    return min(candidates(len(extents) - 1, threads), key=cost, default=None)


def _cover(extent: int, halo: Halo, most_threads: int) -> TileAxis | None:
    """The fewest tiles of equal size along one axis. A single tile needs no halo."""
    most_threads, spare = most_threads // halo.grain * halo.grain, halo.before + halo.after
    if extent <= most_threads:
        return TileAxis(1, ceil_div(extent, halo.grain) * halo.grain, extent)
    if most_threads <= spare:
        return None
    tiles = ceil_div(extent, most_threads - spare)
    step = ceil_div(extent, tiles)
    return TileAxis(tiles, ceil_div(step + spare, halo.grain) * halo.grain, step, halo.before)
