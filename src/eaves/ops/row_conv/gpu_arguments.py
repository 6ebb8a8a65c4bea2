"""The constants and arguments that the GPU kernels have in common."""

from eaves.ops.row_conv.problem import Problem, Sequences, Targets
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.view import View, ceil_div

NO_BOUNDS, LENGTHS, STARTS = range(3)

GROUP = 128


def grid_of(plan: Plan, threads: int, resident: int = 1) -> Grid:
    group = min(GROUP, plan.target.max_threads)
    return Grid(ceil_div(threads, group), group, resident=resident)


def flags(problem: Problem, accumulate: float, targets: Targets | None = None) -> dict[str, int]:
    common = {"SILU": problem.silu, "STATE": problem.state is not None, "BLENDS": accumulate != 0}
    return {**common, **({"ROW_GRADIENTS": targets.wants_rows, "SUMS": targets.wants_sums} if targets else {})}


def inputs(problem: Problem, **more: View | None) -> dict[str, Argument]:
    views = {"x": problem.x, "state": problem.state, "weight": problem.weight, "bias": problem.bias}
    return sequence_arguments(problem.sequences, **views, **more)


def sequence_arguments(sequences: Sequences, **views: View | None) -> dict[str, Argument]:
    bounds = sequences.starts or sequences.lengths
    kind = STARTS if sequences.starts else LENGTHS if sequences.lengths else NO_BOUNDS
    cut = (sequences.count, sequences.time, kind, bounds.itemsize if bounds else 0)
    return {**strided(**views), "bounds": bounds, "cut": cut}


def strided(**views: View | None) -> dict[str, Argument]:
    """Each view, with its strides as those of an array of rows."""
    strides = {f"{name}_strides": (0, 0, 0, *(view.strides if view else ()))[-3:] for name, view in views.items()}
    return {**views, **strides}
