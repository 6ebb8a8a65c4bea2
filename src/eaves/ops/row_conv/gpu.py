"""Which GPU kernels serve a problem."""

from dataclasses import replace

from eaves.ops.row_conv import gpu_along_time, gpu_spans
from eaves.ops.row_conv.gpu_arguments import grid_of, sequence_arguments, strided
from eaves.ops.row_conv.gpu_columns import blocks, slide, slide_backward
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Sequences, Targets, runs_along_time
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import float32
from eaves.runtime.gpu.geometry import WARP, kernel_beside
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

SUM_PARTIALS, LAST_ROWS = (kernel_beside(__file__, name) for name in ("sum_partials", "last_rows"))

_SHORTEST_SIGNAL = 64
_LONGEST_CACHED_SEQUENCE = 40


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    along_time = _goes_along_time(problem)
    problem = _prepared(plan, problem, along_time)
    staged = _turned(plan, problem, out, along_time, is_read=accumulate != 0)
    if along_time and gpu_along_time.is_faster(problem, staged):
        gpu_along_time.forward(plan, problem, staged, accumulate)
    elif along_time:
        gpu_spans.spans(plan, problem, range(problem.sequences.rows), accumulate, out=staged)
    elif _slides(plan, problem):
        slide(plan, problem, staged, accumulate)
    else:
        blocks(plan, problem, range(problem.sequences.rows), accumulate, out=staged)
    if staged is not out:
        copy(plan, out, staged)


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> None:
    along_time = _goes_along_time(problem)
    problem, dy = _prepared(plan, problem, along_time), _turned(plan, problem, dy, along_time)
    staged = targets._replace(dx=targets.dx and _turned(plan, problem, targets.dx, along_time, is_read=accumulate != 0))
    if along_time and gpu_along_time.is_faster_backward(problem, dy, staged.dx):
        partials = gpu_along_time.backward(plan, problem, dy, staged, accumulate)
    elif problem.is_short and not along_time:
        partials = _short_backward(plan, problem, dy, staged, accumulate)
    else:
        partials = _backward_in_parts(plan, problem, dy, staged, accumulate, along_time)
    if partials:
        _sum_partials(plan, problem, partials, targets, accumulate)
    if targets.dx and staged.dx and staged.dx is not targets.dx:
        copy(plan, targets.dx, staged.dx)


def last_rows(plan: Plan, sequences: Sequences, x: View, state: View | None, kept: View) -> None:
    arguments = sequence_arguments(sequences, x=x, state=state)
    plan.launch(LAST_ROWS, grid_of(plan, kept.size), kept=kept, depth=kept.shape[1], width=kept.shape[2], **arguments)


def _slides(plan: Plan, problem: Problem) -> bool:
    """Whether a thread has the registers for the filter alone. Only NVIDIA's threads are known to have 255."""
    return problem.is_short or (not problem.is_long and plan.target.arch > 0 and plan.real == float32)


def _suits_columns_anyhow(problem: Problem) -> bool:
    """A long filter reads a sequence of a few cache lines so often that its layout hardly counts."""
    return not problem.is_short and problem.sequences.mean_length <= _LONGEST_CACHED_SEQUENCE


def _goes_along_time(problem: Problem) -> bool:
    is_one_long_channel = problem.width == 1 and problem.sequences.mean_length >= _SHORTEST_SIGNAL
    has_time_fastest = runs_along_time(problem.x) or is_one_long_channel
    return has_time_fastest and problem.x.size > 0 and not _suits_columns_anyhow(problem)


def _turned(plan: Plan, problem: Problem, view: View, along_time: bool, *, is_read: bool = True) -> View:
    """The view, or a copy if neighbouring threads would otherwise step across its slow axis."""
    if _suits_columns_anyhow(problem) or not runs_along_time(view.permute((0, 2, 1)) if along_time else view):
        return view
    order = (0, 2, 1) if along_time else (0, 1, 2)
    turned = copy_of(plan, view, order) if is_read else plan.empty(view.shape, view.dtype, order)
    return turned if view.strides[0] or view.shape[0] > 1 else turned.select(0, 0).unsqueeze(0)


def _prepared(plan: Plan, problem: Problem, along_time: bool) -> Problem:
    """Columns read a long filter's weights again and again, so those too must lie side by side."""
    weight = problem.weight
    if not (problem.is_short or along_time) and runs_along_time(weight):
        weight = copy_of(plan, weight, (0, 1))
    return replace(problem, x=_turned(plan, problem, problem.x, along_time), weight=weight)


def _fuses(problem: Problem) -> bool:
    """Whether one pass for all the gradients pays for its registers."""
    return problem.silu or problem.context <= 20 or problem.x.itemsize == 4


def _short_backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    rows = range(problem.sequences.rows)
    if targets.wants_rows and targets.wants_sums and not _fuses(problem):
        slide_backward(plan, problem, dy, targets._replace(dweight=None, dbias=None), rows, accumulate)
        targets = targets._replace(dx=None, dstate=None)
    return slide_backward(plan, problem, dy, targets, rows, accumulate)


def _backward_in_parts(
    plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float, along_time: bool
) -> View | None:
    """The rows' gradients, then the sums. The gradient before SiLU goes through scratch space, a slab at a time."""
    rows, width = problem.sequences.rows, problem.width
    slab, share = max(rows, 1), SCRATCH_SHARE / 2 if problem.silu else SCRATCH_SHARE
    if problem.silu:
        slab = min(slab, max(problem.scratch_bytes(share) // (width * plan.real.itemsize), problem.context))
        shape = (min(slab + problem.context - 1, max(rows, 1)), width)
        scratch = plan.empty(shape, plan.real, (1, 0) if along_time else (0, 1))
    convolve = gpu_spans.spans if along_time else blocks
    linear, sums, partials = replace(problem, silu=False), targets._replace(dx=None, dstate=None), None
    for start in range(0, max(rows, 1), slab):
        own, dz = range(start, min(start + slab, rows)), dy
        if problem.silu:
            needed = range(max(start - problem.lookahead, 0), min(own.stop + problem.lookback, rows))
            needed = needed if targets.wants_rows else own
            pitch = 0 if problem.sequences.starts else problem.sequences.time * scratch.strides[0]
            dz = scratch.narrow(0, -needed.start, rows).with_axes(dy.shape, (pitch, *scratch.strides))
            convolve(plan, problem, needed, 0.0, out=dz, dy=dy)
        if targets.wants_rows and _slides(plan, problem) and not (problem.silu or along_time):
            slide_backward(plan, problem, dz, targets._replace(dweight=None, dbias=None), own, accumulate)
        elif targets.wants_rows:
            convolve(plan, problem.mirrored(dz), own, accumulate, out=targets.dx, head=targets.dstate)
        if targets.wants_sums and along_time:
            partials = gpu_spans.spans_backward(plan, linear, dz, own, partials, share)
        elif targets.wants_sums:
            partials = slide_backward(plan, linear, dz, sums, own, 0.0, partials, share)
    return partials


def _sum_partials(plan: Plan, problem: Problem, partials: View, targets: Targets, accumulate: float) -> None:
    tiles, stack, sums, width = partials.shape
    context = targets.dweight.shape[0] if targets.dweight else 0
    threads = min(256, plan.target.max_threads)
    across = WARP if width >= WARP else 4
    plan.launch(
        SUM_PARTIALS,
        Grid(ceil_div((context + 1) * width, across), threads, early=True),
        {"ACROSS": across},
        **strided(dweight=targets.dweight, dbias=targets.dbias),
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
