"""The geometry of the GPU kernels for short filters over arrays that hold time fastest. See along_time.cl."""

from eaves.ops.row_conv.gpu_arguments import GROUP, flags, inputs
from eaves.ops.row_conv.gpu_spans import fills_spans
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Targets
from eaves.runtime.gpu.geometry import WARP, kernel_beside, widest_vector
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

ALONG_TIME, ALONG_TIME_BACKWARD = (kernel_beside(__file__, name) for name in ("along_time", "along_time_backward"))


def is_faster(problem: Problem, out: View) -> bool:
    """Than spans.cl. Each thread reads its whole halo, which pays only if that is a few vectors."""
    return _outdoes_spans(problem, 8 if _vector(problem, out) > 1 else 0)


def is_faster_backward(problem: Problem, dy: View, dx: View | None) -> bool:
    """One pass for all the gradients is worth a longer halo, the more so where SiLU would need slabs."""
    vec = _vector(problem, dy, dx)
    if problem.silu:
        return _outdoes_spans(problem, problem.context if vec > 1 else 20)
    return _outdoes_spans(problem, min(2 * vec * problem.x.itemsize, 24))


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    grid, constants, sizes = _geometry(plan, problem, False, out)
    constants |= flags(problem, accumulate)
    plan.launch(ALONG_TIME, grid, constants, **inputs(problem, out=out), **sizes, accumulate=accumulate)


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    grid, constants, sizes = _geometry(plan, problem, True, dy, targets.dx)
    shape = (sizes["tiles"], 1, problem.context + 1, problem.width)
    partials = plan.empty(shape, plan.real) if targets.wants_sums else None
    plan.launch(
        ALONG_TIME_BACKWARD,
        grid,
        constants | flags(problem, accumulate, targets),
        **inputs(problem, dy=dy, dx=targets.dx, dstate=targets.dstate),
        **sizes,
        partials=partials,
        accumulate=accumulate,
    )
    return partials


def _outdoes_spans(problem: Problem, most_taps: int) -> bool:
    return problem.is_short and (problem.context <= most_taps or not fills_spans(problem))


def _vector(problem: Problem, *others: View | None) -> int:
    return widest_vector([view.permute((0, 2, 1)) for view in (problem.x, *others) if view])


def _geometry(
    plan: Plan, problem: Problem, is_backward: bool, *others: View | None
) -> tuple[Grid, dict[str, int], dict[str, int]]:
    vec = _vector(problem, *others)
    step, items, runs, resident = _choose_runs(problem.context, vec, is_backward)
    rows, group = problem.sequences.rows, min(GROUP, plan.target.max_threads)
    if not plan.target.arch:
        group, items = min(group, WARP), 1  # Without shuffles, each sum of each thread goes through local memory.
    team = WARP if problem.sequences.mean_length >= WARP * step // 2 else 4
    # Shorter tiles where that is needed to fill the device.
    runs = max(min(runs, problem.x.size // (step * 1024 * plan.target.units)), 1)
    if is_backward:
        most_tiles = problem.most_tiles(SCRATCH_SHARE, (problem.context + 1) * plan.real.itemsize)
        runs = max(runs, ceil_div(rows, most_tiles * team * step), 4)
    tiles = ceil_div(rows, team * step * runs)
    grid = Grid(ceil_div(tiles * problem.width * team, group), group, resident=resident)
    constants = {"VEC": vec, "STEP": step, "ITEMS": items, "TEAM": team}
    constants |= {"TAPS": problem.context, "LOOKBACK": problem.lookback}
    return grid, constants, {"rows": rows, "width": problem.width, "tiles": tiles, "tile_rows": team * step * runs}


def _choose_runs(taps: int, vec: int, is_backward: bool) -> tuple[int, int, int, int]:
    """The times in a run, the runs in a round, the runs in a tile for each thread, and the resident groups."""
    step = max(vec, 4 if taps <= 8 else 8)
    return step, 2 if taps <= 8 else 1, 32 if is_backward else 16, 4 if taps <= 8 else 2
