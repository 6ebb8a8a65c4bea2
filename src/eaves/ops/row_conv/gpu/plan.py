"""Chooses the GPU kernels that serve a problem, and makes the copies that they need."""

from dataclasses import replace

from eaves.ops.row_conv.gpu import along_time, columns, gapless, spans
from eaves.ops.row_conv.gpu.arguments import Rows, grid_of, sequence_arguments, strided
from eaves.ops.row_conv.gpu.update import update as update
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Sequences, Targets, runs_along_time
from eaves.runtime.copy import copy, copy_of
from eaves.runtime.dtypes import float32, int32
from eaves.runtime.gpu.geometry import WARP, kernel_beside
from eaves.runtime.plan import Grid, Plan
from eaves.runtime.view import View, ceil_div

SUM_PARTIALS, LIVE_LEVELS, LAST_ROWS, LINK = (
    kernel_beside(__file__, name) for name in ("sum_partials", "live_levels", "last_rows", "link")
)

_SHORTEST_SIGNAL = 64
"""A single channel counts as holding time fastest if its sequences are this long."""
_SHORTEST_RUNS, _LONGEST_HALO = 100, 16
"""along_time.cl is the faster for sequences of at least so many rows, under at most so many taps."""
_LONGEST_CACHED_SEQUENCE = 40
_REDUCING_THREADS = 256


def forward(plan: Plan, problem: Problem, out: View, accumulate: float) -> None:
    if not accumulate and (geometry := gapless.geometry(plan, problem, [out])):
        return gapless.forward(plan, problem, geometry, out)
    by_time, rows = _goes_by_time(plan, problem, is_backward=False), Rows(0, problem.sequences.rows)
    problem = _prepared(plan, problem, by_time)
    result = _coalesced(plan, problem, out, by_time, is_read=accumulate != 0)
    if by_time and _transposes(plan, problem, is_backward=False):
        columns.slide(plan, problem, result, accumulate, is_transposed=True)
    elif by_time and not spans.interleaves(plan, problem) and along_time.is_faster(problem, result):
        along_time.forward(plan, problem, result, accumulate)
    elif by_time:
        spans.convolve(plan, problem, rows, accumulate, out=result)
    elif _slides(plan, problem):
        columns.slide(plan, problem, result, accumulate)
    else:
        columns.long_filter(plan, problem, rows, accumulate, out=result)
    if result is not out:
        copy(plan, out, result)


def backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> None:
    by_time = _goes_by_time(plan, problem, is_backward=True)
    problem, dy = _prepared(plan, problem, by_time), _coalesced(plan, problem, dy, by_time)
    problem = _with_live_levels(plan, problem) if targets.wants_sums else problem
    results = targets._replace(
        dx=targets.dx and _coalesced(plan, problem, targets.dx, by_time, is_read=accumulate != 0)
    )
    if not accumulate and (geometry := gapless.geometry(plan, problem, [dy, results.dx], results)):
        partials = gapless.backward(plan, problem, geometry, dy, results)
    elif by_time and _transposes(plan, problem, is_backward=True):
        rows = Rows(0, problem.sequences.rows)
        partials = columns.slide_backward(plan, problem, dy, results, rows, accumulate=accumulate, is_transposed=True)
    elif by_time and not spans.interleaves(plan, problem) and along_time.is_faster_backward(problem, dy, results.dx):
        partials = along_time.backward(plan, problem, dy, results, accumulate)
    elif problem.is_short and not by_time:
        partials = _short_backward(plan, problem, dy, results, accumulate)
    else:
        partials = _backward_in_parts(plan, problem, dy, results, accumulate, by_time)
    if partials:
        _sum_partials(plan, problem, partials, targets, accumulate)
    if results.dx is not targets.dx:
        copy(plan, targets.dx, results.dx)


def last_rows(plan: Plan, sequences: Sequences, x: View, state: View | None, kept: View) -> None:
    arguments = sequence_arguments(sequences, x=x, state=state)
    plan.launch(LAST_ROWS, grid_of(plan, kept.size), kept=kept, depth=kept.shape[1], width=kept.shape[2], **arguments)


def link(plan: Plan, problem: Problem, seq_idx: View, links: View) -> None:
    earliest = -problem.lookback if problem.state else 0
    sizes = {"rows": links.size, "time": links.shape[1], "context": problem.context, "earliest": earliest}
    plan.launch(LINK, grid_of(plan, links.size), **strided(seq_idx=seq_idx.unsqueeze(2)), links=links, **sizes)


def _slides(plan: Plan, problem: Problem) -> bool:
    """Whether a thread has the registers for the filter alone. Only NVIDIA's threads are known to have 255."""
    return problem.is_short or (not problem.is_long and plan.target.arch > 0 and plan.real == float32)


def _transposes(plan: Plan, problem: Problem, is_backward: bool) -> bool:
    """Whether threads take channels although the arrays hold time fastest. A warp must be mostly busy for that.

    On long sequences a warp then streams from 32 places, which thrashes L2. That still beats the kernels that
    would compute z several times.
    """
    fills_warps = 4 * problem.width >= 3 * ceil_div(problem.width, WARP) * WARP
    if not (problem.is_short and not problem.is_dilated and plan.real == float32 and fills_warps):
        return False
    is_hard_for_spans = not spans.fills_spans(problem) or bool(problem.links or (is_backward and problem.activation))
    return problem.sequences.mean_length < _SHORTEST_RUNS or (problem.context > _LONGEST_HALO and is_hard_for_spans)


def _is_narrow(plan: Plan, problem: Problem, is_backward: bool) -> bool:
    """Whether the channels are fastest, but so few that a warp's own rows would be parts of sectors."""
    is_plain = not (problem.is_dilated or problem.links or (is_backward and problem.activation))
    return is_plain and spans.interleaves(plan, problem) and spans.fills_spans(problem)


def _suits_columns_anyhow(problem: Problem) -> bool:
    """A long filter reads a sequence of a few cache lines so often that its layout hardly counts."""
    return not problem.is_short and problem.sequences.mean_length <= _LONGEST_CACHED_SEQUENCE


def _goes_by_time(plan: Plan, problem: Problem, *, is_backward: bool) -> bool:
    """Whether neighbouring threads take neighbouring times. Otherwise they take neighbouring channels."""
    # A dilated filter's backward pass computes z again at each tap, which only pays for a few.
    recomputes_too_much = is_backward and problem.activation and problem.context > along_time.FEW_TAPS
    if problem.is_dilated and (recomputes_too_much or not problem.is_short):
        return False
    is_one_long_channel = problem.width == 1 and problem.sequences.mean_length >= _SHORTEST_SIGNAL
    has_time_fastest = runs_along_time(problem.x) or is_one_long_channel or _is_narrow(plan, problem, is_backward)
    return has_time_fastest and problem.x.size > 0 and not _suits_columns_anyhow(problem)


def _coalesced(plan: Plan, problem: Problem, view: View, by_time: bool, *, is_read: bool = True) -> View:
    """The view, or a transposed copy if neighbouring threads would otherwise step along its slow axis."""
    by_time = by_time and not spans.interleaves(plan, problem)
    if _suits_columns_anyhow(problem) or not runs_along_time(view.permute((0, 2, 1)) if by_time else view):
        return view
    order = (0, 2, 1) if by_time else (0, 1, 2)
    transposed = copy_of(plan, view, order) if is_read else plan.empty(view.shape, view.dtype, order)
    return transposed if view.strides[0] or view.shape[0] > 1 else transposed.select(0, 0).unsqueeze(0)


def _prepared(plan: Plan, problem: Problem, by_time: bool) -> Problem:
    """Threads that take channels read a long filter's weights again and again, so those are coalesced too."""
    weight = problem.weight
    if not (problem.is_short or by_time) and runs_along_time(weight):
        weight = copy_of(plan, weight, (0, 1))
    return replace(problem, x=_coalesced(plan, problem, problem.x, by_time), weight=weight)


def _with_live_levels(plan: Plan, problem: Problem) -> Problem:
    """Where most taps may reach no row, have the device find out which do. Only it sees `starts`."""
    sequences = problem.sequences
    if not (problem.is_long and sequences.starts and problem.context * problem.dilation > 2 * sequences.mean_length):
        return problem
    levels = plan.empty((2,), int32)
    plan.launch(
        LIVE_LEVELS,
        Grid(1, min(_REDUCING_THREADS, plan.target.max_threads)),
        **sequence_arguments(sequences),
        levels=levels,
        context=problem.context,
        lookback=problem.lookback,
        dilation=problem.dilation,
        taps=problem.stack_taps,
        has_state=problem.state is not None,
    )
    return replace(problem, levels=levels)


def _fuses(problem: Problem) -> bool:
    """Whether one pass for all the gradients pays for its registers."""
    return bool(problem.activation) or problem.context <= 20 or problem.x.itemsize == 4


def _short_backward(plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float) -> View | None:
    rows = Rows(0, problem.sequences.rows)
    if targets.wants_rows and targets.wants_sums and not _fuses(problem):
        columns.slide_backward(plan, problem, dy, targets.only_rows(), rows, accumulate=accumulate)
        targets = targets.only_sums()
    return columns.slide_backward(plan, problem, dy, targets, rows, accumulate=accumulate)


def _backward_in_parts(
    plan: Plan, problem: Problem, dy: View, targets: Targets, accumulate: float, by_time: bool
) -> View | None:
    """Launch for the rows' gradients, then for the sums. With an activation, dz goes through scratch space in slabs."""
    rows, width = problem.sequences.rows, problem.width
    slab, share = max(rows, 1), SCRATCH_SHARE / 2 if problem.activation else SCRATCH_SHARE
    before, after = problem.lookback * problem.dilation, problem.lookahead * problem.dilation
    if problem.activation:
        slab = min(slab, max(problem.scratch_bytes(share) // (width * plan.real.itemsize), before + 1 + after))
        shape = (min(slab + before + after, max(rows, 1)), width)
        scratch = plan.empty(shape, plan.real, (1, 0) if by_time else (0, 1))
    convolve = spans.convolve if by_time else columns.long_filter
    linear, partials = problem.without_activation(), None
    for index in range(ceil_div(max(rows, 1), slab)):
        start = index * slab
        own, dz = Rows(start, min(start + slab, rows)), dy
        if problem.activation:
            needed = Rows(max(start - after, 0), min(own.stop + before, rows))
            needed = needed if targets.wants_rows else own
            pitch = 0 if problem.sequences.starts else problem.sequences.time * scratch.strides[0]
            dz = scratch.narrow(0, -needed.start, rows).with_axes(dy.shape, (pitch, *scratch.strides))
            convolve(plan, problem, needed, 0.0, out=dz, dy=dy)
        if targets.wants_rows and _slides(plan, problem) and not (problem.activation or by_time):
            columns.slide_backward(plan, problem, dz, targets.only_rows(), own, accumulate=accumulate)
        elif targets.wants_rows:
            convolve(plan, problem.mirrored(dz), own, accumulate, out=targets.dx, dstate=targets.dstate)
        if targets.wants_sums and by_time:
            partials = spans.sum_products(plan, linear, dz, own, earlier=partials, scratch_share=share)
        elif targets.wants_sums:
            sums = targets.only_sums()
            partials = columns.slide_backward(plan, linear, dz, sums, own, earlier=partials, scratch_share=share)
    return partials


def _sum_partials(plan: Plan, problem: Problem, partials: View, targets: Targets, accumulate: float) -> None:
    tiles, stack, sums, width = partials.shape
    context = targets.dweight.shape[0] if targets.dweight else 0
    threads = min(_REDUCING_THREADS, plan.target.max_threads)
    across = WARP if width >= WARP else 4
    plan.launch(
        SUM_PARTIALS,
        Grid(ceil_div((context + 1) * width, across), threads, dependent_launch=True),
        {"ACROSS": across},
        **strided(dweight=targets.dweight, dbias=targets.dbias),
        partials=partials,
        levels=problem.levels,
        tiles=tiles,
        stack=stack,
        taps=sums - 1,
        width=width,
        context=context,
        skipped=problem.skipped_taps,
        kept=problem.context if context else 0,
        accumulate=accumulate,
    )
