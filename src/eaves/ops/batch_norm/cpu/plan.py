"""Which CPU kernels serve a problem, and how their work is cut into tasks."""

import math
from dataclasses import replace

from eaves.ops.batch_norm.cpu import channels as cpu_channels
from eaves.ops.batch_norm.cpu.columns import columns
from eaves.ops.batch_norm.cpu.planes import planes
from eaves.ops.batch_norm.cpu.short_planes import short_planes
from eaves.ops.batch_norm.problem import STATISTICS, Backward, Forward, Partials, Problem
from eaves.ops.common.activations import IDENTITY
from eaves.ops.common.cpu.columns import TILE
from eaves.ops.common.cpu.lines import Formula
from eaves.ops.common.norm import Phase
from eaves.runtime.dtypes import float64, int64
from eaves.runtime.plan import Argument, CpuKernel, Plan, Tasks
from eaves.runtime.symbolic import gcd, lcm
from eaves.runtime.view import ceil_div, next_power_of_two

# A channel is one task if it stays in the cache between its passes, and there are enough for the threads.
_LARGEST_CHANNEL_BYTES = 2 << 20
_FEW_CHANNELS = 16
_PART_BYTES = 256 << 10
_MOST_TASKS = 128
_FEWEST_ROWS = 64
_SHORTEST_TASK = 32
_NARROW_VECTORS = 4
_SHORTEST_PLANE = 128
_SHORTEST_UNCACHED_PLANE = 256
_PLACES_PER_SAMPLE = 16

Arguments = dict[str, Argument]


def forward(plan: Plan, problem: Problem, step: Forward, partials: Partials | None) -> None:
    tiling = _Tiling(plan, problem, is_coupled=False)
    batches = step.batches_tracked and step.batches_tracked.reshape((1,))
    if batches is not None:
        plan.launch(cpu_channels.count_batch, Tasks(1, 0), batches_tracked=batches)
    saved = step.saved or plan.empty((STATISTICS, problem.channels), plan.real)
    channels: Arguments = {
        "saved": saved,
        "weight": step.weight,
        "bias": step.bias,
        "running_mean": step.running_mean,
        "running_var": step.running_var,
        "batches_tracked": batches if step.momentum is None else None,
        "momentum": step.momentum,
        "eps": step.eps,
    }

    reduces = step.uses_batch and partials is None
    if reduces and tiling.runs_both_passes:
        tiling.launch(Phase.BOTH, None, channels)
    else:
        _finalize(plan, problem, tiling.reduce({"saved": None}) if reduces else partials, None, channels)
        tiling.launch(Phase.APPLY, None, {"saved": saved})
    if (unpacked := tiling.problem.tensors.get("mask_bytes")) and problem.mask:
        tasks = Tasks(ceil_div(problem.mask.size, cpu_channels.MASK_BYTES), unpacked.nbytes)
        plan.launch(cpu_channels.pack_mask, tasks, mask_bytes=unpacked.reshape((unpacked.size,)), mask=problem.mask)


def summarise(plan: Plan, problem: Problem, message: Partials) -> None:
    nothing: Arguments = {"saved": None}
    _finalize(plan, problem, _Tiling(plan, problem, is_coupled=False).reduce(nothing), message, nothing)


def backward(plan: Plan, problem: Problem, step: Backward, partials: Partials | None, message: Partials | None) -> None:
    tiling = _Tiling(plan, problem, step.is_coupled)
    saved: Arguments = {"saved": step.saved}
    channels = saved | {"dweight": step.dweight, "dbias": step.dbias}
    reduces = partials is None and (step.is_coupled or step.has_parameter_gradients or message is not None)
    if reduces and tiling.runs_both_passes and message is None:
        return tiling.launch(Phase.BOTH, None, channels)
    merged = Partials.single(plan, problem.channels, is_backward=True) if step.is_coupled else message
    if reduces or partials:
        _finalize(plan, problem, tiling.reduce(saved) if reduces else partials, merged, channels)
    if step.is_coupled or not reduces:
        tiling.launch(Phase.APPLY, merged, saved)
    return None


class _Tiling:
    """Cuts a problem into tiles of channels, and each tile into parts. A task is one part of one tile."""

    def __init__(self, plan: Plan, problem: Problem, is_coupled: bool) -> None:
        self._plan, self._channels, self._folds, tile = plan, problem.channels, _folds(plan, problem), TILE
        self._kernel: CpuKernel
        self._geometry: Arguments
        if _has_short_planes(plan, problem):
            tile = _tile_of_planes(plan, problem.extents.middle)
            self._kernel, self._geometry = short_planes, {"plane": problem.extents.middle, "tile": tile}
            problem = problem.as_samples()
        elif problem.has_planes:
            self._kernel, self._geometry = planes, {}
            problem = problem.viewed(problem.x.shape[:3], lambda strides: strides[:3])
        else:
            self._kernel, self._geometry = columns, {"folds": self._folds}
            problem = problem.folded(self._folds)
        outer, groups, middle, *width = problem.x.shape
        self._tiles = groups * math.prod(ceil_div(each, tile) for each in width)

        tile_bytes = problem.x.nbytes // self._tiles
        has_enough = self._tiles >= _FEW_CHANNELS and tile_bytes <= _LARGEST_CHANNEL_BYTES
        self.runs_both_passes = self._kernel is not columns and (has_enough or tile_bytes <= _PART_BYTES)
        most = min(ceil_div(_MOST_TASKS, self._tiles), outer * middle // _FEWEST_ROWS)
        self._parts = max(min(tile_bytes // _PART_BYTES, most), 1)

        results = [view for name, view in problem.tensors.items() if name in ("out", "dx", "dresidual")]
        has_whole_vectors = problem.x.shape[-1] % plan.lanes == tile % plan.lanes == 0
        is_aligned = has_whole_vectors and not (self._kernel is planes and problem.lengths)
        is_large = plan.bypasses_cache(
            sum(view.nbytes for view in results), middle * math.prod(width) * problem.x.itemsize
        )
        nontemporal = is_aligned and is_large and all(view.has_vectors(plan.lanes) for view in results)
        self._formula = Formula(problem.activation.generic, is_coupled, is_aligned, nontemporal)
        fills_bytes = is_aligned and plan.lanes >= 8 and problem.lengths is None
        self.problem = problem if problem.is_backward or fills_bytes else problem.with_unpacked_mask(plan)

    def reduce(self, channels: Arguments) -> Partials:
        plan, sources, is_backward = self._plan, self._parts * self._folds, self.problem.is_backward
        sums = plan.empty((sources, 2 if is_backward else 3, self._channels), float64)
        partials = Partials(sums, None if is_backward else plan.empty((sources, 1), int64))
        self.launch(Phase.REDUCE, partials, channels)
        return partials

    def launch(self, phase: Phase, partials: Partials | None, channels: Arguments) -> None:
        problem, formula, parts = self.problem, self._formula, 1 if phase == Phase.BOTH else self._parts
        if phase == Phase.APPLY and self._kernel is planes and problem.x.shape[2] >= _SHORTEST_TASK:
            parts = max(parts, problem.x.shape[0])  # With a plane each, the tasks run along memory.
        if phase == Phase.REDUCE and not problem.is_backward:
            # The first pass is the same whatever follows it, and is compiled once.
            problem = Problem({"x": problem.x}, problem.lengths)
            formula = replace(formula, activation=IDENTITY, nontemporal=False)
        self._plan.launch(
            self._kernel,
            Tasks(self._tiles * parts, problem.nbytes),
            {"formula": formula, "phase": phase},
            **problem.tensors,
            lengths=problem.lengths,
            mask=problem.mask,
            slope=problem.activation.slope,
            sums=partials.sums if partials else None,
            counts=partials.counts if partials else None,
            parts=parts,
            **self._geometry,
            **channels,
        )


def _has_short_planes(plan: Plan, problem: Problem) -> bool:
    """Too short to read well, and in enough samples to pay for a partial of each place."""
    samples, _, plane, _ = problem.x.shape
    shortest = _SHORTEST_PLANE if problem.x.nbytes <= plan.target.cache_bytes // 4 else _SHORTEST_UNCACHED_PLANE
    return problem.has_gapless_planes and plane < shortest and plane <= samples * _PLACES_PER_SAMPLE


def _tile_of_planes(plan: Plan, plane: int) -> int:
    """The columns of as many planes as fit, and whole vectors of them if that fits too."""
    grain = lcm(plane, plan.lanes)
    return TILE - TILE % (grain if grain <= TILE else plane)


def _folds(plan: Plan, problem: Problem) -> int:
    """Enough to fill whole vectors, and a few of them."""
    _, groups, _, lanes = problem.x.shape
    if problem.has_planes or groups > 1:
        return 1
    wanted = max(plan.lanes // gcd(lanes, plan.lanes), next_power_of_two(_NARROW_VECTORS * plan.lanes // lanes))
    return problem.most_folds(wanted) if wanted * lanes <= TILE else 1


def _finalize(
    plan: Plan, problem: Problem, partials: Partials | None, merged: Partials | None, channels: Arguments
) -> None:
    plan.launch(
        cpu_channels.finalize,
        Tasks(ceil_div(problem.channels, cpu_channels.CHANNELS), partials.sums.nbytes if partials else 0),
        sums=partials.sums if partials else None,
        counts=partials.counts if partials else None,
        merged_sums=merged.sums if merged else None,
        merged_counts=merged.counts if merged else None,
        size=problem.channels,
        **channels,
    )
