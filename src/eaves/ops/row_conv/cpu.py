"""How a problem is cut into jobs for the CPU kernels."""

from typing import Any

from eaves.ops.row_conv import cpu_kernels as kernels
from eaves.ops.row_conv.cpu_jobs import SLACK, STACK_BYTES
from eaves.ops.row_conv.problem import Problem, Sequences, Targets, runs_along_time
from eaves.runtime.dtypes import float64
from eaves.runtime.plan import CpuKernel, Plan, Tasks
from eaves.runtime.view import View, ceil_div

_CHUNKS_PER_TILE = 8
_LONGEST_DIRECT_CONTEXT = 12
"""Longer filters read each row so often that staging it pays."""
_MOST_WORKSPACES = 32
_TAPS_PER_COPY = 16
"""This many multiply-adds take about as long as moving their element."""


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    has_vectors = problem.width % plan.lanes == 0 and problem.x.strides[2] == out.strides[2] == 1
    constants = {"is_direct": has_vectors and problem.context <= _LONGEST_DIRECT_CONTEXT}
    _launch(plan, kernels.filter_rows, problem, accumulate, _Tiling(plan, problem, [1]), constants, out=out)


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> None:
    tiling = _Tiling(plan, problem, [2 if problem.silu else 1, 1])
    vectors, partials = ceil_div(problem.width, plan.lanes), None
    if targets.wants_sums:
        sums = 1 + ceil_div(problem.context, 4) * 4
        tiling.limit(problem.scratch_bytes(0.05) // (vectors * sums * plan.lanes * float64.itemsize) or 1)
        partials = plan.empty((tiling.tiles, vectors, sums, plan.lanes), float64)
    views = {"dy": dy, "dx": targets.dx, "dstate": targets.dstate, "partials": partials}
    _launch(plan, kernels.filter_gradients, problem, accumulate, tiling, {}, **views)
    if partials:
        plan.launch(
            kernels.sum_partials,
            Tasks(vectors, partials.nbytes),
            partials=partials,
            dweight=targets.dweight,
            dbias=targets.dbias,
            width=problem.width,
            skipped=problem.skipped_taps,
            kept=problem.context,
            accumulate=accumulate,
        )


def last_rows(plan: Plan, sequences: Sequences, x: View, state: View | None, kept: View) -> None:
    tasks = Tasks(kept.shape[0] * kept.shape[1], 2 * kept.nbytes)
    plan.launch(kernels.last_rows, tasks, x=x, state=state, kept=kept, **_bounds(sequences))


def choose_chunk(context: int, along_time: bool) -> tuple[int, int]:
    """The rows of a chunk, and the most vectors of channels. Each chunk reads its halo again."""
    if along_time:
        return 256, 1
    return (32 if context <= 8 else 64 if context <= 32 else 128), 16


class _Tiling:
    """For a kernel whose buffers hold a chunk with this many halos of `context - 1` rows each."""

    def __init__(self, plan: Plan, problem: Problem, halos: list[int]) -> None:
        context, self.rows = problem.context, problem.sequences.rows
        self.chunk, vectors = choose_chunk(context, runs_along_time(problem.x))
        self.sizes = tuple(n + SLACK for n in (1 + context, *(self.chunk + n * (context - 1) for n in halos)))
        self.vector_bytes = (sum(self.sizes) | 1) * plan.target.vector_bytes
        most = max(min(vectors, STACK_BYTES // self.vector_bytes), 1)
        needed = ceil_div(problem.width, plan.lanes)
        self.block = ceil_div(needed, ceil_div(needed, most)) * plan.lanes
        self.blocks = ceil_div(problem.width, self.block)
        self.tile_rows = self.chunk * _CHUNKS_PER_TILE

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.tile_rows) or 1

    def limit(self, most_tiles: int) -> None:
        self.tile_rows = max(self.tile_rows, ceil_div(self.rows, most_tiles * self.chunk) * self.chunk)


def _launch(
    plan: Plan,
    kernel: CpuKernel,
    problem: Problem,
    accumulate: float,
    tiling: _Tiling,
    constants: dict[str, Any],
    **more: View | None,
) -> None:
    views = {"x": problem.x, "weight": problem.weight.unsqueeze(0), **more}
    turnable = {name: view for name in ("x", "weight", "out", "dy", "dx") if (view := views.get(name))}
    turned = {name: view.permute((0, 2, 1)) for name, view in turnable.items() if runs_along_time(view)}
    tasks, workspace = tiling.tiles * tiling.blocks, None
    if tiling.vector_bytes > STACK_BYTES:
        tasks = min(tasks, _MOST_WORKSPACES, problem.scratch_bytes(0.04) // tiling.vector_bytes + 2)
        workspace = plan.empty((tasks, tiling.vector_bytes // plan.real.itemsize), plan.real)
    result = more.get("out") or more.get("dx")
    is_large = result is not None and plan.streams(result.nbytes)
    constants = constants | {
        "silu": problem.silu,
        "turned": tuple(turned),
        "is_deep": problem.context > kernels.RUN,
        "streams": is_large and result is not None and result.has_vectors(plan.lanes) and not accumulate,
    }
    plan.launch(
        kernel,
        Tasks(tasks, len(tiling.sizes) * problem.x.nbytes * (1 + problem.context // _TAPS_PER_COPY)),
        constants,
        **views | turned,
        **_bounds(problem.sequences),
        state=problem.state,
        bias=problem.bias and problem.bias.unsqueeze(0).unsqueeze(0),
        workspace=workspace,
        tiling=(tiling.tiles, problem.width, tiling.block),
        sizes=tiling.sizes,
        tile_rows=tiling.tile_rows,
        chunk=tiling.chunk,
        context=problem.context,
        lookback=problem.lookback,
        accumulate=accumulate or None,
    )


def _bounds(sequences: Sequences) -> dict[str, Any]:
    return {"starts": sequences.starts, "lengths": sequences.lengths, "cut": (sequences.count, sequences.time)}
