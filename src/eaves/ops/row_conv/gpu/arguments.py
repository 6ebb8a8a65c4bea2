"""The constants and arguments that the GPU kernels have in common. The named tuples mirror structs in the .cl files."""

from typing import NamedTuple

from eaves.ops.row_conv.problem import Problem, Sequences, Targets
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.view import View, ceil_div

NO_BOUNDS, LENGTHS, STARTS = range(3)

BLOCK_SIZE = 128


class Strides(NamedTuple):
    sequence: int = 0
    row: int = 0
    channel: int = 0


class Rows(NamedTuple):
    """A `range` of rows, whose ends may be symbols."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Tiling(NamedTuple):
    first_row: int
    stop_row: int
    tile_rows: int
    width: int
    across: int = 1
    stack: int = 1


class _Sequences(NamedTuple):
    count: int  # type: ignore[assignment]
    time: int
    bounds_kind: int
    bound_bytes: int


def grid_of(plan: Plan, threads: int, min_blocks: int = 1) -> Grid:
    block_size = min(BLOCK_SIZE, plan.target.max_threads)
    return Grid(ceil_div(threads, block_size), block_size, min_blocks=min_blocks)


def flags(problem: Problem, accumulate: float, targets: Targets | None = None) -> dict[str, int | str]:
    """The constants that say which options are in use, and in backward which gradients are wanted."""
    return {
        "ACTIVATION": problem.activation.c,
        "ACTIVATED": bool(problem.activation),
        "STATE": problem.state is not None,
        "ACCUMULATES": accumulate != 0,
        "DILATED": problem.is_dilated,
        "LINKED": problem.links is not None,
        **({"ROW_GRADIENTS": targets.wants_rows, "SUMS": targets.wants_sums} if targets else {}),
    }


def inputs(problem: Problem, **more: View | None) -> dict[str, Argument]:
    """The problem's arrays and more, with their strides, the sequences and the activation's slope."""
    views = {"x": problem.x, "state": problem.state, "weight": problem.weight, "bias": problem.bias}
    return {**sequence_arguments(problem.sequences, **views, **more), "slope": problem.activation.slope}


def sequence_arguments(sequences: Sequences, **views: View | None) -> dict[str, Argument]:
    bounds = sequences.starts or sequences.lengths
    kind = STARTS if sequences.starts else LENGTHS if sequences.lengths else NO_BOUNDS
    described = _Sequences(sequences.count, sequences.time, kind, bounds.itemsize if bounds else 0)
    return {**strided(**views), "bounds": bounds, "sequences": described}


def strided(**views: View | None) -> dict[str, Argument]:
    """Each view, and its strides as `name_strides`. An array with fewer axes lacks the first ones."""
    strides = {name: Strides(*(0, 0, 0, *view.strides)[-3:]) if view else Strides() for name, view in views.items()}
    return {**views, **{f"{name}_strides": each for name, each in strides.items()}}
