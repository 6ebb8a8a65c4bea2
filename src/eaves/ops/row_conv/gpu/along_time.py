"""The geometry of along_time.cl and dilated.cl: short filters over arrays that hold time fastest."""

from eaves.ops.row_conv.gpu.arguments import BLOCK_SIZE, flags, inputs
from eaves.ops.row_conv.gpu.spans import fills_spans
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Targets
from eaves.runtime.gpu.geometry import WARP, kernel_beside, resident_blocks, widest_vector
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.symbolic import gcd
from eaves.runtime.view import View, ceil_div

ALONG_TIME, ALONG_TIME_BACKWARD = (kernel_beside(__file__, name) for name in ("along_time", "along_time_backward"))
DILATED, DILATED_BACKWARD = (kernel_beside(__file__, name) for name in ("dilated", "dilated_backward"))

FEW_TAPS = 8


def is_faster(problem: Problem, out: View) -> bool:
    """Whether these kernels beat spans.cl. Each thread reads its whole halo, which pays if that is a few vectors."""
    return _outdoes_spans(problem, FEW_TAPS if _vector(problem, out) > 1 else 0)


def is_faster_backward(problem: Problem, dy: View, dx: View | None) -> bool:
    """One pass for all the gradients is worth a longer halo, the more so where an activation would need slabs."""
    vec = _vector(problem, dy, dx)
    if problem.activation:
        return _outdoes_spans(problem, problem.context if vec > 1 else 20)
    return _outdoes_spans(problem, min(2 * vec * problem.x.itemsize, 24))


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    geometry = _Geometry(plan, problem, [out], is_backward=False)
    constants = geometry.constants | flags(problem, accumulate)
    kernel = DILATED if problem.is_dilated else ALONG_TIME
    plan.launch(
        kernel, geometry.grid, constants, **inputs(problem, out=out), **geometry.arguments, accumulate=accumulate
    )


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    """Returns the partial sums, if any are wanted."""
    geometry = _Geometry(plan, problem, [dy, targets.dx], is_backward=True)
    shape = (geometry.tiles, 1, problem.context + 1, problem.width)
    partials = plan.empty(shape, plan.real) if targets.wants_sums else None
    plan.launch(
        DILATED_BACKWARD if problem.is_dilated else ALONG_TIME_BACKWARD,
        geometry.grid,
        geometry.constants | flags(problem, accumulate, targets),
        **inputs(problem, dy=dy, dx=targets.dx, dstate=targets.dstate),
        **geometry.arguments,
        partials=partials,
        accumulate=accumulate,
    )
    return partials


def _outdoes_spans(problem: Problem, most_taps: int) -> bool:
    if problem.is_dilated or problem.links:
        return True  # Those kernels know neither.
    return problem.is_short and (problem.context <= most_taps or not fills_spans(problem))


def _vector(problem: Problem, *others: View | None) -> int:
    widest = widest_vector([view.permute((0, 2, 1)) for view in (problem.x, *others) if view])
    return gcd(widest, problem.dilation) if problem.is_dilated else widest


def _dilated_items(problem: Problem, vec: int, is_backward: bool) -> int:
    """As many runs as keep 64 bytes of new data in flight, if their vectors fit in about 64 registers."""
    vectors = problem.context + is_backward * (2 * problem.context - 1 if problem.activation else 1)
    words = ceil_div(vec * problem.x.itemsize, 4)
    return next(
        items for items in (8, 4, 2, 1) if items == 1 or (items * words <= 16 and items * words * vectors <= 64)
    )


def _team(length: int, step: int, items: int) -> int:
    """The most threads whose round a sequence of this length mostly fills."""
    return next(team for team in (WARP, 8, 4) if team == 4 or 2 * length > team * step * items)


class _Geometry:
    """A team of threads takes one channel of a tile. Each thread takes `runs` runs of `step` times of it."""

    def __init__(self, plan: Plan, problem: Problem, others: list[View | None], *, is_backward: bool) -> None:
        vec, is_dense = _vector(problem, *others), all(view.strides[1] == 1 for view in (problem.x, *others) if view)
        target, rows, has_few_taps = plan.target, problem.sequences.rows, problem.context <= FEW_TAPS
        step, items = max(vec, 4 if has_few_taps else 8), 2 if has_few_taps else 1
        if problem.is_dilated:
            step, items = vec, _dilated_items(problem, vec, is_backward)
        threads = min(BLOCK_SIZE, target.max_threads)
        if not target.arch:
            # Without shuffles, each sum of each thread goes through local memory.
            threads, items = min(threads, WARP), 1
        team = _team(problem.sequences.mean_length, step, items)
        # Tiles are shorter where that is needed to fill the device.
        most_runs = (32 if is_backward else 16) * ceil_div(4, step)
        runs = max(min(most_runs, problem.x.size // (step * 1024 * target.units)), 1)
        if is_backward:
            most_tiles = problem.most_tiles(SCRATCH_SHARE, (problem.context + 1) * plan.real.itemsize)
            runs = max(runs, ceil_div(rows, most_tiles * team * step), 4)
        tile_rows = team * step * runs
        registers = 128 if has_few_taps else 255
        if problem.is_dilated and is_backward and has_few_taps:
            registers = 255 if problem.activation else 168
        min_blocks = resident_blocks(target, BLOCK_SIZE, registers=registers)

        self.tiles = ceil_div(rows, tile_rows)
        blocks = ceil_div(self.tiles * problem.width * team, threads)
        # The kernels take x and dy as `const RESTRICT`, so they must not overlap a launch that copies those.
        follows_link = problem.links is not None and plan.launches[-1].kernel == "link"
        self.grid = Grid(blocks, threads, min_blocks=min_blocks, dependent_launch=follows_link)
        self.constants: dict[str, int | str] = {
            "VEC": vec,
            "STEP": step,
            "ITEMS": items,
            "TEAM": team,
            "DENSE": is_dense,
        }
        self.constants |= {"TAPS": problem.context, "LOOKBACK": problem.lookback}
        self.arguments: dict[str, Argument] = {"rows": rows, "width": problem.width, "tiles": self.tiles}
        self.arguments["tile_rows"] = tile_rows
        self.arguments |= {"dilation": problem.dilation} if problem.is_dilated else {"links": problem.links}
