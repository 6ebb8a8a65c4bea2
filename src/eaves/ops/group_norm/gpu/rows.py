"""The geometry of rows.cl, which serves samples that are gapless rows of short planes."""

from dataclasses import dataclass
from typing import NamedTuple

from eaves.ops.group_norm.gpu.tiling import MOST_STEPS, THREADS
from eaves.ops.group_norm.problem import Problem
from eaves.runtime.gpu.geometry import VECTOR_BYTES, most_lanes, resident_blocks, widest_vector
from eaves.runtime.plan import Grid, Target
from eaves.runtime.view import View, ceil_div, next_power_of_two

_LONGEST_PLANE = 128
_MOST_THREADS = 1024


class Rows(NamedTuple):
    """The kernels' argument. A team takes `steps` samples, which lie `parts` apart."""

    samples: int
    groups: int
    positions: int
    group_size: int
    parts: int
    steps: int


@dataclass(frozen=True)
class RowTeams:
    """One launch of rows.cl."""

    tensors: dict[str, View]
    """As (samples, channels * positions)."""
    vec: int
    team: int
    """The threads that share a group."""
    items: int
    """How many samples a team takes at a time."""
    rows: Rows
    grid: Grid


def row_teams(problem: Problem, target: Target) -> RowTeams | None:
    """The launch, if the planes are short and a group fits in the registers of one block."""
    tensors = problem.as_rows()
    if tensors is None or problem.positions > _LONGEST_PLANE or "dx_addend" in tensors:
        return None
    size, views = problem.group_size, list(tensors.values())
    vec = widest_vector(views, min(most_lanes(views), size & -size))
    if size // vec in (3, 5, 7) and vec <= 2 and all(vec * view.itemsize % 4 == 0 for view in views):
        vec = size  # A team would have idle threads, and more shuffles than values.
    team = next_power_of_two(size // vec)
    if team > min(_MOST_THREADS, target.max_threads):
        return None

    threads = max(team, min(THREADS, target.max_threads))
    is_narrow = vec * problem.x.itemsize < VECTOR_BYTES // 2
    is_large = threads > THREADS
    items = (2 if problem.is_backward or is_large else 3) * (2 if is_narrow else 1)
    has_many_terms = vec > 8 or (vec > 4 and problem.is_backward)
    min_blocks = resident_blocks(target, threads, registers=128 if has_many_terms else 64 if is_large else 80)
    # One wave of blocks takes all samples, so that there are few terms of dweight and dbias to add afterwards.
    teams = min_blocks * target.units * threads // team
    parts = max(min(teams // problem.groups, ceil_div(problem.samples, items)), ceil_div(problem.samples, MOST_STEPS))
    rows = Rows(problem.samples, problem.groups, problem.positions, size, parts, ceil_div(problem.samples, parts))
    grid = Grid(ceil_div(parts * problem.groups * team, threads), threads, min_blocks=min_blocks)
    return RowTeams(tensors, vec, team, items, rows, grid)
