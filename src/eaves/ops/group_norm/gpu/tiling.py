"""How a GPU's blocks and threads divide a problem: vectors, tiles and parts. tiling.cl has the picture."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from eaves.ops.common.norm import Phase
from eaves.ops.group_norm.problem import Problem
from eaves.runtime.dtypes import DType
from eaves.runtime.gpu.geometry import VECTOR_WIDTHS, most_lanes, resident_blocks, shared_per_block
from eaves.runtime.plan import Grid, Target
from eaves.runtime.symbolic import cheapest, gcd, log2, maximum, minimum, traceable
from eaves.runtime.view import ceil_div

THREADS = 256
MOST_STEPS = 512
"""A thread adds no more vectors than this in the compute type."""

_MOST_CLUSTER = 8
_SMALL_CLUSTER, _MOST_STEPS_IN_LARGE_CLUSTER = 2, 11
"""A larger cluster of columns waits so long for its blocks that it must keep all of its tile in shared memory."""
_PLANE_REDUCE_STEPS = 32
_NARROWEST_TILE_BYTES = 128
_SECTOR_BYTES = 32


class Budget(NamedTuple):
    """What suits one form of the kernels, as measured on an H100 and an H200."""

    registers: int
    items: int
    """How many steps a thread loads before it uses the first."""
    steps: int
    """The best number for a thread. With fewer, the merges between the passes take too much of a block's time."""
    most_fused_steps: int
    """With more, too little of the tile stays on the chip, and two launches are faster."""


class Division(NamedTuple):
    """A tiling as the kernels take it."""

    channels: int
    """Of one tile."""
    folds: int
    down: int
    parts: int
    steps: int
    """Of one thread."""
    cached_steps: int
    neighbours: int
    """How many tiles interleave in memory."""
    pieces: int


@dataclass(frozen=True)
class Vectors:
    """A problem, with how many elements its threads move at a time."""

    problem: Problem
    real: DType
    threads: int
    arch: int
    vec: int
    folds: int = 1
    is_ragged: bool = False

    @property
    def own(self) -> int:
        """The channels that one thread has."""
        return 1 if self.problem.has_planes else self.vec

    @property
    def rows(self) -> int:
        """The most that a column has."""
        positions = self.problem.positions
        if not self.problem.has_planes:
            return positions // self.folds
        return ceil_div(positions + self.vec - gcd(positions, self.vec), self.vec)

    @property
    def step_bytes(self) -> int:
        """What a thread reads in both passes, at each step."""
        return self.vec * sum(view.itemsize for view in self.problem.only("x", "dy").tensors.values())

    @property
    def budget(self) -> Budget:
        problem, has_addend = self.problem, "dx_addend" in self.problem.tensors
        if not problem.has_planes and problem.is_backward:
            items = 2 if "residual" in problem.tensors or has_addend or self.arch >= 120 else 4  # More would spill.
            return Budget(registers=128, items=items, steps=20, most_fused_steps=26)
        if not problem.has_planes:
            return Budget(registers=128, items=4 if "residual" in problem.tensors else 8, steps=22, most_fused_steps=50)
        if problem.is_backward:
            items, steps = (2, 6) if self.is_ragged or has_addend else (4, 8)
            return Budget(registers=80, items=items, steps=steps, most_fused_steps=24)
        # Volta spills with 64 registers.
        return Budget(registers=80 if self.is_ragged or self.arch == 70 else 64, items=4, steps=9, most_fused_steps=24)

    @property
    def tile_widths(self) -> list[int]:
        """How many channels a tile may have, rising: whole vectors, and whole groups or an equal share of one."""
        problem = self.problem
        if self.folds > 1:
            return [problem.channels] if problem.channels * self.folds <= self.threads else []
        widths = range(self.own, min(self.threads, problem.samples * problem.channels) + 1, self.own)
        return [n for n in widths if n % problem.group_channels == 0 or problem.group_channels % n == 0]


def vectorize(problem: Problem, real: DType, threads: int, arch: int) -> Vectors:
    """The widest vectors that all the tensors allow."""
    views = problem.tensors.values()
    for vec in (n for n in VECTOR_WIDTHS if 1 < n <= most_lanes(views)):
        vectors = Vectors(problem, real, threads, arch, vec)
        if not problem.has_planes:
            vectors = replace(vectors, folds=problem.most_folds(vec // gcd(problem.channels, vec)))
            columns = problem.as_columns(vectors.folds).values()
            if all(view.has_vectors(vec) for view in columns) and vectors.tile_widths:
                return vectors
        elif all(view.has_vectors(vec) for view in views):
            return vectors
        elif all(view.is_contiguous and view.reshape((view.size,)).has_vectors(vec) for view in views):
            return replace(vectors, is_ragged=True)
    return Vectors(problem, real, threads, arch, 1)


def stored_bytes(real: DType, is_backward: bool) -> int:
    """The size of `Stored` in partials.cl."""
    return (2 if is_backward else 4) * real.itemsize


@dataclass(frozen=True)
class Tiling:
    """The geometry of one launch."""

    vectors: Vectors
    phase: Phase
    channels: int
    """Of one tile."""
    parts: int = 1
    """Of one tile. In a fused launch they form a cluster."""
    min_blocks: int = 1
    most_shared_bytes: int = 0
    pieces: int = 1
    """How many parts of the second launch make up one of the first."""

    @property
    def across(self) -> int:
        return self.channels * self.vectors.folds // self.vectors.own

    @property
    def down(self) -> int:
        down = min(self.vectors.threads // self.across, self.vectors.rows)
        # An even number of a plane's vectors fills whole sectors.
        return down - down % 2 if self.vectors.problem.has_planes and 2 < down < self.vectors.rows else down

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors.problem.samples * self.vectors.problem.channels, self.channels)

    @property
    def steps(self) -> int:
        return ceil_div(self.vectors.rows, self.down * self.parts)

    @property
    def busy_share(self) -> float:
        """The share of threads that have work."""
        problem = self.vectors.problem
        filled = problem.samples * problem.channels / (self.tiles * self.channels)
        return filled * self.across * self.down / self.vectors.threads

    @property
    def sources(self) -> int:
        """How many blocks have a share of each group."""
        return self.parts * ceil_div(self.vectors.problem.group_channels, self.channels)

    @property
    def buffer_bytes(self) -> int:
        """The shared memory of groups.cl: an entry for each thread's channels, or five reals for each thread."""
        vectors = self.vectors
        entries = 0 if self.phase == Phase.APPLY else vectors.threads * vectors.own * 9 // 8
        partials = entries * stored_bytes(vectors.real, vectors.problem.is_backward)
        return ceil_div(max(partials, 5 * vectors.threads * vectors.real.itemsize), 128) * 128

    @property
    def cached_steps(self) -> int:
        room = max(self.most_shared_bytes - self.buffer_bytes, 0)
        return min(self.steps, room // (self.vectors.threads * self.vectors.step_bytes))

    @property
    def grid(self) -> Grid:
        return Grid(
            self.tiles * self.parts,
            self.vectors.threads,
            cluster=self.parts if self.phase == Phase.BOTH else 1,
            min_blocks=self.min_blocks,
            shared_bytes=max(self.most_shared_bytes, self.buffer_bytes),
            dependent_launch=self.phase == Phase.APPLY,
        )

    @property
    def division(self) -> Division:
        problem = self.vectors.problem
        interleaves = not problem.has_planes and self.phase != Phase.BOTH and problem.channels % self.channels == 0
        return Division(
            channels=self.channels,
            folds=self.vectors.folds,
            down=self.down,
            parts=self.parts,
            steps=self.steps,
            cached_steps=self.cached_steps,
            neighbours=problem.channels // self.channels if interleaves else 1,
            pieces=self.pieces,
        )


def fused_tiling(vectors: Vectors, target: Target) -> Tiling | None:
    """One launch for both passes, if a tile of whole groups is small enough to stay on the chip between them."""
    whole = [t for t in _tilings(vectors, Phase.BOTH, target) if t.channels % vectors.problem.group_channels == 0]
    wide = [tiling for tiling in whole if _run_bytes(tiling) >= _NARROWEST_TILE_BYTES] or whole[-1:]
    clusters = [n for n in (1, 2, 4, _MOST_CLUSTER) if n <= target.max_cluster]
    candidates = [replace(tiling, parts=cluster) for tiling in wide for cluster in clusters]

    def excess(tiling: Tiling) -> int:
        is_large = tiling.parts > _SMALL_CLUSTER and not vectors.problem.has_planes
        return tiling.steps - (_MOST_STEPS_IN_LARGE_CLUSTER if is_large else vectors.budget.most_fused_steps)

    if not candidates or minimum(tuple(map(excess, candidates))) > 0:
        return None
    best = cheapest(candidates, lambda tiling: _if_within(excess(tiling), _cost(tiling, target)))
    return replace(best, most_shared_bytes=shared_per_block(target, best.min_blocks))


@traceable
def _if_within(excess: int, cost: float) -> float:
    return cost if excess <= 0 else inf


def reduce_tiling(vectors: Vectors, target: Target) -> Tiling:
    """The first of two launches. One wave of blocks leaves least to merge, which matters most for columns."""
    tiling = _streaming(vectors, Phase.REDUCE, target)
    wave = max(tiling.min_blocks * target.units // tiling.tiles, 1)
    most_steps = _PLANE_REDUCE_STEPS if vectors.problem.has_planes else MOST_STEPS
    parts = min(wave, ceil_div(tiling.steps, vectors.budget.items))
    return replace(tiling, parts=max(parts, ceil_div(tiling.steps, most_steps)))


def apply_tiling(vectors: Vectors, first: Tiling, target: Target) -> Tiling:
    """The second launch. Its parts are short, so that all multiprocessors finish together."""
    tiling = _streaming(vectors, Phase.APPLY, target)
    steps = vectors.budget.steps // vectors.budget.items * vectors.budget.items
    steps *= 1 if vectors.problem.has_planes else 2  # A block of columns has many channels' sums to merge first.
    if first.grid.blocks > first.min_blocks * target.units:
        return replace(tiling, parts=ceil_div(tiling.steps, steps))
    pieces = ceil_div(tiling.steps, first.parts * steps)
    return replace(tiling, parts=first.parts * pieces, pieces=pieces)


def _tilings(vectors: Vectors, phase: Phase, target: Target) -> list[Tiling]:
    # The second launch merges partials while its first loads are in flight.
    registers = max(vectors.budget.registers, 80 if phase == Phase.APPLY else 0)
    min_blocks = resident_blocks(target, vectors.threads, registers=registers)
    return [Tiling(vectors, phase, channels, min_blocks=min_blocks) for channels in vectors.tile_widths]


def _streaming(vectors: Vectors, phase: Phase, target: Target) -> Tiling:
    """The tiles of a launch that runs one pass: those that read the longest runs of memory."""
    tilings, problem = _tilings(vectors, phase, target), vectors.problem
    if problem.has_planes:
        return cheapest(tilings, lambda each: _cost(each, target))
    within_sample = [tiling for tiling in tilings if problem.channels % tiling.channels == 0]
    return max(within_sample, key=lambda each: each.busy_share * min(_run_bytes(each), 256 + each.channels / 8))


def _run_bytes(tiling: Tiling) -> int:
    """How much of x a tile has side by side in memory, if that is whole sectors."""
    problem = tiling.vectors.problem
    if problem.has_planes or tiling.channels % problem.channels == 0:
        return tiling.channels * problem.positions * problem.x.itemsize
    nbytes = tiling.channels * problem.x.itemsize
    return nbytes if nbytes % _SECTOR_BYTES == 0 else nbytes // 2


def _cost(tiling: Tiling, target: Target) -> float:
    """A rough relative time. It is low where all threads have work, and about the best number of steps of it."""
    vectors, problem = tiling.vectors, tiling.vectors.problem
    best_steps = _PLANE_REDUCE_STEPS if tiling.phase != Phase.BOTH else vectors.budget.steps
    length = 1 + abs(log2(tiling.steps / best_steps)) / 6
    # A cluster's barrier weighs more on the short blocks of planes.
    exchange = 1 if tiling.parts == 1 else 1.1 + log2(tiling.parts) / (8 if problem.has_planes else 50)
    idle = maximum(target.units / (tiling.tiles * tiling.parts), 1) ** 0.5
    # Neighbouring threads should read whole pairs of sectors.
    if problem.has_planes:
        scatter = 1.2 if tiling.down < min(4, vectors.rows) else 1
    else:
        scatter = 1.1 if _run_bytes(tiling) % (2 * _SECTOR_BYTES) else 1
    return length * exchange * idle * scatter / tiling.busy_share
