"""Which GPU kernels serve a problem."""

from dataclasses import replace

from eaves.ops.batch_norm.gpu_walk import (
    GATHER,
    Vectors,
    Walk,
    apply_walk,
    board_bytes,
    gather_walk,
    vectorize,
    whole_walk,
)
from eaves.ops.batch_norm.problem import ACTIVATIONS, STATISTICS, Backward, Forward, Problem, Tallies
from eaves.runtime.dtypes import int32, int64
from eaves.runtime.gpu.geometry import kernel_beside, with_strides
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.view import View, ceil_div, contiguous_strides

FORWARD, BACKWARD, POOL, PACK_MASK = (
    kernel_beside(__file__, name) for name in ("forward", "backward", "pool", "pack_mask")
)

_GROUP = 256
_MOST_32_BIT_OFFSET = 1 << 30
_MERGES_IN_PLACE = 4 << 20
"""The most bytes of tallies that the groups of a second pass may read between them."""

_NO_STEP = Forward(None, None, None, None, True, None, None, 0.0, 0.0)


def forward(plan: Plan, problem: Problem, step: Forward, tallies: Tallies | None) -> None:
    vectors, packs_mask = _vectorize_forward(plan, problem)
    _normalize(plan, vectors, step, tallies)
    if packs_mask:
        threads, out = min(_GROUP, plan.target.max_threads), problem.tensors["out"]
        grid = Grid(ceil_div(out.size, 8 * threads), threads, early=True)
        plan.launch(PACK_MASK, grid, {"VEC": 8, "ACTIVATION": 0}, out=out, mask=problem.mask, size=out.size)


def _normalize(plan: Plan, vectors: Vectors, step: Forward, tallies: Tallies | None) -> None:
    """The first launch counts the batch. If the momentum is 1 / that count, no group may read it before all can."""
    is_cumulative, uncounted = step.momentum is None, step.batches
    if step.uses_batch and tallies is None:
        walk = whole_walk(vectors, plan.target, needs_order=is_cumulative) or gather_walk(vectors, plan.target)
        tallies = _tallies(plan, walk)
        _forward(plan, walk, tallies, step, counts_batch=uncounted is not None)
        if walk.phase != GATHER:
            return
        uncounted = None
    walk = apply_walk(vectors, plan.target)
    if tallies and (_is_worth_pooling(walk, tallies) or (is_cumulative and uncounted)):
        pooled = Tallies.single(plan, vectors.channels, is_backward=False)
        _pool(plan, tallies, pooled, batches=uncounted)
        tallies, uncounted = pooled, None
    _forward(plan, walk, tallies, step, counts_batch=uncounted is not None)


def summarise(plan: Plan, problem: Problem, message: Tallies) -> None:
    walk = gather_walk(vectorize(problem), plan.target)
    tallies = _tallies(plan, walk)
    assert tallies is not None
    _forward(plan, walk, tallies, _NO_STEP)
    _pool(plan, tallies, message)


def backward(plan: Plan, problem: Problem, step: Backward, tallies: Tallies | None, message: Tallies | None) -> None:
    vectors = vectorize(problem)
    if tallies is None and (step.is_coupled or step.has_parameter_gradients or message):
        walk = whole_walk(vectors, plan.target, needs_order=False) if step.is_coupled else None
        walk = walk or gather_walk(vectors, plan.target)
        tallies = _tallies(plan, walk)
        _backward(plan, walk, tallies, step)
        if walk.phase != GATHER:
            return
        if not step.is_coupled:
            assert tallies is not None
            _pool(plan, tallies, message, step)
            return
    walk = apply_walk(vectors, plan.target)
    if tallies and _is_worth_pooling(walk, tallies):
        pooled = Tallies.single(plan, vectors.channels, is_backward=True)
        _pool(plan, tallies, pooled, replace(step, dweight=None, dbias=None))
        tallies = pooled
    _backward(plan, walk, tallies, step)


def _vectorize_forward(plan: Plan, problem: Problem) -> tuple[Vectors, bool]:
    """Also whether the mask takes a launch of its own. A thread, or two that can shuffle, must fill each byte."""
    if problem.mask is not None and problem.x.itemsize < 8:
        vectors = vectorize(problem, 8)
        if vectors.vec == 8 and not vectors.is_ragged:
            return replace(vectors, vec=4) if plan.target.arch and problem.x.itemsize > 2 else vectors, False
    return vectorize(replace(problem, mask=None)), problem.mask is not None


def _is_worth_pooling(walk: Walk, tallies: Tallies) -> bool:
    """Else each group of the second pass merges the tallies for itself."""
    merged_bytes = walk.grid.groups * walk.columns * (tallies.sources - 1) * 16
    # The groups of planes add counts as reals, which would round those of many ranks.
    rounds_counts = walk.vectors.problem.has_planes and tallies.sources > 1 and _has_wide_counts(tallies)
    return not walk.can_merge(tallies.sources) or merged_bytes > _MERGES_IN_PLACE or rounds_counts


def _has_wide_counts(tallies: Tallies | None) -> bool:
    return tallies is not None and tallies.counts is not None and tallies.counts.dtype == int64


def _tallies(plan: Plan, walk: Walk) -> Tallies | None:
    """Room for each part's tallies, unless they never leave its group."""
    if walk.phase != GATHER and walk.cluster == 1 and not walk.rounds:
        return None
    sources, channels = walk.sources, walk.vectors.channels
    if walk.vectors.problem.is_backward:
        return Tallies(plan.empty((sources, 2, channels), plan.real))
    counts = plan.empty((sources, channels), int64 if _is_huge(walk) else int32)
    return Tallies(plan.empty((sources, 3, channels), plan.real), counts)


def _forward(plan: Plan, walk: Walk, tallies: Tallies | None, step: Forward, counts_batch: bool = False) -> None:
    problem = walk.vectors.problem
    if walk.phase == GATHER:
        # The first pass is the same whatever follows it, and is compiled once.
        problem = Problem({"x": problem.x}, problem.lengths)
        step = replace(_NO_STEP, batches=step.batches)
    plan.launch(
        FORWARD,
        walk.grid,
        _constants(walk, problem, tallies),
        **_arguments(walk, problem, tallies, ("x", "residual", "out")),
        weight=step.weight,
        bias=step.bias,
        mean=step.mean,
        var=step.var,
        saved=step.saved,
        batches=step.batches,
        counts_batch=int(counts_batch),
        cumulative=int(step.momentum is None),
        momentum=step.momentum or 0.0,
        eps=step.eps,
    )


def _backward(plan: Plan, walk: Walk, tallies: Tallies | None, step: Backward) -> None:
    problem = walk.vectors.problem
    dresidual = problem.tensors.get("dresidual")
    arguments = _arguments(walk, problem, tallies, ("x", "dy", "residual", "dx"))
    plan.launch(
        BACKWARD,
        walk.grid,
        _constants(walk, problem, tallies) | {"COUPLED": step.is_coupled},
        **arguments | ({"dx_strides": dresidual.strides} if dresidual else {}),
        dresidual=dresidual,
        saved=step.saved,
        dweight=step.dweight,
        dbias=step.dbias,
    )


def _pool(
    plan: Plan, tallies: Tallies, pooled: Tallies | None, step: Backward | None = None, batches: View | None = None
) -> None:
    threads, channels = min(_GROUP, plan.target.max_threads), tallies.sums.shape[2]
    columns = min(channels, 4 if tallies.sources > threads else 8 if tallies.sources > 64 else 32)
    board = board_bytes(threads, 1, plan.real, step is not None)
    plan.launch(
        POOL,
        Grid(ceil_div(channels, columns), threads, shared_bytes=board, early=True),
        {"BACKWARD": step is not None, "WIDE_INDICES": True, "WIDE_COUNTS": True},
        **_table(tallies, channels),
        pooled=pooled.sums if pooled else None,
        pooled_counts=pooled.counts if pooled else None,
        pooled_table=_table(pooled, channels)["table"],
        across=columns,
        batches=batches,
        saved=step.saved if step else None,
        dweight=step.dweight if step else None,
        dbias=step.dbias if step else None,
    )


def _constants(walk: Walk, problem: Problem, tallies: Tallies | None) -> dict[str, int]:
    vectors, is_padded = walk.vectors, problem.lengths is not None
    return {
        "PHASE": walk.phase,
        "COOPERATIVE": walk.rounds > 0,
        "BACKWARD": problem.is_backward,
        "PLANES": problem.has_planes,
        "VEC": vectors.vec,
        "ITEMS": walk.items,
        "STACKED": problem.x.shape[0] > 1 or problem.has_planes or is_padded,
        "WIDE_INDICES": _is_huge(walk),
        "WIDE_COUNTS": _has_wide_counts(tallies),
        "RAGGED": vectors.is_ragged,
        "PADDED": is_padded,
        "ACTIVATION": ACTIVATIONS.index(problem.activation),
        "RESIDUAL": "residual" in problem.tensors,
        "MASKED": problem.mask is not None,
        "BOARD_BYTES": walk.board_bytes,
    }


def _is_huge(walk: Walk) -> bool:
    table_size = STATISTICS * walk.sources * walk.vectors.channels
    return max(table_size, *map(_reach, walk.vectors.problem.tensors.values())) > _MOST_32_BIT_OFFSET


def _reach(view: View) -> int:
    """No index or offset in a view is larger than this, but for the few steps that a walk may pass its end by."""
    return max(view.size, sum((n - 1) * abs(stride) for n, stride in zip(view.shape, view.strides, strict=True)))


def _arguments(walk: Walk, problem: Problem, tallies: Tallies | None, names: tuple[str, ...]) -> dict[str, Argument]:
    tensors = with_strides({name: problem.tensors.get(name) for name in names})
    others = {"mask": problem.mask, "mask_strides": contiguous_strides(problem.x.shape), "lengths": problem.lengths}
    return {**tensors, **others, **walk.arguments(), **_table(tallies, walk.vectors.channels)}


def _table(tallies: Tallies | None, channels: int) -> dict[str, Argument]:
    if tallies is None:
        return {"sums": None, "counts": None, "table": (0, channels)}
    count_strides = tallies.counts.strides if tallies.counts else ()
    table = tallies.sources, channels, tallies.sums.strides[0], *count_strides
    return {"sums": tallies.sums, "counts": tallies.counts, "table": table}
