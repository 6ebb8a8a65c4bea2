"""How the threads of a block share its rows: the constants of tiling.cl, chosen by the width of a row."""

from typing import NamedTuple

from eaves.ops.layer_norm.problem import Problem
from eaves.runtime.gpu.geometry import VECTOR_BYTES, WARP, resident_blocks, widest_vector
from eaves.runtime.plan import Target
from eaves.runtime.view import ceil_div, next_power_of_two

_SMALLEST_BLOCK, _BLOCK, _LARGEST_BLOCK = 128, 256, 512
_SCRATCH_BYTES_PER_THREAD = 64
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_FEWEST_NARROW_ITEMS = 6
"""A row's sums cost each thread the same instructions however little it holds, so teams are sized for this many."""


class Tiling(NamedTuple):
    """A team of threads holds `items` vectors each, of one part of a row."""

    vec: int
    team: int
    items: int
    threads: int
    cluster: int
    registers: int
    """What each thread needs so as not to spill."""
    is_columns: bool

    @property
    def part_width(self) -> int:
        return self.team * self.items * (1 if self.is_columns else self.vec)

    @property
    def tile_rows(self) -> int:
        return self.threads // self.team * (self.vec if self.is_columns else 1)

    def resident(self, target: Target) -> int:
        return resident_blocks(target, self.threads, registers=self.registers)


def tile(problem: Problem, target: Target, sums: int = 0) -> Tiling:
    """The tiling for a kernel that adds up this many gradients of parameters. It may cover only a part of a row."""
    views = [problem.in_memory_order(view) for view in problem.tensors.values()]
    vec = widest_vector(views)
    vector_bytes = vec * max(view.itemsize for view in views)
    largest = min(_LARGEST_BLOCK, target.max_threads, target.shared_bytes // _SCRATCH_BYTES_PER_THREAD)
    largest = next_power_of_two(largest + 1) // 2
    usual, most = _items(problem, vector_bytes)
    cluster = 1
    if problem.is_columns:
        # The teams of a block read whole cache lines side by side. A longer row makes do with sectors.
        wide, narrow = (min(nbytes // vector_bytes, 32, largest // 2) for nbytes in (_LINE_BYTES, _SECTOR_BYTES))
        vectors = problem.width
        team = min(next_power_of_two(ceil_div(vectors, usual)), largest // narrow)
        threads = min(max(min(team * wide, _BLOCK), team * narrow, _SMALLEST_BLOCK), largest)
    else:
        vectors = problem.width // vec
        team = next_power_of_two(max(ceil_div(vectors, usual), _smallest_team(problem, vectors, vector_bytes)))
        if team > _BLOCK:
            team = next_power_of_two(ceil_div(vectors, most))
        if largest < team and target.max_cluster > 1:
            largest = min(largest, _BLOCK)  # A second block then loads while the first waits for its cluster.
        if largest < team <= largest * target.max_cluster:
            cluster = team // largest
        team = min(team, largest)
        threads = min(max(team, _SMALLEST_BLOCK), largest)
    needed = ceil_div(vectors, team * cluster)
    items = needed if needed <= most else usual
    return Tiling(vec, team, items, threads, cluster, _registers(problem, vec, items, sums), problem.is_columns)


def _is_narrow(vector_bytes: int) -> bool:
    return vector_bytes < VECTOR_BYTES // 2


def _smallest_team(problem: Problem, vectors: int, vector_bytes: int) -> int:
    """So many threads side by side cover whole sectors with each load, where the row is long enough for that."""
    fewest = 4 if problem.is_backward and vectors >= 6 else min(vectors, 2)
    if not _is_narrow(vector_bytes):
        return fewest
    return min(max(ceil_div(vectors, _FEWEST_NARROW_ITEMS), fewest), WARP if problem.is_backward else WARP // 2)


def _items(problem: Problem, vector_bytes: int) -> tuple[int, int]:
    """How many vectors of each input a thread usually holds, and how many at most."""
    if _is_narrow(vector_bytes) and problem.is_columns:
        return (8, 8) if problem.is_backward else (16, 16)
    if _is_narrow(vector_bytes):
        return (16, 24) if problem.is_backward else (32, 32)
    if problem.is_columns:
        return (4, 4) if problem.is_backward else (6, 8)
    return (3, 4) if problem.is_backward else (5, 8)


def _registers(problem: Problem, vec: int, items: int, sums: int) -> int:
    """An estimate. The tests marked `cards` check that it leaves the benchmark's kernels without spills."""

    def words(*names: str) -> int:
        return sum(ceil_div(vec * problem.tensors[name].itemsize, 4) for name in names if name in problem.tensors)

    real_words = 2 if any(view.itemsize == 8 for view in problem.tensors.values()) else 1
    row_lanes, channel_lanes = (vec, 1) if problem.is_columns else (1, vec)
    statistics = 2 * (1 + problem.options.centres) * row_lanes * real_words
    if problem.is_backward:
        return 40 + statistics + items * (words("s", "dsum") + (vec + sums * channel_lanes) * real_words)
    held = items * max(words("x", "skip"), vec * real_words if items * vec <= 32 else 0)
    # With 32 words, the thread just fits in 64 registers. Any more would cost a multiprocessor a whole block.
    return (28 if held == 32 else 32) + statistics + held
