"""How a GPU's threads share a problem: the vectors, the tiles, and the geometry of each kind of launch. See walk.cl."""

import math
from dataclasses import dataclass, replace

from eaves.ops.batch_norm.problem import Problem
from eaves.runtime.plan import Grid, Target
from eaves.runtime.view import ceil_div, next_power_of_two

WHOLE, GATHER, APPLY = range(3)

_GROUP = 256
_COOPERATIVE_GROUP = 512
_RESIDENT = 2
_SHORTEST_PLANE = 32
_TILE_BYTES = 512
_COOPERATIVE_TILE_BYTES = 256

_MOST_STEPS = 512
"""A thread adds up no more than this in the compute type."""
_FEW_STEPS = 16
"""Too few to be worth cutting a tile into parts."""
_APPLY_STEPS = 16
_GATHER_WAVES = 1
_MOST_SOURCES = 24
"""For one thread to merge. Past that, a launch of its own merges them once for all groups."""

# Shared memory for x and dy between the passes. What it leaves of the first-level cache holds the loads in flight.
_COOPERATIVE_SHELVES = 176 << 10
_CLUSTER_SHELVES = 80 << 10
_GROUP_SHELVES = 32 << 10
_TALLY_BYTES = 32
# How many bytes a group or a cooperative round may read twice, and expect the second read from the chip.
_GROUP_BYTES = 128 << 10
_CLUSTER_GROUP_BYTES = 256 << 10
_ROUND_CACHES = 0.9
_COOPERATIVE_CACHES = 100.0


@dataclass(frozen=True)
class Vectors:
    """The problem as the threads see it, and how many elements they move at a time."""

    problem: Problem
    vec: int
    lanes: int
    """The channels in a row. Its width is a multiple of that."""
    repeat: int = 1
    """How many neighbouring columns belong to one channel."""
    is_ragged: bool = False

    @property
    def copies(self) -> int:
        """How many columns each channel has."""
        return self.problem.x.shape[3] // self.lanes

    @property
    def span(self) -> int:
        """How many steps it takes one thread to cover `middle`."""
        middle = self.problem.x.shape[2]
        if not self.problem.has_planes:
            return middle
        return ceil_div(middle + (self.vec - math.gcd(middle, self.vec)), self.vec)

    @property
    def step_bytes(self) -> int:
        """What a thread reads twice, at each step."""
        tensors = self.problem.tensors
        return self.vec * sum(tensors[name].itemsize for name in ("x", "dy") if name in tensors)


def vectorize(problem: Problem, widest: int) -> Vectors:
    outer, groups, middle, lanes = problem.x.shape
    repeat = 1
    if problem.has_planes and middle < _SHORTEST_PLANE and problem.is_contiguous and problem.lengths is None:
        # Planes this short would waste most of each access. A whole sample is one row instead.
        lanes, repeat = groups, middle
        problem = problem.viewed((1, 1, outer, groups * middle), lambda _: (0, 0, groups * middle, 1))
    for vec in (n for n in (8, 4, 2) if n <= widest):
        if lanes * repeat > 1 or not problem.has_planes:
            width = problem.x.shape[3]
            folded = problem.folded(problem.most_folds(vec // math.gcd(width, vec)))
            if all(view.has_vectors(vec) for view in folded.tensors.values()):
                return Vectors(folded, vec, lanes, repeat)
        elif all(view.select(3, 0).has_vectors(vec) for view in problem.tensors.values()):
            return Vectors(problem, vec, 1)
        elif problem.is_contiguous and all(
            _is_whole(view.size, view.lead(vec), vec) for view in problem.tensors.values()
        ):
            return Vectors(problem, vec, 1, is_ragged=True)
    return Vectors(problem, 1, lanes, repeat)


def _is_whole(size: int, lead: int, vec: int) -> bool:
    return size % vec == 0 and lead == 0


@dataclass(frozen=True)
class Walk:
    vectors: Vectors
    phase: int
    threads: int
    across: int
    """How many threads stand side by side in a row."""
    parts: int = 1
    cluster: int = 1
    rounds: int = 0
    """For a cooperative launch, in how many turns it takes the tiles."""
    shelf_bytes: int = 0

    @property
    def tiles(self) -> int:
        _, groups, _, width = self.vectors.problem.x.shape
        return groups * ceil_div(width, self.columns)

    @property
    def tiles_at_once(self) -> int:
        return ceil_div(self.tiles, self.rounds or 1)

    @property
    def columns(self) -> int:
        return 1 if self.vectors.problem.has_planes else self.across * self.vectors.vec

    @property
    def rows(self) -> int:
        return self.threads // self.across

    @property
    def tile_steps(self) -> int:
        """The steps of all a tile's parts."""
        return ceil_div(self.vectors.problem.x.shape[0] * self.vectors.span, self.rows)

    @property
    def tile_bytes(self) -> int:
        return self.tile_steps * self.threads * self.vectors.step_bytes

    @property
    def steps(self) -> int:
        return ceil_div(self.tile_steps, self.parts)

    @property
    def sources(self) -> int:
        """How many tallies each channel gets."""
        return self.parts * self.vectors.copies

    @property
    def grid(self) -> Grid:
        return Grid(
            self.tiles_at_once * self.parts,
            self.threads,
            self.cluster,
            resident=1 if self.rounds else _RESIDENT,
            shared_bytes=self.shelf_bytes,
            early=self.phase == APPLY,
            cooperative=self.rounds > 0,
        )

    def can_merge(self, sources: int) -> bool:
        return sources <= _MOST_SOURCES * (self.threads // self.columns)

    def arguments(self) -> dict[str, tuple[int, ...]]:
        vectors, steps, rows = self.vectors, self.steps, self.rows
        held = min(steps, self.shelf_bytes // (self.threads * vectors.step_bytes))
        # Groups that all run at once take turns along memory, so that it is read in order. Others take a stretch each.
        strides = (steps * rows, rows) if self.phase == APPLY else (rows, self.parts * rows)
        inverse = (2**64 - 1) // vectors.span
        return {
            "shape": (*vectors.problem.x.shape, vectors.lanes, vectors.repeat),
            "tiling": (self.tiles, self.tiles_at_once, self.parts, self.across, vectors.span, _signed(inverse)),
            "pace": (steps, held, *strides),
        }


def whole_walk(vectors: Vectors, target: Target, *, needs_order: bool) -> Walk | None:
    """One launch for both passes, where that pays. With `needs_order`, all of the first pass precedes the second."""
    single = _tiled(vectors, WHOLE, min(_GROUP, target.max_threads), _TILE_BYTES)
    if vectors.copies == 1 and not needs_order:
        fills_device = single.tiles >= target.units
        if single.steps <= _FEW_STEPS or (fills_device and single.tile_bytes <= _GROUP_BYTES):
            return replace(single, shelf_bytes=_shelves(_GROUP_SHELVES, single, target))
        cluster = min(next_power_of_two(ceil_div(single.tile_bytes, _CLUSTER_SHELVES)), target.max_cluster)
        fits = single.tile_bytes <= cluster * _CLUSTER_GROUP_BYTES and single.tiles * cluster >= target.units
        if vectors.problem.has_planes and cluster > 1 and fits:
            return replace(
                single, parts=cluster, cluster=cluster, shelf_bytes=_shelves(_CLUSTER_SHELVES, single, target)
            )
    return _cooperative_walk(vectors, target) if target.backend == "cuda" else None


def _cooperative_walk(vectors: Vectors, target: Target) -> Walk | None:
    walk = _tiled(vectors, WHOLE, _COOPERATIVE_GROUP, _COOPERATIVE_TILE_BYTES)
    on_chip = int(_ROUND_CACHES * target.cache_bytes)
    rounds = ceil_div(walk.tiles, target.units)
    if vectors.problem.has_planes and walk.tile_bytes <= on_chip:
        rounds = max(rounds, ceil_div(walk.tiles, on_chip // walk.tile_bytes))
    elif walk.tiles * walk.tile_bytes > _COOPERATIVE_CACHES * target.cache_bytes:
        return None
    walk = replace(walk, rounds=rounds, shelf_bytes=_shelves(_COOPERATIVE_SHELVES, walk, target))
    walk = replace(walk, parts=max(min(target.units // walk.tiles_at_once, walk.tile_steps // 2), 1))
    fills_device = rounds == 1 or walk.tiles * walk.parts >= 0.85 * rounds * target.units
    return walk if fills_device and walk.steps <= _MOST_STEPS and walk.can_merge(walk.sources) else None


def gather_walk(vectors: Vectors, target: Target) -> Walk:
    """Few parts, so that there is little to merge: about as many groups as the device runs at once."""
    walk = _tiled(vectors, GATHER, min(_GROUP, target.max_threads), _TILE_BYTES)
    room = _GATHER_WAVES * _RESIDENT * target.units
    fewest = max(ceil_div(walk.tile_steps, _MOST_STEPS), 1)
    waves = ceil_div(fewest * walk.tiles, room)
    return replace(walk, parts=max(min(waves * room // walk.tiles, walk.tile_steps // 4), fewest))


def apply_walk(vectors: Vectors, target: Target) -> Walk:
    """Many small parts, so that all multiprocessors finish together."""
    walk = _tiled(vectors, APPLY, min(_GROUP, target.max_threads), _TILE_BYTES)
    steps = min(max(walk.tiles * walk.tile_steps // (_RESIDENT * target.units), 4), _APPLY_STEPS)
    return replace(walk, parts=max(ceil_div(walk.tile_steps, steps), 1))


def _tiled(vectors: Vectors, phase: int, threads: int, tile_bytes: int) -> Walk:
    """Cut the width into tiles that are as even as can be, and have no more columns than the group has threads."""
    x = vectors.problem.x
    width = 1 if vectors.problem.has_planes else x.shape[3] // vectors.vec
    widest = min(tile_bytes // x.itemsize, threads) // vectors.vec
    across = ceil_div(width, ceil_div(width, widest))
    # Two neighbours may share a byte of the mask, or a sector of memory.
    return Walk(vectors, phase, threads, across + across % 2 if across < width else across)


def _shelves(wanted: int, walk: Walk, target: Target) -> int:
    return min(wanted, target.shared_bytes - walk.threads * _TALLY_BYTES - 1024)


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)
