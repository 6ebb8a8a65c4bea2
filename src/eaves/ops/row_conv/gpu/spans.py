"""The geometry of spans.cl, whose teams each stage one channel's times in shared memory."""

from eaves.ops.row_conv.gpu.arguments import Rows, Tiling, flags, inputs, sequence_arguments
from eaves.ops.row_conv.problem import Problem, runs_along_time
from eaves.runtime.dtypes import float32
from eaves.runtime.gpu.geometry import WARP, kernel_beside, resident_blocks
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

SPANS, SPANS_BACKWARD = (kernel_beside(__file__, name) for name in ("spans", "spans_backward"))

_STEPS = (3, 5, 9, 13, 17, 25)
"""The times that a thread may take. Their spans are a little longer than a power of two, or than 1.5 times one."""
_FEW_TAPS = 8
"""Such filters have along_time.cl for short sequences, so they are compiled for the two longest steps alone."""
_FEW_CHANNELS = 8
_TEAM_BYTES = 7 << 10
"""The shared memory of one team, for a short filter in float32."""


def fills_spans(problem: Problem) -> bool:
    """Whether the sequences are long enough to keep most of a round busy."""
    return problem.sequences.mean_length >= (384 if problem.context <= _FEW_TAPS else 192)


def interleaves(plan: Plan, problem: Problem) -> bool:
    """Whether x holds a few channels fastest, and one block has room for a team for each."""
    most = min(_FEW_CHANNELS, plan.target.max_threads // WARP, min(plan.target.shared_bytes, 48 << 10) // _TEAM_BYTES)
    return 1 < problem.width <= most and problem.is_short and plan.real == float32 and not runs_along_time(problem.x)


def convolve(
    plan: Plan,
    problem: Problem,
    rows: Rows,
    accumulate: float,
    *,
    out: View | None,
    dstate: View | None = None,
    dy: View | None = None,
) -> None:
    tile_rows = _tile_rows(plan, problem, rows.size, 4, rows.size)
    constants = {"STEP": _step(problem), "TAPS": 8, "REACH": WARP if problem.is_short else 4 * WARP}
    constants |= {"GIVES_DZ": dy is not None, "GIVES_DSTATE": dstate is not None}
    constants |= _layout(plan, problem, dy, out)
    # Before Hopper, 64 registers would spill.
    registers = (
        (102 if accumulate or dy or dstate else 72 if 0 < plan.target.arch < 90 else 64) * plan.real.itemsize // 4
    )
    if _step(problem) > 17:
        registers += 56 if plan.target.arch == 70 else 16  # A V100 needs more for the longest step.
    plan.launch(
        SPANS,
        _grid(plan, problem, ceil_div(rows.size, tile_rows), registers),
        flags(problem, accumulate) | constants,
        **inputs(problem, dy=dy, out=out, dstate=dstate),
        tiling=Tiling(rows.start, rows.stop, tile_rows, problem.width, _channels(plan, problem)),
        context=problem.context,
        lookback=problem.lookback,
        accumulate=accumulate,
    )


def sum_products(
    plan: Plan, problem: Problem, dz: View, rows: Rows, *, earlier: View | None, scratch_share: float
) -> View:
    """Returns the partial sums for dweight and dbias. They go on from the `earlier` ones."""
    taps, stack = problem.stack_taps, ceil_div(problem.context, problem.stack_taps)
    most_tiles = (
        earlier.shape[0] if earlier else problem.most_tiles(scratch_share, stack * (taps + 1) * plan.real.itemsize)
    )
    tile_rows = _tile_rows(plan, problem, rows.size, 16, most_tiles)
    tiles = ceil_div(rows.size, tile_rows)
    partials = earlier or plan.empty((tiles, stack, taps + 1, problem.width), plan.real)
    plan.launch(
        SPANS_BACKWARD,
        _grid(plan, problem, tiles * stack, 255 if plan.real.itemsize > 4 else 102 if _step(problem) <= 17 else 128),
        flags(problem, 0.0) | {"STEP": _step(problem), "TAPS": taps} | _layout(plan, problem, dz),
        **sequence_arguments(problem.sequences, x=problem.x, dy=dz, state=problem.state),
        partials=partials,
        levels=problem.levels,
        tiling=Tiling(rows.start, rows.stop, tile_rows, problem.width, _channels(plan, problem), stack),
        lookback=problem.lookback,
        resumes=earlier is not None,
    )
    return partials


def _channels(plan: Plan, problem: Problem) -> int:
    """How many a block takes."""
    return problem.width if interleaves(plan, problem) else 1


def _layout(plan: Plan, problem: Problem, *others: View | None) -> dict[str, int]:
    channels = _channels(plan, problem)
    return {"CHANNELS": channels, "DENSE": all(view.strides[1] == channels for view in (problem.x, *others) if view)}


def _grid(plan: Plan, problem: Problem, teams_per_channel: int, registers: int) -> Grid:
    threads = WARP * _channels(plan, problem)
    min_blocks = resident_blocks(plan.target, threads, registers=registers)
    return Grid(teams_per_channel * problem.width * WARP // threads, threads, min_blocks=min_blocks)


def _step(problem: Problem) -> int:
    """The cheapest step for a sequence of the mean length. A round costs as much as four more times for each thread."""
    steps = _STEPS[-2:] if problem.context <= _FEW_TAPS else _STEPS
    return min(steps, key=lambda step: ceil_div(problem.sequences.mean_length, WARP * step) * (step + 4))


def _tile_rows(plan: Plan, problem: Problem, rows: int, rounds: int, most_tiles: int) -> int:
    """Tiles have fewer rounds where that is needed to fill the device. They avoid cutting short sequences."""
    length, span = problem.sequences.mean_length, WARP * _step(problem)
    rounds = min(rounds, rows * problem.width // (min(span, length) * 64 * plan.target.units)) or 1
    wanted = max(rounds * min(span, length), ceil_div(rows, most_tiles))
    grain = length if length <= 2 * wanted else span
    return ceil_div(wanted, grain) * grain
