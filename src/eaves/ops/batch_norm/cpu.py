"""Which CPU kernels serve a problem, and how their work is cut into tasks."""

import math
from dataclasses import replace
from functools import cache

from eaves.ops.batch_norm import cpu_channels
from eaves.ops.batch_norm.cpu_columns import TILE, columns
from eaves.ops.batch_norm.cpu_lines import APPLY, GATHER, WHOLE, Formula
from eaves.ops.batch_norm.cpu_planes import planes
from eaves.ops.batch_norm.problem import STATISTICS, Backward, Forward, Problem, Tallies
from eaves.runtime.copy import gapless
from eaves.runtime.dtypes import float64, int64
from eaves.runtime.plan import Argument, Plan, Tasks
from eaves.runtime.view import View, ceil_div, next_power_of_two

# A channel is one task if it stays in the cache between its passes, and there are enough for the threads.
_LARGEST_CHANNEL_BYTES = 2 << 20
_FEW_CHANNELS = 16
_PART_BYTES = 256 << 10
_MOST_TASKS = 128
_FEWEST_ROWS = 64
_SHORTEST_TASK = 32
_NARROW_VECTORS = 4
_SHORTEST_PLANE = 128
_MANY_SAMPLES = 256

Arguments = dict[str, Argument]


def forward(plan: Plan, problem: Problem, step: Forward, tallies: Tallies | None) -> None:
    walk = _Walk(plan, problem, is_coupled=False)
    batches = step.batches and step.batches.reshape((1,))
    if batches is not None:
        plan.launch(cpu_channels.count_batch, Tasks(1, 0), batches=batches)
    saved = step.saved or plan.empty((STATISTICS, problem.channels), plan.real)
    channels: Arguments = {"saved": saved, "weight": step.weight, "bias": step.bias, "mean": step.mean, "var": step.var}
    channels |= {"batches": batches if step.momentum is None else None, "momentum": step.momentum, "eps": step.eps}

    gathers = step.uses_batch and tallies is None
    if gathers and walk.is_whole:
        walk.launch(WHOLE, None, channels)
    else:
        _settle(plan, problem, walk.gather({"saved": None}) if gathers else tallies, None, channels)
        walk.launch(APPLY, None, {"saved": saved})
    if problem.mask is not None and walk.problem.mask is None:
        out = problem.tensors["out"]
        tasks = Tasks(ceil_div(problem.mask.size, cpu_channels.MASK_BYTES), out.nbytes)
        plan.launch(cpu_channels.pack_mask, tasks, out=out.reshape((out.size,)), mask=problem.mask)


def summarise(plan: Plan, problem: Problem, message: Tallies) -> None:
    nothing: Arguments = {"saved": None}
    _settle(plan, problem, _Walk(plan, problem, is_coupled=False).gather(nothing), message, nothing)


def backward(plan: Plan, problem: Problem, step: Backward, tallies: Tallies | None, message: Tallies | None) -> None:
    walk = _Walk(plan, problem, step.is_coupled)
    saved: Arguments = {"saved": step.saved}
    channels = saved | {"dweight": step.dweight, "dbias": step.dbias}
    gathers = tallies is None and (step.is_coupled or step.has_parameter_gradients or message is not None)
    if gathers and walk.is_whole and message is None:
        return walk.launch(WHOLE, None, channels)
    pooled = Tallies.single(plan, problem.channels, is_backward=True) if step.is_coupled else message
    if gathers or tallies:
        _settle(plan, problem, walk.gather(saved) if gathers else tallies, pooled, channels)
    if step.is_coupled or not gathers:
        walk.launch(APPLY, pooled, saved)
    return None


class _Walk:
    def __init__(self, plan: Plan, problem: Problem, is_coupled: bool) -> None:
        # With short planes, each column passes for a channel, and `repeat` of them make up a real one.
        self._repeat = problem.x.shape[2] if _has_short_planes(problem) else 1
        problem = problem.as_samples() if self._repeat > 1 else problem
        self._plan, self._channels, self._by_column = plan, problem.channels, cache(self._for_each_column)
        self._folds = _folds(plan, problem)
        problem = problem.folded(self._folds)
        if problem.has_planes:
            problem = problem.viewed(problem.x.shape[:3], lambda strides: strides[:3])
        self._has_planes = problem.x.ndim == 3
        outer, groups, middle, *width = problem.x.shape
        self._tiles = groups * math.prod(ceil_div(each, TILE) for each in width)

        tile_bytes = problem.x.nbytes // self._tiles
        has_enough = self._tiles >= _FEW_CHANNELS and tile_bytes <= _LARGEST_CHANNEL_BYTES
        self.is_whole = self._has_planes and (has_enough or tile_bytes <= _PART_BYTES)
        most = min(ceil_div(_MOST_TASKS, self._tiles), outer * middle // _FEWEST_ROWS)
        self._parts = max(min(tile_bytes // _PART_BYTES, most), 1)

        results = [view for name, view in problem.tensors.items() if name in ("out", "dx", "dresidual")]
        is_aligned = problem.x.shape[-1] % plan.lanes == 0 and not (self._has_planes and problem.lengths)
        is_large = plan.streams(sum(view.nbytes for view in results), middle * math.prod(width) * problem.x.itemsize)
        streams = is_aligned and is_large and all(view.has_vectors(plan.lanes) for view in results)
        self._formula = Formula(problem.activation, is_coupled, is_aligned, streams)
        fills_bytes = is_aligned and plan.lanes >= 8 and problem.lengths is None
        self.problem = problem if problem.is_backward or fills_bytes else replace(problem, mask=None)

    def gather(self, channels: Arguments) -> Tallies:
        plan, sources, is_backward = self._plan, self._parts * self._folds, self.problem.is_backward
        sums = plan.empty((sources, 2 if is_backward else 3, self._channels), float64)
        tallies = Tallies(sums, None if is_backward else plan.empty((sources, 1), int64))
        self.launch(GATHER, tallies, channels)
        if self._repeat == 1:
            return tallies
        size, counts = self._channels // self._repeat, tallies.counts
        sums = gapless(plan, sums.reshape((*sums.shape[:2], size, self._repeat)).permute((0, 3, 1, 2)))
        counts = counts and gapless(plan, _repeated(counts, 1, self._repeat))
        sources *= self._repeat
        return Tallies(sums.reshape((sources, *sums.shape[2:])), counts and counts.reshape((sources, 1)))

    def launch(self, phase: str, tallies: Tallies | None, channels: Arguments) -> None:
        problem, formula, parts = self.problem, self._formula, 1 if phase == WHOLE else self._parts
        if phase == APPLY and self._has_planes and problem.x.shape[2] >= _SHORTEST_TASK:
            parts = max(parts, problem.x.shape[0])  # With a plane each, the tasks run along memory.
        if phase == GATHER and not problem.is_backward:
            # The first pass is the same whatever follows it, and is compiled once.
            problem = Problem({"x": problem.x}, problem.lengths)
            formula = replace(formula, activation=None, streams=False)
        sums, saved = tallies.sums if tallies else None, channels["saved"]
        if self._repeat > 1:
            sums = self._by_column(sums) if sums and phase == APPLY else sums
            channels = {"saved": saved and self._by_column(saved)}
        self._plan.launch(
            planes if self._has_planes else columns,
            Tasks(self._tiles * parts, problem.nbytes),
            {"formula": formula, "phase": phase},
            **problem.tensors,
            lengths=problem.lengths,
            mask=problem.mask,
            sums=sums,
            counts=tallies.counts if tallies else None,
            parts=parts,
            **({} if self._has_planes else {"folds": self._folds}),
            **channels,
        )

    def _for_each_column(self, view: View) -> View:
        """From a number for each channel, along the last axis."""
        return gapless(self._plan, _repeated(view, view.ndim, self._repeat)).reshape((*view.shape[:-1], self._channels))


def _has_short_planes(problem: Problem) -> bool:
    """Too short to read well, and in enough samples to pay for a tally of each column."""
    outer, _, middle, _ = problem.x.shape
    return problem.has_gapless_planes and middle < _SHORTEST_PLANE and outer >= min(4 * middle, _MANY_SAMPLES)


def _repeated(view: View, axis: int, count: int) -> View:
    """With a new axis, along which each element comes `count` times."""
    widened = view.unsqueeze(axis)
    return widened.with_axes((*view.shape[:axis], count, *view.shape[axis:]), widened.strides)


def _folds(plan: Plan, problem: Problem) -> int:
    """Enough to fill whole vectors, and a few of them."""
    _, groups, _, lanes = problem.x.shape
    if problem.has_planes or groups > 1:
        return 1
    wanted = max(plan.lanes // math.gcd(lanes, plan.lanes), next_power_of_two(_NARROW_VECTORS * plan.lanes // lanes))
    return problem.most_folds(wanted) if wanted * lanes <= TILE else 1


def _settle(plan: Plan, problem: Problem, tallies: Tallies | None, pooled: Tallies | None, channels: Arguments) -> None:
    plan.launch(
        cpu_channels.settle,
        Tasks(ceil_div(problem.channels, cpu_channels.CHANNELS), tallies.sums.nbytes if tallies else 0),
        sums=tallies.sums if tallies else None,
        counts=tallies.counts if tallies else None,
        pooled=pooled.sums if pooled else None,
        pooled_counts=pooled.counts if pooled else None,
        size=problem.channels,
        **channels,
    )
