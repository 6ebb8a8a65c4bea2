"""Which CPU kernels serve a problem, and how their work is cut into tasks."""

from dataclasses import replace
from typing import Any

from eaves.ops.common.activations import IDENTITY
from eaves.ops.common.cpu.columns import TILE
from eaves.ops.common.cpu.lines import Formula
from eaves.ops.common.norm import Phase
from eaves.ops.group_norm.cpu import small_kernels
from eaves.ops.group_norm.cpu.columns import Division, columns
from eaves.ops.group_norm.cpu.planes import planes
from eaves.ops.group_norm.problem import Backward, Forward, Problem, Statistics
from eaves.runtime.dtypes import float64
from eaves.runtime.plan import Argument, Plan, Tasks
from eaves.runtime.symbolic import lcm
from eaves.runtime.view import View, ceil_div

# A tile is one task if it stays in the cache between its passes, and there are enough for the threads.
_LARGEST_TILE_BYTES = 2 << 20
_FEW_TILES = 16
_PART_BYTES = 256 << 10
_MOST_TASKS = 128
_FEWEST_ROWS = 64
_SHORTEST_PLANE = 16


def forward(plan: Plan, problem: Problem, step: Forward) -> None:
    """Plan the launches that write `out`, and the statistics if `step` has room for them."""
    size = Statistics.size(problem.samples, problem.groups, problem.channels)
    saved = step.saved or Statistics.within(plan.empty((size,), plan.real), problem.channels)
    _spread(plan, step.weight, step.bias, saved.weight.unsqueeze(1), saved.bias.unsqueeze(1))
    _Tiling(plan, problem, saved).launch_passes(None)


def backward(plan: Plan, problem: Problem, step: Backward) -> None:
    """Plan the launches that write the gradients."""
    tiling = _Tiling(plan, problem, step.saved)
    if not step.has_parameter_gradients:
        return tiling.launch_passes(None)
    terms = plan.empty((tiling.runs * tiling.parts, 2, problem.channels * tiling.repeat), float64)
    tiling.launch_passes(terms)
    terms = terms.reshape((*terms.shape[:2], problem.channels, tiling.repeat)).permute((0, 3, 1, 2))
    tasks = Tasks(ceil_div(problem.channels, small_kernels.TASK), terms.nbytes)
    return plan.launch(small_kernels.parameter_gradients, tasks, terms=terms, dweight=step.dweight, dbias=step.dbias)


class _Tiling:
    """Cuts each sample into tiles, and each tile into parts. A task is one part of one tile, in a run of samples."""

    def __init__(self, plan: Plan, problem: Problem, saved: Statistics) -> None:
        self._plan, self._problem, self._saved = plan, problem, saved
        rows = problem.as_rows() if problem.has_planes and problem.positions < _SHORTEST_PLANE else None
        self._has_planes = problem.has_planes and rows is None
        # Where very short planes pass for one row, each channel has this many columns.
        self.repeat = 1 if rows is None else problem.positions
        if self._has_planes:
            self._tensors = {name: _by_group(view, problem.groups) for name, view in problem.tensors.items()}
            self._tiles, self._pieces, self._band_width = problem.groups, 1, problem.positions
            most_parts = problem.group_size
        else:
            views = {name: view.unsqueeze(1) for name, view in rows.items()} if rows else problem.as_columns()
            self._tensors = {name: view.unsqueeze(0) for name, view in views.items()}
            width = problem.channels * self.repeat
            self._band_width = _band_width(width, width // problem.groups, plan.lanes)
            self._pieces = ceil_div(self._band_width, TILE)
            self._tiles = ceil_div(width, self._band_width) * self._pieces
            most_parts = problem.positions // self.repeat // _FEWEST_ROWS

        tiles = problem.samples * self._tiles
        tile_bytes = ceil_div(problem.x.nbytes, tiles)
        stays_whole = tiles >= _FEW_TILES and tile_bytes <= _LARGEST_TILE_BYTES
        self.parts = (
            1 if stays_whole else max(min(tile_bytes // _PART_BYTES, ceil_div(_MOST_TASKS, tiles), most_parts), 1)
        )
        self._samples = 1 if self._has_planes else max(_PART_BYTES // tile_bytes, 1)
        self.runs = ceil_div(problem.samples, self._samples)

    def launch_passes(self, terms: View | None) -> None:
        plan, problem, saved = self._plan, self._problem, self._saved
        count, sources = problem.samples * problem.groups, self.parts * self._pieces
        groups: dict[str, Argument] = {
            "mean": saved.mean,
            "var": saved.var,
            "corrections": plan.empty((count, 2), plan.real) if problem.is_backward else None,
            "partials": plan.empty((count, sources, 2 if problem.is_backward else 4), float64) if sources > 1 else None,
            "size": problem.group_size,
            "eps": problem.eps,
        }
        weight, bias = saved.weight, saved.bias
        if self.repeat > 1:
            weights, biases = (plan.empty((problem.channels, self.repeat), plan.real) for _ in range(2))
            _spread(plan, weight, bias, weights, biases)
            weight, bias = weights.reshape((weights.size,)), biases.reshape((biases.size,))
        arguments = {**groups, "weight": weight, "bias": bias}

        self._launch(Phase.BOTH if sources == 1 and problem.has_results else Phase.REDUCE, arguments | {"terms": terms})
        if sources > 1 and problem.has_results:
            plan.launch(small_kernels.merge, Tasks(ceil_div(count, small_kernels.TASK), 0), **groups)
            self._launch(Phase.APPLY, arguments | {"terms": None})

    def _launch(self, phase: Phase, arguments: dict[str, Argument]) -> None:
        plan, problem, tensors = self._plan, self._problem, self._tensors
        results = [view for name, view in tensors.items() if name in ("out", "dx", "dresidual")]
        is_aligned = tensors["x"].shape[-1] % plan.lanes == self._band_width % plan.lanes == 0
        is_large = plan.bypasses_cache(sum(view.nbytes for view in results), problem.group_size * problem.x.itemsize)
        nontemporal = is_aligned and is_large and all(view.has_vectors(plan.lanes) for view in results)
        formula = Formula(problem.activation.generic, True, is_aligned, nontemporal)
        if phase == Phase.REDUCE and not problem.is_backward:
            # The first pass is the same whatever follows it, and is compiled once.
            tensors, formula = {"x": tensors["x"]}, replace(formula, activation=IDENTITY, nontemporal=False)
        group_width = problem.group_channels * self.repeat
        division = Division(group_width, self._band_width, self._pieces, self.parts, self._samples)
        geometry: dict[str, Argument] = {"parts": self.parts} if self._has_planes else {"division": division}
        constants: dict[str, Any] = {"formula": formula, "phase": phase}
        if self._has_planes:
            # Fetching the next group early slows a tensor that is in the cache already.
            constants["prefetches"] = phase == Phase.BOTH and plan.bypasses_cache(problem.x.nbytes)
            # A part of a plane might not fill a vector.
            constants["overlaps"] = phase == Phase.BOTH and not is_aligned and problem.positions > plan.lanes
        plan.launch(
            planes if self._has_planes else columns,
            Tasks(self.runs * self.parts * self._tiles, problem.nbytes),
            constants,
            **tensors,
            **geometry,
            **arguments,
            slope=problem.activation.slope,
        )


def _by_group(view: View, groups: int) -> View:
    """As (samples, channels of a group, groups, positions)."""
    (samples, channels, positions), (sample, channel, _) = view.shape, view.strides
    width = channels // groups
    return view.with_axes((samples, width, groups, positions), (sample, channel, channel * width, 1))


def _band_width(width: int, group_width: int, lanes: int) -> int:
    """As many whole groups as fit in a tile, and whole vectors too if that can be; or else one group."""
    if width <= TILE:
        return width
    both = lcm(group_width, lanes)
    return TILE // both * both or TILE // group_width * group_width or group_width


def _spread(plan: Plan, weight: View | None, bias: View | None, weights: View, biases: View) -> None:
    tasks = Tasks(ceil_div(weights.shape[0], small_kernels.TASK), 0)
    plan.launch(small_kernels.spread, tasks, weight=weight, bias=bias, weights=weights, biases=biases)
