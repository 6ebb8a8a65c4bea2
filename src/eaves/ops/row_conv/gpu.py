"""Which GPU kernels serve a problem, and in what geometry."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from eaves.ops.row_conv.problem import Problem, Sequences, Targets, runs_along_time
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import float32
from eaves.runtime.plan import Argument, GpuKernel, Grid, Plan
from eaves.runtime.view import View, ceil_div


def _kernel(name: str) -> GpuKernel:
    return GpuKernel(Path(__file__).with_name(f"{name.removesuffix('_backward')}.cl"), name)


SLIDE, SLIDE_BACKWARD, BLOCKS = map(_kernel, ("slide", "slide_backward", "blocks"))
ALONG_TIME, ALONG_TIME_BACKWARD = map(_kernel, ("along_time", "along_time_backward"))
SUM_PARTIALS, LAST_ROWS = map(_kernel, ("sum_partials", "last_rows"))
NO_BOUNDS, LENGTHS, STARTS = range(3)
IDENTITY, ACTIVATE, SLOPE = range(3)

_GROUP = 128
_WARP = 32
_REGISTERS = 65536
"""Of one multiprocessor."""
_WALKING_REGISTERS = 56
"""What a thread needs for addresses and for finding its way through the sequences."""
_LONGEST_TILE = 8192
_LONGEST_RUN = 256
"""Of terms that are added one after another."""


class Column(NamedTuple):
    """What a thread of the sliding kernels takes: `vec` channels, `rows` at a time."""

    vec: int
    rows: int
    resident: int
    """Groups on one multiprocessor."""
    tile: int = _LONGEST_TILE
    """The most rows that it reads."""


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    along_time = _goes_along_time(problem)
    problem = _prepared(plan, problem, along_time)
    staged = _turned(plan, out, along_time, is_read=accumulate != 0)
    if along_time:
        _along_time(plan, problem, staged, accumulate)
    elif _slides(plan, problem):
        _slide(plan, problem, staged, accumulate)
    else:
        _blocks(plan, problem, range(problem.sequences.rows), accumulate, out=staged)
    if staged is not out:
        copy(plan, out, staged)


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> None:
    along_time = _goes_along_time(problem)
    problem, dy = _prepared(plan, problem, along_time), _turned(plan, dy, along_time)
    staged = targets._replace(dx=targets.dx and _turned(plan, targets.dx, along_time, is_read=accumulate != 0))
    solve = _along_time_backward if along_time else _short_backward if _is_short(problem) else _long_backward
    if partials := solve(plan, problem, dy, staged, accumulate):
        _sum_partials(plan, problem, partials, targets, accumulate)
    if targets.dx and staged.dx and staged.dx is not targets.dx:
        copy(plan, targets.dx, staged.dx)


def last_rows(plan: Plan, sequences: Sequences, x: View, state: View | None, kept: View) -> None:
    arguments = _arguments(sequences, x=x, state=state)
    plan.launch(LAST_ROWS, _grid(plan, kept.size), kept=kept, depth=kept.shape[1], width=kept.shape[2], **arguments)


def _is_short(problem: Problem) -> bool:
    """Whether a thread has the registers for all the gradients at once."""
    return not problem.is_long and problem.context <= 32


def _slides(plan: Plan, problem: Problem) -> bool:
    """Whether it has them for the filter alone. Only NVIDIA's threads are known to have 255."""
    return _is_short(problem) or (not problem.is_long and plan.target.arch > 0 and plan.real == float32)


def _goes_along_time(problem: Problem) -> bool:
    return runs_along_time(problem.x) and _is_short(problem) and problem.x.size > 0


def _turned(plan: Plan, view: View, along_time: bool, *, is_read: bool = True) -> View:
    """The view, or a copy if neighbouring threads would otherwise step across its slow axis."""
    if not runs_along_time(view.permute((0, 2, 1)) if along_time else view):
        return view
    order = (0, 2, 1) if along_time else (0, 1, 2)
    turned = copy_of(plan, view, order) if is_read else plan.empty(view.shape, view.dtype, order)
    return turned if view.strides[0] or view.shape[0] > 1 else turned.select(0, 0).unsqueeze(0)


def _prepared(plan: Plan, problem: Problem, along_time: bool) -> Problem:
    """Long filters read their weights again and again, so those too must lie side by side."""
    weight = problem.weight
    if not _is_short(problem) and runs_along_time(weight):
        weight = copy_of(plan, weight, (0, 1))
    return replace(problem, x=_turned(plan, problem.x, along_time), weight=weight)


def _column(plan: Plan, taps: int, held: int, views: list[View | None], *, has_sums: bool, has_extras: bool) -> Column:
    """For a thread that holds `held` reals for every tap of every channel. A state or a blend is an extra."""
    given = [view for view in views if view]
    widest, itemsize, per_channel = _widest(given), given[0].itemsize, taps * held * plan.real.itemsize // 4
    vec = 4 if widest >= 4 and per_channel <= 20 else 2 if widest >= 2 and per_channel <= 80 else 1
    # A filter with hardly any halo and no sums streams best in small tiles that follow one another.
    streams = taps <= 6 and not has_sums
    vec = min(vec, 8 // itemsize) if streams else vec
    rows = 8 if vec * itemsize >= 8 and not streams else 16
    in_flight = rows * max(vec * itemsize // 4, 1) * (2 if held > 2 else 1)
    registers = vec * per_channel + in_flight + _WALKING_REGISTERS + has_extras * (rows * vec + 8)
    return Column(vec, rows, max(_REGISTERS // (_GROUP * registers), 2), 32 if streams else _LONGEST_TILE)


def _widest(views: list[View]) -> int:
    most = 16 // max(view.itemsize for view in views)
    return next(n for n in (8, 4, 2, 1) if n <= most and all(view.has_vectors(n) for view in views))


def _tile_rows(plan: Plan, problem: Problem, column: Column, rows: int, threads: int, halo: int, most: int) -> int:
    """For at most `most` tiles of `threads` threads, which read `halo` rows beyond their own. They fill whole waves."""
    slots = plan.target.units * column.resident * _GROUP
    waves = ceil_div(ceil_div(rows, _LONGEST_TILE) * threads, slots)
    tile_rows = min(ceil_div(rows, max(slots * waves // threads, 1)), column.tile - halo)
    tile_rows, length = max(tile_rows, ceil_div(rows, most), 1), problem.sequences.mean_length
    if length < column.rows:  # As in decoding: each sequence costs a block, and none needs a halo.
        return ceil_div(tile_rows, length) * length
    return ceil_div(max(tile_rows, halo) + halo, column.rows) * column.rows - halo


def _slide(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    views, has_extras = [problem.x, problem.state, out], bool(problem.state or accumulate)
    column = _column(plan, problem.context, 2, views, has_sums=False, has_extras=has_extras)
    rows, across = problem.sequences.rows, problem.width // column.vec
    tile_rows = _tile_rows(plan, problem, column, rows, across, problem.context - 1, rows)
    plan.launch(
        SLIDE,
        _grid(plan, ceil_div(rows, tile_rows) * across, column.resident),
        _flags(problem, accumulate) | {"VEC": column.vec, "ROWS": column.rows, "TAPS": problem.context},
        **_inputs(problem, out=out),
        tiling=(0, rows, tile_rows, problem.width, across, 1),
        lookback=problem.lookback,
        accumulate=accumulate,
    )


def _fuses(problem: Problem) -> bool:
    """Whether one pass for all the gradients pays for its registers."""
    return problem.silu or problem.context <= 20 or problem.x.itemsize == 4


def _short_backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    rows = range(problem.sequences.rows)
    if targets.wants_rows and targets.wants_sums and not _fuses(problem):
        _slide_backward(plan, problem, dy, targets._replace(dweight=None, dbias=None), rows, accumulate)
        targets = targets._replace(dx=None, dstate=None)
    return _slide_backward(plan, problem, dy, targets, rows, accumulate)


def _long_backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    """With SiLU, the gradient before it goes through scratch space, a slab of rows at a time."""
    rows, width = problem.sequences.rows, problem.width
    slab = max(rows, 1)
    if problem.silu:
        slab = min(slab, max(problem.scratch_bytes(0.04) // (width * plan.real.itemsize), problem.context))
        scratch = plan.empty((min(slab + problem.context - 1, max(rows, 1)), width), plan.real)
    linear, sums, partials = replace(problem, silu=False), targets._replace(dx=None, dstate=None), None
    for start in range(0, max(rows, 1), slab):
        own, dz = range(start, min(start + slab, rows)), dy
        if problem.silu:
            needed = range(max(start - problem.lookahead, 0), min(own.stop + problem.lookback, rows))
            needed = needed if targets.wants_rows else own
            pitch = 0 if problem.sequences.starts else problem.sequences.time * width
            dz = scratch.narrow(0, -needed.start, rows).with_axes(dy.shape, (pitch, width, 1))
            _blocks(plan, problem, needed, 0.0, out=dz, dy=dy)
        if targets.wants_rows and _slides(plan, problem) and not problem.silu:
            _slide_backward(plan, problem, dz, targets._replace(dweight=None, dbias=None), own, accumulate)
        elif targets.wants_rows:
            _blocks(plan, problem.mirrored(dz), own, accumulate, out=targets.dx, head=targets.dstate)
        if targets.wants_sums:
            partials = _slide_backward(plan, linear, dz, sums, own, 0.0, partials, 0.04 if problem.silu else 0.08)
    return partials


def _stack_taps(context: int) -> int:
    """How many taps of a long filter one thread sums."""
    return min((32, 28, 24, 20), key=lambda taps: ceil_div(context, taps) * (taps + 2))


def _slide_backward(
    plan: Plan,
    problem: Problem,
    dy: View,
    targets: Targets,
    rows: range,
    accumulate: float,
    earlier: View | None = None,
    scratch_share: float = 0.08,
) -> View | None:
    """Returns the partial sums, if any are wanted. They go on from the `earlier` ones."""
    is_stacked = targets.wants_sums and not _is_short(problem)
    taps = _stack_taps(problem.context) if is_stacked else problem.context
    stack, width = ceil_div(problem.context, taps), problem.width
    reads_x = targets.wants_sums or problem.silu
    # The window of x, the weights' sums, the unfinished dx, and the weights.
    held = reads_x + targets.wants_sums + targets.wants_rows + (targets.wants_rows or problem.silu)
    x, state = (problem.x, problem.state) if reads_x else (None, None)
    views, has_extras = [dy, x, state, targets.dx, targets.dstate], bool(problem.state or accumulate)
    column = _column(plan, taps, held, views, has_sums=targets.wants_sums, has_extras=has_extras)
    vectors = width // column.vec
    across = min(vectors, _WARP) if is_stacked else vectors
    threads = ceil_div(vectors, across) * across * stack

    most_tiles = len(rows) or 1
    if earlier:
        most_tiles = earlier.shape[0]
    elif targets.wants_sums:
        most_tiles = problem.scratch_bytes(scratch_share) // (stack * (taps + 1) * width * plan.real.itemsize) or 1
    tile_rows = _tile_rows(plan, problem, column, len(rows), threads, taps - 1 if targets.wants_rows else 0, most_tiles)
    tiles = ceil_div(len(rows), tile_rows) or 1
    partials = earlier or (plan.empty((tiles, stack, taps + 1, width), plan.real) if targets.wants_sums else None)
    constants = {"VEC": column.vec, "ROWS": column.rows, "TAPS": taps, "STACKED": is_stacked}
    plan.launch(
        SLIDE_BACKWARD,
        _grid(plan, tiles * threads, column.resident),
        _flags(problem, accumulate, targets) | constants,
        **_inputs(problem, dy=dy, dx=targets.dx, dstate=targets.dstate),
        partials=partials,
        tiling=(rows.start, rows.stop, tile_rows, width, across, stack),
        lookback=problem.lookback,
        accumulate=accumulate,
        resumes=earlier is not None,
    )
    return partials


def _blocks(
    plan: Plan,
    problem: Problem,
    rows: range,
    accumulate: float,
    *,
    out: View | None,
    head: View | None = None,
    dy: View | None = None,
) -> None:
    block_rows, taps = (32, 16) if plan.real == float32 else (16, 8)
    across, stack = min(problem.width, _WARP), 4
    tile_rows = min(block_rows, problem.sequences.mean_length)
    bands = ceil_div(len(rows), tile_rows * stack) or 1
    run = _LONGEST_RUN // 2 if problem.context > _LONGEST_RUN else 0
    constants = {
        "ROWS": block_rows,
        "TAPS": taps,
        "RUN": run,
        "FINISH": SLOPE if dy else ACTIVATE if problem.silu else IDENTITY,
        "STATE": problem.state is not None,
        "HEAD": head is not None,
        "BLENDS": accumulate != 0,
    }
    plan.launch(
        BLOCKS,
        _grid(plan, bands * ceil_div(problem.width, across) * stack * across, 3 if run else 4),
        constants,
        **_inputs(problem, dy=dy, out=out, head=head),
        tiling=(rows.start, rows.stop, tile_rows, problem.width, across, stack),
        context=problem.context,
        lookback=problem.lookback,
        accumulate=accumulate,
    )


def _choose_runs(taps: int, vec: int, is_backward: bool) -> tuple[int, int, int, int]:
    """The times in a run, the runs in a round, the runs in a tile for each thread, and the resident groups."""
    step = max(vec, 4 if taps <= 8 else 8)
    return step, 2 if taps <= 8 else 1, 32 if is_backward else 16, 4 if taps <= 8 else 2


def _along_time_geometry(
    plan: Plan, problem: Problem, is_backward: bool, *others: View | None
) -> tuple[Grid, dict[str, int], dict[str, int]]:
    vec = _widest([view.permute((0, 2, 1)) for view in (problem.x, *others) if view])
    step, items, runs, resident = _choose_runs(problem.context, vec, is_backward)
    rows, group = problem.sequences.rows, min(_GROUP, plan.target.max_threads)
    if not plan.target.arch:
        group, items = min(group, _WARP), 1  # Without shuffles, each sum of each thread goes through local memory.
    team = _WARP if problem.sequences.mean_length >= _WARP * step // 2 else 4
    # Shorter tiles where that is needed to fill the device.
    runs = max(min(runs, problem.x.size // (step * 1024 * plan.target.units)), 1)
    if is_backward:
        most_tiles = problem.scratch_bytes(0.08) // ((problem.context + 1) * problem.width * plan.real.itemsize) or 1
        runs = max(runs, ceil_div(rows, most_tiles * team * step), 4)
    tiles = ceil_div(rows, team * step * runs)
    grid = Grid(ceil_div(tiles * problem.width * team, group), group, resident=resident)
    constants = {"VEC": vec, "STEP": step, "ITEMS": items, "TEAM": team}
    constants |= {"TAPS": problem.context, "LOOKBACK": problem.lookback}
    return grid, constants, {"rows": rows, "width": problem.width, "tiles": tiles, "tile_rows": team * step * runs}


def _along_time(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    grid, constants, sizes = _along_time_geometry(plan, problem, False, out)
    constants |= _flags(problem, accumulate)
    plan.launch(ALONG_TIME, grid, constants, **_inputs(problem, out=out), **sizes, accumulate=accumulate)


def _along_time_backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    grid, constants, sizes = _along_time_geometry(plan, problem, True, dy, targets.dx)
    shape = (sizes["tiles"], 1, problem.context + 1, problem.width)
    partials = plan.empty(shape, plan.real) if targets.wants_sums else None
    plan.launch(
        ALONG_TIME_BACKWARD,
        grid,
        constants | _flags(problem, accumulate, targets),
        **_inputs(problem, dy=dy, dx=targets.dx, dstate=targets.dstate),
        **sizes,
        partials=partials,
        accumulate=accumulate,
    )
    return partials


def _sum_partials(plan: Plan, problem: Problem, partials: View, targets: Targets, accumulate: float) -> None:
    tiles, stack, sums, width = partials.shape
    context = targets.dweight.shape[0] if targets.dweight else 0
    threads = min(256, plan.target.max_threads)
    across = _WARP if width >= _WARP else 4
    plan.launch(
        SUM_PARTIALS,
        Grid(ceil_div((context + 1) * width, across), threads, early=True),
        {"ACROSS": across},
        **_strided(dweight=targets.dweight, dbias=targets.dbias),
        partials=partials,
        tiles=tiles,
        stack=stack,
        taps=sums - 1,
        width=width,
        context=context,
        skipped=problem.skipped_taps,
        kept=problem.context if context else 0,
        accumulate=accumulate,
    )


def _grid(plan: Plan, threads: int, resident: int = 1) -> Grid:
    group = min(_GROUP, plan.target.max_threads)
    return Grid(ceil_div(threads, group), group, resident=resident)


def _flags(problem: Problem, accumulate: float, targets: Targets | None = None) -> dict[str, int]:
    flags = {"SILU": problem.silu, "STATE": problem.state is not None, "BLENDS": accumulate != 0}
    return {**flags, **({"ROW_GRADIENTS": targets.wants_rows, "SUMS": targets.wants_sums} if targets else {})}


def _inputs(problem: Problem, **more: View | None) -> dict[str, Argument]:
    views = {"x": problem.x, "state": problem.state, "weight": problem.weight, "bias": problem.bias}
    return _arguments(problem.sequences, **views, **more)


def _arguments(sequences: Sequences, **views: View | None) -> dict[str, Argument]:
    bounds = sequences.starts or sequences.lengths
    kind = STARTS if sequences.starts else LENGTHS if sequences.lengths else NO_BOUNDS
    cut = (sequences.count, sequences.time, kind, bounds.itemsize if bounds else 0)
    return {**_strided(**views), "bounds": bounds, "cut": cut}


def _strided(**views: View | None) -> dict[str, Argument]:
    """Each view, with its strides as those of an array of rows."""
    strides = {f"{name}_strides": (0, 0, 0, *(view.strides if view else ()))[-3:] for name, view in views.items()}
    return {**views, **strides}
