"""Which GPU launches serve a problem: both passes in one, or one each, with a merge between them if that pays."""

from dataclasses import replace
from typing import NamedTuple

from eaves.ops.batch_norm.gpu.tiling import (
    BLOCK_THREADS,
    Tiling,
    for_apply,
    for_both_passes,
    for_reduce,
    reduction_bytes,
)
from eaves.ops.batch_norm.gpu.vectors import Vectors, vectorize
from eaves.ops.batch_norm.problem import STATISTICS, Backward, Forward, Partials, Problem
from eaves.ops.common.activations import IDENTITY
from eaves.ops.common.norm import Phase
from eaves.runtime.dtypes import int32, int64
from eaves.runtime.gpu.geometry import kernel_beside, with_strides
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.view import View, ceil_div, contiguous_strides

FORWARD, BACKWARD, MERGE, PACK_MASK = (
    kernel_beside(__file__, name) for name in ("forward", "backward", "merge", "pack_mask")
)

_MOST_32_BIT_OFFSET = 1 << 30
_MOST_REDUNDANT_BYTES = 4 << 20
"""The blocks of a second pass may read this much of partials between them, to save the launch that merges them."""


class TableLayout(NamedTuple):
    """Where partials.cl finds the partials."""

    sources: int
    channels: int
    source_stride: int = 0
    count_source_stride: int = 0
    count_channel_stride: int = 0


def forward(plan: Plan, problem: Problem, step: Forward, partials: Partials | None) -> None:
    """Plan forward. `partials`, which come from all ranks, stand in for the first pass."""
    vectors = _vectorize_forward(plan, problem)
    _normalize(plan, vectors, step, partials)
    if mask_bytes := vectors.problem.tensors.get("mask_bytes"):
        threads, size = min(BLOCK_THREADS, plan.target.max_threads), mask_bytes.size
        grid = Grid(ceil_div(size, 8 * threads), threads, dependent_launch=True)
        plan.launch(PACK_MASK, grid, {"VEC": 8}, mask_bytes=mask_bytes, mask=problem.mask, size=size)


def _normalize(plan: Plan, vectors: Vectors, step: Forward, partials: Partials | None) -> None:
    """The first launch counts the batch. If the momentum is 1 / that count, no block may read it before all can."""
    is_cumulative, uncounted = step.momentum is None, step.batches_tracked
    if step.uses_batch and partials is None:
        tiling = for_both_passes(vectors, plan.target, needs_order=is_cumulative) or for_reduce(vectors, plan.target)
        partials = _empty_partials(plan, tiling)
        _launch_forward(plan, tiling, partials, step, counts_batch=uncounted is not None)
        if tiling.phase == Phase.BOTH:
            return
        uncounted = None
    tiling = for_apply(vectors, plan.target)
    if partials and (_is_worth_merging(tiling, partials) or (is_cumulative and uncounted)):
        merged = Partials.single(plan, vectors.channels, is_backward=False)
        _launch_merge(plan, partials, merged, batches_tracked=uncounted)
        partials, uncounted = merged, None
    _launch_forward(plan, tiling, partials, step, counts_batch=uncounted is not None)


def summarise(plan: Plan, problem: Problem, message: Partials) -> None:
    """Plan forward's first pass alone, into a message for the other ranks."""
    tiling = for_reduce(vectorize(problem), plan.target)
    partials = _empty_partials(plan, tiling)
    assert partials is not None
    _launch_forward(plan, tiling, partials, Forward())
    _launch_merge(plan, partials, message)


def backward(plan: Plan, problem: Problem, step: Backward, partials: Partials | None, message: Partials | None) -> None:
    """Plan backward. `partials` from all ranks stand in for the first pass, and `message` gets this rank's."""
    if "dy_addend" in problem.tensors:
        problem, partials = _reduce_into_dz(plan, problem, step)
    vectors = vectorize(problem)
    if partials is None and (step.is_coupled or step.has_parameter_gradients or message):
        tiling = (step.is_coupled and for_both_passes(vectors, plan.target)) or for_reduce(vectors, plan.target)
        partials = _empty_partials(plan, tiling)
        _launch_backward(plan, tiling, partials, step)
        if tiling.phase == Phase.BOTH:
            return
        if not step.is_coupled:
            assert partials is not None
            _launch_merge(plan, partials, message, step)
            return
    tiling = for_apply(vectors, plan.target)
    _launch_backward(plan, tiling, _merged_for(plan, tiling, partials, step), step)


def paired_backward(plan: Plan, problem: Problem, first: Backward, second: Backward) -> None:
    """Plan backward for two norms whose results were added. There must be a `dy_addend`."""
    tensors = dict(problem.tensors)
    results = {name: tensors.pop(name) for name in ("dx", "second_dx")}
    dz, half = plan.empty_like(results["dx"]), replace(plan.target, units=ceil_div(plan.target.units, 2))
    tiling = for_reduce(vectorize(replace(problem, tensors=tensors | {"dresidual": dz})), half)
    sums, second_sums = (_empty_partials(plan, tiling) for _ in range(2))
    _launch_backward(plan, tiling, sums, first, second_sums, second)

    rest = Problem({"x": problem.x, "second_x": tensors["second_x"], "dy": dz, **results})
    tiling = for_apply(vectorize(rest), half)
    sums, second_sums = _merged_for(plan, tiling, sums, first), _merged_for(plan, tiling, second_sums, second)
    _launch_backward(plan, tiling, sums, first, second_sums, second)


def _merged_for(plan: Plan, tiling: Tiling, partials: Partials | None, step: Backward) -> Partials | None:
    """The partials that backward's second pass gets."""
    if not (partials and _is_worth_merging(tiling, partials)):
        return partials
    merged = Partials.single(plan, tiling.vectors.channels, is_backward=True)
    _launch_merge(plan, partials, merged, replace(step, dweight=None, dbias=None))
    return merged


def _reduce_into_dz(plan: Plan, problem: Problem, step: Backward) -> tuple[Problem, Partials | None]:
    """A first pass that also stores dz, and the problem that is left. The second then reads one gradient, not two."""
    tensors = dict(problem.tensors)
    dx = tensors.pop("dx")
    dz = tensors.get("dresidual") or plan.empty_like(dx)
    tiling = for_reduce(vectorize(replace(problem, tensors=tensors | {"dresidual": dz})), plan.target)
    partials = _empty_partials(plan, tiling)
    _launch_backward(plan, tiling, partials, step)
    return Problem({"x": problem.x, "dy": dz, "dx": dx}, problem.lengths), partials


def _vectorize_forward(plan: Plan, problem: Problem) -> Vectors:
    """A thread, or two that can shuffle, must fill each byte of the mask. Otherwise a further launch packs it."""
    if problem.mask is not None and problem.x.itemsize < 8:
        vectors = vectorize(problem, 8)
        if vectors.vec == 8 and not vectors.is_ragged:
            return replace(vectors, vec=4) if plan.target.arch and problem.x.itemsize > 2 else vectors
    return vectorize(problem.with_unpacked_mask(plan))


def _is_worth_merging(tiling: Tiling, partials: Partials) -> bool:
    """Whether a launch should merge the partials. If not, each block of the second pass does so for itself."""
    redundant_bytes = tiling.grid.blocks * tiling.columns * (partials.sources - 1) * 16
    # The blocks of planes add counts as reals, which would round those of many ranks.
    rounds_counts = tiling.vectors.problem.has_planes and partials.sources > 1 and _has_wide_counts(partials)
    return not tiling.can_merge(partials.sources) or redundant_bytes > _MOST_REDUNDANT_BYTES or rounds_counts


def _has_wide_counts(partials: Partials | None) -> bool:
    return partials is not None and partials.counts is not None and partials.counts.dtype == int64


def _empty_partials(plan: Plan, tiling: Tiling) -> Partials | None:
    """Room for each part's partials, unless they never leave its block."""
    if tiling.phase == Phase.BOTH and tiling.cluster == 1 and not tiling.rounds:
        return None
    sources, channels = tiling.sources, tiling.vectors.channels
    if tiling.vectors.problem.is_backward:
        return Partials(plan.empty((sources, 2, channels), plan.real))
    counts = plan.empty((sources, channels), int64 if _needs_wide_indices(tiling) else int32)
    return Partials(plan.empty((sources, 3, channels), plan.real), counts)


def _launch_forward(
    plan: Plan, tiling: Tiling, partials: Partials | None, step: Forward, counts_batch: bool = False
) -> None:
    problem = tiling.vectors.problem
    if tiling.phase == Phase.REDUCE:
        # The first pass is the same whatever follows it, so it is compiled once.
        problem, step = Problem({"x": problem.x}, problem.lengths), Forward(batches_tracked=step.batches_tracked)
    plan.launch(
        FORWARD,
        tiling.grid,
        _constants(tiling, problem, partials)
        | {"MASK_BYTES": "mask_bytes" in problem.tensors, "PAIRED": step.second_saved is not None},
        **_arguments(tiling, problem, partials, ("x", "residual", "out")),
        mask_bytes=problem.tensors.get("mask_bytes"),
        weight=step.weight,
        bias=step.bias,
        running_mean=step.running_mean,
        running_var=step.running_var,
        saved=step.saved,
        second_saved=step.second_saved,
        batches_tracked=step.batches_tracked,
        counts_batch=int(counts_batch),
        cumulative=int(step.momentum is None),
        momentum=step.momentum or 0.0,
        eps=step.eps,
    )


def _launch_backward(
    plan: Plan,
    tiling: Tiling,
    partials: Partials | None,
    step: Backward,
    second_partials: Partials | None = None,
    second: Backward | None = None,
) -> None:
    problem = tiling.vectors.problem
    dresidual = problem.tensors.get("dresidual")
    arguments = _arguments(tiling, problem, partials, ("x", "dy", "residual", "dx"))
    needs_z = bool(problem.activation) and problem.mask is None
    adds = {"ADDS_TO_DY": "dy_addend" in problem.tensors, "ADDS_TO_DX": "dx_addend" in problem.tensors}
    plan.launch(
        BACKWARD,
        replace(tiling.grid, blocks=2 * tiling.grid.blocks) if second else tiling.grid,
        _constants(tiling, problem, partials)
        | {"COUPLED": step.is_coupled, "NEEDS_Z": needs_z, "PAIRED": second is not None}
        | adds,
        **with_strides({"addend": problem.tensors.get("dy_addend") or problem.tensors.get("dx_addend")}),
        **arguments | ({"dx_strides": dresidual.strides} if dresidual else {}),
        dresidual=dresidual,
        saved=step.saved,
        dweight=step.dweight,
        dbias=step.dbias,
        second_x=problem.tensors.get("second_x"),
        second_dx=problem.tensors.get("second_dx"),
        second_sums=second_partials.sums if second_partials else None,
        second_saved=second.saved if second else None,
        second_dweight=second.dweight if second else None,
        second_dbias=second.dbias if second else None,
    )


def _launch_merge(
    plan: Plan,
    partials: Partials,
    merged: Partials | None,
    step: Backward | None = None,
    batches_tracked: View | None = None,
) -> None:
    threads, channels = min(BLOCK_THREADS, plan.target.max_threads), partials.channels
    across = min(channels, 4 if partials.sources > threads else 8 if partials.sources > 64 else 32)
    shared_bytes = reduction_bytes(threads, 1, plan.real, is_backward=step is not None)
    plan.launch(
        MERGE,
        Grid(ceil_div(channels, across), threads, shared_bytes=shared_bytes, dependent_launch=True),
        {"BACKWARD": step is not None, "WIDE_INDICES": True, "WIDE_COUNTS": True, "ACTIVATION": IDENTITY.c},
        sums=partials.sums,
        counts=partials.counts,
        table_layout=_table_layout(partials, channels),
        merged_sums=merged.sums if merged else None,
        merged_count=merged.counts if merged else None,
        merged_layout=_table_layout(merged, channels),
        across=across,
        batches_tracked=batches_tracked,
        saved=step.saved if step else None,
        dweight=step.dweight if step else None,
        dbias=step.dbias if step else None,
    )


def _constants(tiling: Tiling, problem: Problem, partials: Partials | None) -> dict[str, int | str]:
    vectors, is_padded = tiling.vectors, problem.lengths is not None
    return {
        "PHASE": int(tiling.phase),
        "COOPERATIVE": tiling.rounds > 0,
        "BACKWARD": problem.is_backward,
        "PLANES": problem.has_planes,
        "VEC": vectors.vec,
        "ITEMS": tiling.items,
        "HAS_OUTER": problem.extents.outer > 1 or problem.has_planes or is_padded,
        "WIDE_INDICES": _needs_wide_indices(tiling),
        "WIDE_COUNTS": _has_wide_counts(partials),
        "RAGGED": vectors.is_ragged,
        "PADDED": is_padded,
        "ACTIVATION": problem.activation.c,
        "RESIDUAL": "residual" in problem.tensors,
        "MASKED": problem.mask is not None,
        "REDUCTION_BYTES": tiling.reduction_bytes,
    }


def _needs_wide_indices(tiling: Tiling) -> bool:
    table_size = STATISTICS * tiling.sources * tiling.vectors.channels
    return max(table_size, *map(_reach, tiling.vectors.problem.tensors.values())) > _MOST_32_BIT_OFFSET


def _reach(view: View) -> int:
    """No index or offset in a view is larger than this, but for the few steps that a thread may pass its end by."""
    return max(view.size, sum((n - 1) * abs(stride) for n, stride in zip(view.shape, view.strides, strict=True)))


def _arguments(
    tiling: Tiling, problem: Problem, partials: Partials | None, names: tuple[str, ...]
) -> dict[str, Argument]:
    """The arguments that both directions have, with the tensors of these `names`."""
    return {
        **with_strides({name: problem.tensors.get(name) for name in names}),
        **tiling.arguments(),
        "mask": problem.mask,
        "mask_strides": contiguous_strides(problem.x.shape),
        "slope": problem.activation.slope,
        "lengths": problem.lengths,
        "sums": partials.sums if partials else None,
        "counts": partials.counts if partials else None,
        "table_layout": _table_layout(partials, tiling.vectors.channels),
    }


def _table_layout(partials: Partials | None, channels: int) -> TableLayout:
    if partials is None:
        return TableLayout(0, channels)
    count_strides = partials.counts.strides if partials.counts else ()
    return TableLayout(partials.sources, channels, partials.sums.strides[0], *count_strides)
