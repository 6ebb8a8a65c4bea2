"""How a GPU's threads share a problem: the vectors, the tiles, and the geometry of each kind of launch. See walk.cl."""

import math
from dataclasses import dataclass, replace

from eaves.ops.batch_norm.problem import Problem
from eaves.runtime.dtypes import DType, compute_type
from eaves.runtime.gpu.geometry import VECTOR_WIDTHS, most_lanes
from eaves.runtime.plan import Grid, Target
from eaves.runtime.view import ceil_div, next_power_of_two

WHOLE, GATHER, APPLY = range(3)

_GROUP = 256
_COOPERATIVE_GROUP = 512
_SHORTEST_PLANE = 32

# Wide tiles suit the memory, and narrow ones leave each group fewer tallies to merge.
_TILE_BYTES = 512
_COOPERATIVE_TILE_BYTES = 256
_NARROW_TILE_BYTES = 128

_MOST_STEPS = 512
"""A thread adds up no more than this in the compute type."""
_FEW_STEPS = 16
"""Too few to be worth cutting a tile into parts."""
_APPLY_STEPS = 8
_MOST_SOURCES = 40
"""For one thread to merge. Past that, a launch of its own merges them once for all groups."""

# Shared memory, mostly to hold x and dy between the passes. Loads in flight need what it leaves of the L1 cache.
_COOPERATIVE_SHARED = 195 << 10
_CLUSTER_SHARED = 64 << 10
_GROUP_SHARED = 40 << 10

# How much a group, a group in a cluster, or a cooperative round (in L2 caches) may read, to find it on the chip again.
_GROUP_BYTES = 128 << 10
_CLUSTER_GROUP_BYTES = 256 << 10
_ROUND_CACHES = 0.65
_COOPERATIVE_CACHES = 2.5
"""On a larger x, two launches that each take their own best geometry are faster, unless rows are single tiles."""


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
    def channels(self) -> int:
        return self.problem.x.shape[1] * self.lanes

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


def vectorize(problem: Problem, widest: int | None = None) -> Vectors:
    widest = widest or most_lanes(problem.tensors.values())
    _, groups, middle, lanes = problem.x.shape
    repeat = 1
    if problem.has_gapless_planes and middle < _SHORTEST_PLANE:
        # Planes this short would waste most of each access.
        problem, lanes, repeat = problem.as_samples(), groups, middle
    for vec in (n for n in VECTOR_WIDTHS if 1 < n <= widest):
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
    most_shared_bytes: int = 0

    @property
    def board_bytes(self) -> int:
        problem = self.vectors.problem
        real = compute_type(problem.x.dtype)
        return board_bytes(self.threads, self.columns // self.across, real, problem.is_backward)

    @property
    def shared_bytes(self) -> int:
        """What the board leaves is for the shelves."""
        return max(self.most_shared_bytes, self.board_bytes)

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
    def is_light(self) -> bool:
        """Whether more groups with fewer loads each are faster: where finding the lanes is much of the work."""
        return self.vectors.is_ragged and not self.rounds

    @property
    def resident(self) -> int:
        """How many groups a multiprocessor should hold. Few channels to a thread take few registers."""
        if self.rounds:
            return 1
        return 4 if self.is_light else 3 if self.vectors.problem.has_planes else 2

    @property
    def items(self) -> int:
        """How many loads a thread has in flight."""
        return 4 if self.is_light or self.vectors.vec * self.vectors.problem.x.itemsize > 16 else 8

    @property
    def grid(self) -> Grid:
        return Grid(
            self.tiles_at_once * self.parts,
            self.threads,
            self.cluster,
            resident=self.resident,
            shared_bytes=self.shared_bytes,
            early=self.phase == APPLY,
            cooperative=self.rounds > 0,
        )

    def can_merge(self, sources: int) -> bool:
        each = 1 if self.vectors.problem.has_planes else _MOST_SOURCES
        return sources <= each * (self.threads // self.columns)

    def arguments(self) -> dict[str, tuple[int, ...]]:
        vectors, steps, rows = self.vectors, self.steps, self.rows
        held = min(steps, (self.shared_bytes - self.board_bytes) // (self.threads * vectors.step_bytes))
        # Groups that all run at once take turns along memory, so that it is read in order. Others take a stretch each.
        part_stride, step_stride = (steps * rows, rows) if self.phase == APPLY else (rows, self.parts * rows)
        # Groups with neighbouring numbers read neighbouring memory.
        neighbours = self.parts if vectors.problem.has_planes else self.tiles_at_once
        divisors = neighbours, self.tiles // vectors.problem.x.shape[1], self.across, step_stride, vectors.span
        return {
            "shape": (*vectors.problem.x.shape, vectors.lanes, vectors.repeat),
            "pace": (self.tiles, self.tiles_at_once, self.parts, part_stride, steps, held),
            "divisors": divisors,
            "inverses": tuple(_signed((2**64 - 1) // divisor) for divisor in divisors),
        }


def board_bytes(threads: int, own: int, real: DType, is_backward: bool) -> int:
    """The shared memory that desk.cl takes, for threads that have `own` channels each."""
    fields = max(own * (2 if is_backward else 3), 3)
    return ceil_div(8 * threads + fields * (threads + 32 // own) * real.itemsize, 128) * 128


def whole_walk(vectors: Vectors, target: Target, *, needs_order: bool) -> Walk | None:
    """One launch for both passes, where that pays. With `needs_order`, all of the first pass precedes the second."""
    single = _tiled(vectors, WHOLE, min(_GROUP, target.max_threads), _TILE_BYTES)
    if vectors.copies == 1 and not needs_order:
        suits_group = single.tile_bytes <= _GROUP_BYTES and single.steps <= _MOST_STEPS
        if single.steps <= _FEW_STEPS or (suits_group and single.tiles >= target.units):
            return replace(single, most_shared_bytes=_shared(_GROUP_SHARED, target))
        cluster = min(next_power_of_two(ceil_div(single.tile_bytes, _GROUP_BYTES)), target.max_cluster)
        fits = single.tile_bytes <= cluster * _CLUSTER_GROUP_BYTES and single.tiles * cluster >= target.units
        if vectors.problem.has_planes and cluster > 1 and fits:
            return replace(single, parts=cluster, cluster=cluster, most_shared_bytes=_shared(_CLUSTER_SHARED, target))
    return _cooperative_walk(vectors, target) if target.backend == "cuda" else None


def _cooperative_walk(vectors: Vectors, target: Target) -> Walk | None:
    problem = vectors.problem
    caches = problem.x.nbytes / target.cache_bytes
    # A narrow tile's share of the mask would be a small part of a sector.
    tile_bytes = _NARROW_TILE_BYTES if caches <= 1 and problem.mask is None else _COOPERATIVE_TILE_BYTES
    walk = _tiled(vectors, WHOLE, _COOPERATIVE_GROUP, tile_bytes)
    on_chip, rounds = int(_ROUND_CACHES * target.cache_bytes), ceil_div(walk.tiles, target.units)
    if problem.has_planes and 0 < walk.tile_bytes <= on_chip:
        rounds = max(rounds, ceil_div(walk.tiles, on_chip // walk.tile_bytes))
    elif caches > _COOPERATIVE_CACHES and walk.columns < problem.x.shape[3]:
        return None
    if rounds > 1 and vectors.copies > 1:
        return None  # One channel's columns could fall in different rounds.
    walk = replace(walk, rounds=rounds, most_shared_bytes=_shared(_COOPERATIVE_SHARED, target))
    walk = replace(walk, parts=max(min(target.units // walk.tiles_at_once, walk.tile_steps // 2), 1))
    fills_device = rounds == 1 or walk.tiles * walk.parts >= 0.85 * rounds * target.units
    return walk if fills_device and walk.steps <= _MOST_STEPS and walk.can_merge(walk.sources) else None


def gather_walk(vectors: Vectors, target: Target) -> Walk:
    """Few parts, so that there is little to merge: about as many groups as the device runs at once."""
    walk = _tiled(vectors, GATHER, min(_GROUP, target.max_threads), _TILE_BYTES)
    room = walk.resident * target.units
    fewest = max(ceil_div(walk.tile_steps, _MOST_STEPS), 1)
    waves = ceil_div(fewest * walk.tiles, room)
    return replace(walk, parts=max(min(waves * room // walk.tiles, walk.tile_steps // 4), fewest))


def apply_walk(vectors: Vectors, target: Target) -> Walk:
    """Many small parts, so that all multiprocessors finish together."""
    walk = _tiled(vectors, APPLY, min(_GROUP, target.max_threads), _TILE_BYTES)
    steps = min(max(walk.tiles * walk.tile_steps // (walk.resident * target.units), 4), _APPLY_STEPS)
    return replace(walk, parts=max(ceil_div(walk.tile_steps, steps), 1))


def _tiled(vectors: Vectors, phase: int, threads: int, tile_bytes: int) -> Walk:
    """Cut the width into tiles that are as even as can be, and have no more columns than the group has threads."""
    x = vectors.problem.x
    if vectors.problem.has_planes:
        return Walk(vectors, phase, threads, 1)
    width, is_nearly_one = x.shape[3] // vectors.vec, 2 * x.shape[3] * x.itemsize <= 3 * tile_bytes
    widest = min(threads, x.shape[3] if is_nearly_one else tile_bytes // x.itemsize) // vectors.vec
    across = ceil_div(width, ceil_div(width, widest))
    # Two neighbours may share a byte of the mask, or a sector of memory.
    return Walk(vectors, phase, threads, across + across % 2 if across < width else across)


def _shared(wanted: int, target: Target) -> int:
    """Drivers keep a little for themselves."""
    return min(wanted, target.shared_bytes - 1024)


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)
