"""Cuts a problem into jobs for the CPU kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from eaves.ops.row_conv.cpu import along_time, flat, kernels
from eaves.ops.row_conv.cpu.correlation import RUN, SPARE_SUMS, Taps
from eaves.ops.row_conv.cpu.jobs import LOCAL_BYTES, SLACK, BufferRows, Tiling
from eaves.ops.row_conv.cpu.sequences import Extent
from eaves.ops.row_conv.cpu.stripes import Striping
from eaves.ops.row_conv.cpu.update import update as update
from eaves.ops.row_conv.problem import Problem, Sequences, Targets, runs_along_time
from eaves.runtime.dtypes import float64
from eaves.runtime.plan import CpuKernel, Plan, Tasks
from eaves.runtime.view import ALIGNMENT, View, ceil_div

_CHUNKS_PER_TILE = 8
_LONGEST_DIRECT_CONTEXT = 12
"""Longer filters read each row so often that staging it pays."""
_BLOCK, _LARGEST_BLOCK = 8, 12
_LONG_CONTEXT = 24
_MOST_WORKSPACES = 32
_TAPS_PER_COPY = 16
"""This many multiply-adds take about as long as moving their element."""
_TAPS_PER_TRANSPOSITION = 12
_MOST_GATHERED_CHANNELS = 4
_MOST_FLAT_TAPS = 24
_MOST_FLAT_TERMS = 128
_FIRST_CACHE_BYTES = 16 << 10
"""A job by time keeps its buffers to half of the first level of cache."""
_ELEMENTS_PER_TASK = 65536
_STRIPE_BY_TIME, _STRIPE_BY_CHANNEL = 512, 64
"""A stripe's neighbouring rows. Its pieces must be long enough in memory for the processor to prefetch them."""


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    if _suits_flat(plan, problem, out):
        _launch_flat(plan, problem, out, accumulate)
        return
    jobs = _jobs_for(plan, problem, [out], is_backward=False)
    if jobs.goes_by_time:
        _launch_by_time(plan, along_time.along_time, problem, accumulate, jobs, out=out)
        return
    has_vectors = problem.width % plan.lanes == 0 and problem.x.strides[2] == out.strides[2] == 1
    # Unstaged, a vector goes to each of several rows in turn. Non-temporal stores of part of a cache line are slow, so
    # a CPU with registers narrower than a line stages the rows. Any other writes a half type with ordinary stores.
    nontemporal, fills_lines = _is_nontemporal(plan, out, accumulate), plan.lanes * out.itemsize >= ALIGNMENT
    must_stage = problem.links or jobs.striping or (nontemporal and plan.target.vector_bytes < ALIGNMENT)
    is_direct = has_vectors and problem.context <= _LONGEST_DIRECT_CONTEXT and not must_stage
    constants = {"is_direct": is_direct, "nontemporal": nontemporal and (fills_lines or not is_direct)}
    _launch(plan, kernels.filter_rows, problem, accumulate, jobs, constants, out=out)


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> None:
    jobs = _jobs_for(plan, problem, [dy, targets.dx], is_backward=True)
    vectors, partials = ceil_div(problem.width, plan.lanes), None
    if targets.wants_sums:
        sums = 1 + problem.context + SPARE_SUMS
        jobs.limit_tiles(problem.scratch_bytes(0.05) // (vectors * sums * plan.lanes * float64.itemsize) or 1)
        partials = plan.empty((jobs.tiles, vectors, sums, plan.lanes), float64)
    views = {"dy": dy, "dx": targets.dx, "dstate": targets.dstate, "partials": partials}
    if jobs.goes_by_time:
        _launch_by_time(plan, along_time.along_time_backward, problem, accumulate, jobs, **views)
    else:
        constants = {"nontemporal": _is_nontemporal(plan, targets.dx, accumulate)}
        _launch(plan, kernels.filter_gradients, problem, accumulate, jobs, constants, **views)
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


def link(plan: Plan, problem: Problem, seq_idx: View, links: View) -> None:
    tasks = Tasks(seq_idx.shape[0], seq_idx.nbytes * problem.context)
    plan.launch(kernels.link, tasks, seq_idx=seq_idx, links=links, context=problem.context)


@dataclass
class _Jobs:
    """The size of a launch's jobs, and of their buffers."""

    goes_by_time: bool
    """Whether the lanes take neighbouring times. Otherwise they take neighbouring channels."""
    rows: int
    chunk: int
    tile_rows: int
    job_width: int
    sizes: BufferRows
    column_bytes: int
    """The buffers of one vector of channels, or by time of one channel."""
    striping: Striping | None = None

    @property
    def groups(self) -> int:
        return self.striping.groups if self.striping else 1

    @property
    def tiles(self) -> int:
        return (ceil_div(self.rows, self.tile_rows) or 1) * self.groups

    def tiling(self, width: int) -> Tiling:
        return Tiling(self.tiles, self.tile_rows, self.chunk, width, self.job_width, self.striping)

    def limit_tiles(self, most: int) -> None:
        if self.striping:
            self.striping = self.striping._replace(groups=min(self.groups, most))
        self.tile_rows = max(self.tile_rows, ceil_div(self.rows, most // self.groups * self.chunk) * self.chunk)


def _jobs_for(plan: Plan, problem: Problem, others: list[View | None], *, is_backward: bool) -> _Jobs:
    has_time_fastest = all(view.strides[1] == 1 for view in (problem.x, *others) if view) and problem.sequences.time > 1
    # Few channels would not fill a vector, and the times of very few are worth gathering.
    is_narrow, is_long = 2 * problem.width <= plan.lanes, problem.sequences.mean_length >= plan.lanes
    is_worth_gathering = is_narrow and is_long and problem.width <= _MOST_GATHERED_CHANNELS
    # A transposition costs about as much as the loads of this many taps.
    most_taps = RUN if is_narrow else _TAPS_PER_TRANSPOSITION
    if (has_time_fastest or is_worth_gathering) and problem.context <= most_taps and not problem.links:
        jobs = _in_stripes(_jobs_by_time, _STRIPE_BY_TIME, plan, problem, is_backward)
        if jobs.column_bytes <= LOCAL_BYTES:
            return jobs
    return _in_stripes(_jobs_by_channel, _STRIPE_BY_CHANNEL, plan, problem, is_backward)


def _in_stripes(
    jobs_for: Callable[[Plan, Problem, bool], _Jobs], size: int, plan: Plan, problem: Problem, is_backward: bool
) -> _Jobs:
    """The jobs, which go stripe by stripe if the dilation is large. A tile then still has about as many rows."""
    if problem.dilation <= 2 * size:
        return jobs_for(plan, problem, is_backward)
    jobs, stripes = jobs_for(plan, replace(problem, dilation=size), is_backward), ceil_div(problem.dilation, size)
    groups = min(ceil_div(jobs.rows, jobs.tile_rows) or 1, stripes)
    return replace(jobs, tile_rows=jobs.tile_rows * stripes, striping=Striping(size, groups))


def _halo(problem: Problem) -> int:
    """The rows that a chunk reads beyond its own. Taps that reach past a sequence are skipped."""
    time, before = problem.sequences.time, problem.lookback * problem.dilation
    return (before if problem.state else min(before, time)) + min(problem.lookahead * problem.dilation, time)


def _buffer_rows(problem: Problem, chunk: int, slack: int, is_backward: bool) -> BufferRows:
    # To compute z again on the halo of dz, backward needs x on a second halo.
    halo = _halo(problem)
    window = chunk + (2 if is_backward and problem.activation else 1) * halo
    return BufferRows(1 + problem.context + slack, window + slack, chunk + halo + slack if is_backward else 0)


def _block(problem: Problem) -> int:
    """Eight sums barely hide the latency of multiply-adds. More are slower for short filters and short sequences."""
    is_long = problem.context >= _LONG_CONTEXT and problem.sequences.mean_length >= 8 * _LARGEST_BLOCK
    return _LARGEST_BLOCK if is_long and not (problem.is_dilated or problem.links) else _BLOCK


def _jobs_by_channel(plan: Plan, problem: Problem, is_backward: bool) -> _Jobs:
    # Each chunk reads its halo again, so longer filters take longer chunks.
    chunk, most_vectors = 32 if problem.context <= 8 else 64 if problem.context <= 32 else 128, 16
    if runs_along_time(problem.x):
        chunk, most_vectors = 256, 1
    block = _block(problem)
    chunk = ceil_div(chunk, 2 * block) * 2 * block
    if problem.is_dilated:
        chunk *= ceil_div(min(4 * _halo(problem), problem.sequences.mean_length), chunk) or 1
    sizes = _buffer_rows(problem, chunk, SLACK, is_backward)
    column_bytes, vectors = (sum(sizes) | 1) * plan.target.vector_bytes, ceil_div(problem.width, plan.lanes)
    most_vectors = max(min(most_vectors, LOCAL_BYTES // column_bytes), 1)
    job_width = ceil_div(vectors, ceil_div(vectors, most_vectors)) * plan.lanes
    # Each job reads the whole filter, even where short sequences need only a few of its taps.
    tile_rows = chunk * _CHUNKS_PER_TILE * ceil_div(problem.context, 2 * chunk)
    return _Jobs(False, problem.sequences.rows, chunk, tile_rows, job_width, sizes, column_bytes)


def _jobs_by_time(plan: Plan, problem: Problem, is_backward: bool) -> _Jobs:
    lanes, length = plan.lanes, problem.sequences.mean_length
    # A lane adds one term for each vector of a chunk.
    chunk = min(length, max(1024, 4 * _halo(problem)), RUN * lanes)
    sizes = BufferRows(
        *(ceil_div(rows, lanes) * lanes for rows in _buffer_rows(problem, chunk, 2 * lanes, is_backward))
    )
    column_bytes = sum(sizes) * plan.real.itemsize
    most = min(_FIRST_CACHE_BYTES // column_bytes, along_time.SUMS_BYTES // ((1 + problem.context) * lanes * 8)) or 1
    job_width = ceil_div(problem.width, ceil_div(problem.width, most))
    # Tiles avoid cutting short sequences.
    grain = length if length <= _ELEMENTS_PER_TASK else chunk
    tile_rows = grain * ceil_div(_ELEMENTS_PER_TASK, grain * job_width)
    return _Jobs(True, problem.sequences.rows, chunk, tile_rows, job_width, sizes, column_bytes)


def _suits_flat(plan: Plan, problem: Problem, out: View) -> bool:
    width, time, length = problem.width, problem.sequences.time, problem.sequences.mean_length
    filter_bytes = (1 + problem.context) * (width + (1 + flat.REGISTERS) * plan.lanes) * plan.real.itemsize
    has_gaps = not all(view.select(0, 0).is_contiguous for view in (problem.x, out))
    if problem.state or problem.links or filter_bytes > LOCAL_BYTES or has_gaps:
        return False
    taps = min(problem.context, 2 * time - 1)
    # Rows that do not fill their vectors gain, unless the masked loads at the ends of sequences outweigh that.
    if width % plan.lanes and length >= 8 * taps:
        return taps <= (_MOST_FLAT_TAPS if 1 < width < plan.lanes else 4)
    # In a short sequence, staging the halo costs more than loading a few taps again.
    return width >= plan.lanes and taps < 8 and length * taps <= _MOST_FLAT_TERMS


def _launch_flat(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    def flattened(view: View) -> View:
        (batch, time, width), (stride, _, _) = view.shape, view.strides
        return view.with_axes((batch, time * width), (stride, 1))

    tile_rows = ceil_div(_ELEMENTS_PER_TASK, problem.width)
    plan.launch(
        flat.flat,
        _tasks(problem, ceil_div(problem.sequences.rows, tile_rows), is_backward=False),
        {"activation": problem.activation.generic},
        x=flattened(problem.x),
        weight=problem.weight,
        bias=problem.bias,
        out=flattened(out),
        tile_rows=tile_rows,
        **_arguments(problem, accumulate),
    )


def _launch_by_time(
    plan: Plan, kernel: CpuKernel, problem: Problem, accumulate: float, jobs: _Jobs, **more: View | None
) -> None:
    views, result = {"x": problem.x, "state": problem.state, **more}, more.get("out") or more.get("dx")
    nontemporal = _is_nontemporal(plan, result and result.permute((0, 2, 1)), accumulate, jobs.chunk)
    plan.launch(
        kernel,
        _tasks(problem, jobs.tiles * ceil_div(problem.width, jobs.job_width), is_backward="dy" in more),
        {"activation": problem.activation.generic, "nontemporal": nontemporal},
        **{name: view.permute((0, 2, 1)) if view and view.ndim == 3 else view for name, view in views.items()},
        **_arguments(problem, accumulate),
        tiling=jobs.tiling(problem.width),
        sizes=jobs.sizes,
        weight=problem.weight,
        bias=problem.bias,
    )


def _launch(
    plan: Plan,
    kernel: CpuKernel,
    problem: Problem,
    accumulate: float,
    jobs: _Jobs,
    constants: dict[str, Any],
    **more: View | None,
) -> None:
    views = {"x": problem.x, "weight": problem.weight.unsqueeze(0), **more}
    of_rows = {name: view for name in ("x", "weight", "out", "dy", "dx") if (view := views.get(name))}
    transposed = {name: view.permute((0, 2, 1)) for name, view in of_rows.items() if runs_along_time(view)}
    tasks, workspace = jobs.tiles * ceil_div(problem.width, jobs.job_width), None
    if jobs.column_bytes > LOCAL_BYTES:
        tasks = min(tasks, _MOST_WORKSPACES, problem.scratch_bytes(0.04) // jobs.column_bytes + 2)
        workspace = plan.empty((tasks, jobs.column_bytes // plan.real.itemsize), plan.real)
    constants = constants | {
        "activation": problem.activation.generic,
        "transposed": tuple(transposed),
        "block": _block(problem),
        "is_deep": problem.context > RUN,
    }
    plan.launch(
        kernel,
        _tasks(problem, tasks, is_backward="dy" in more),
        constants,
        **views | transposed,
        **_arguments(problem, accumulate),
        tiling=jobs.tiling(problem.width),
        sizes=jobs.sizes,
        state=problem.state,
        bias=problem.bias and problem.bias.unsqueeze(0).unsqueeze(0),
        links=problem.links,
        workspace=workspace,
    )


def _is_nontemporal(plan: Plan, result: View | None, accumulate: float, run: int | None = None) -> bool:
    """Such stores lose where lines begin and end inside a cache line, or are written in short runs of elements."""
    if result is None or accumulate or not result.has_vectors(plan.lanes):
        return False
    return plan.bypasses_cache_by_rows(result, run) if run else plan.bypasses_cache(result.nbytes)


def _tasks(problem: Problem, count: int, *, is_backward: bool) -> Tasks:
    return Tasks(count, (3 if is_backward else 2) * problem.x.nbytes * (1 + problem.context // _TAPS_PER_COPY))


def _arguments(problem: Problem, accumulate: float) -> dict[str, Any]:
    return _bounds(problem.sequences) | {
        "taps": Taps(problem.context, problem.lookback, problem.dilation if problem.is_dilated else None),
        "slope": problem.activation.slope,
        "accumulate": accumulate or None,
    }


def _bounds(sequences: Sequences) -> dict[str, Any]:
    return {"starts": sequences.starts, "lengths": sequences.lengths, "extent": Extent(sequences.count, sequences.time)}
