"""The geometry of each kind of launch: how a problem is cut into tiles of channels, and each tile into parts.

A block takes one part of one tile. tiling.cl is the kernels' side of this file.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from eaves.ops.batch_norm.gpu.vectors import Vectors
from eaves.ops.common.norm import Phase
from eaves.runtime.dtypes import DType, compute_type
from eaves.runtime.gpu.geometry import resident_blocks
from eaves.runtime.plan import Grid, Target
from eaves.runtime.view import ceil_div, next_power_of_two

BLOCK_THREADS = 256
_COOPERATIVE_THREADS = 512

# Wide tiles suit the memory, and narrow ones leave each block fewer partials to merge.
_TILE_BYTES = 512
_COOPERATIVE_TILE_BYTES = 256
_NARROW_TILE_BYTES = 128

_MOST_STEPS = 512
"""A thread adds up no more vectors than this in the compute type."""
_FEW_STEPS = 16
"""A tile of so few steps is not worth cutting into parts."""
_APPLY_STEPS = 8
_FEW_BATCHES = 4
_MOST_SOURCES = 40
"""A thread merges no more partials than this. Past that, a launch of its own merges them once for all blocks."""

# Shared memory mostly caches x and dy between the passes. Loads in flight need what it leaves of the L1 cache, so each
# kind of block takes only this share of a multiprocessor's.
_COOPERATIVE_SHARE = 195 / 228
_LONE_SHARE = 96 / 228
_CLUSTER_SHARE = 64 / 228
_BLOCK_SHARE = 40 / 228

_SPARE_UNITS = 1 / 32
"""A cooperative launch starts only once all its blocks fit, so it leaves this share of the device to other streams."""

# A block, a block in a cluster, or a cooperative round (in L2 caches) that reads this much finds it on the chip again.
_BLOCK_BYTES = 128 << 10
_CLUSTER_BLOCK_BYTES = 256 << 10
_ROUND_CACHES = 0.65
_COOPERATIVE_CACHES = 2.5
"""On a larger x, two launches that each take their own best geometry are faster, unless rows are single tiles."""


class Schedule(NamedTuple):
    """Which block takes which rows. With planes, read "vector of a channel" for "row"."""

    tiles: int
    tiles_at_once: int
    parts: int
    part_stride: int
    """The rows from the start of one part to that of the next."""
    steps: int
    cached_steps: int
    """How many of a thread's vectors stay in shared memory between the passes."""


class Divisors(NamedTuple):
    """The numbers that kernels divide by. They also get the inverses, and multiply instead."""

    neighbours: int
    """Runs of this many blocks read neighbouring memory: the parts of a plane, or the tiles of a row."""
    tiles_across: int
    across: int
    step_stride: int
    """The rows from one of a thread's steps to the next."""
    span: int


@dataclass(frozen=True)
class Tiling:
    vectors: Vectors
    phase: Phase
    threads: int
    across: int
    """How many threads stand side by side in a row."""
    parts: int = 1
    cluster: int = 1
    rounds: int = 0
    """In how many rounds a cooperative launch takes the tiles. It is 0 for other launches."""
    most_shared_bytes: int = 0
    most_blocks: int = 4
    """How many blocks of this size one multiprocessor has the threads and the registers for."""
    most_items: int = 10
    """How many loads a cooperative forward has the registers for."""

    @property
    def reduction_bytes(self) -> int:
        problem = self.vectors.problem
        real = compute_type(problem.x.dtype)
        return reduction_bytes(self.threads, self.columns // self.across, real, problem.is_backward)

    @property
    def shared_bytes(self) -> int:
        """What the reduction's buffer leaves of this caches the inputs between the passes."""
        return max(self.most_shared_bytes, self.reduction_bytes)

    @property
    def tiles(self) -> int:
        extents = self.vectors.problem.extents
        return extents.groups * ceil_div(extents.width, self.columns)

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
        """The steps of all of a tile's parts."""
        return ceil_div(self.vectors.problem.extents.outer * self.vectors.span, self.rows)

    @property
    def tile_bytes(self) -> int:
        return self.tile_steps * self.threads * self.vectors.step_bytes

    @property
    def steps(self) -> int:
        return ceil_div(self.tile_steps, self.parts)

    @property
    def sources(self) -> int:
        """How many partials each channel gets."""
        return self.parts * self.vectors.columns_per_channel

    @property
    def favours_occupancy(self) -> bool:
        """Whether more blocks with fewer loads each are faster, as they are where finding the lanes is much work."""
        return self.vectors.is_ragged and not self.rounds

    @property
    def min_blocks(self) -> int:
        """How many blocks a multiprocessor should hold. A thread with one channel needs fewer registers."""
        if self.rounds:
            return 1
        return min(4 if self.favours_occupancy else 3 if self.vectors.problem.has_planes else 2, self.most_blocks)

    @property
    def items(self) -> int:
        """How many loads a thread has in flight."""
        if self.favours_occupancy or self.vectors.vec * self.vectors.problem.x.itemsize > 16:
            return 4
        if not self.rounds or self.vectors.problem.is_backward:
            return 8
        # Each batch of loads waits for memory once, which shows in a pass of only a few batches.
        saves_a_batch = ceil_div(self.steps, 10) < ceil_div(self.steps, 8) <= _FEW_BATCHES
        return min(10 if saves_a_batch else 8, self.most_items)

    @property
    def grid(self) -> Grid:
        return Grid(
            self.tiles_at_once * self.parts,
            self.threads,
            self.cluster,
            min_blocks=self.min_blocks,
            shared_bytes=self.shared_bytes,
            dependent_launch=self.phase == Phase.APPLY,
            cooperative=self.rounds > 0,
        )

    def can_merge(self, sources: int) -> bool:
        """Whether each block can merge this many partials of each of its channels for itself."""
        each = 1 if self.vectors.problem.has_planes else _MOST_SOURCES
        return sources <= each * (self.threads // self.columns)

    def arguments(self) -> dict[str, tuple[int, ...]]:
        vectors, steps, rows = self.vectors, self.steps, self.rows
        # Blocks that all run at once interleave their rows, so that memory is read in order. Others take a stretch.
        is_interleaved = self.phase != Phase.APPLY
        schedule = Schedule(
            tiles=self.tiles,
            tiles_at_once=self.tiles_at_once,
            parts=self.parts,
            part_stride=rows if is_interleaved else steps * rows,
            steps=steps,
            cached_steps=min(steps, (self.shared_bytes - self.reduction_bytes) // (self.threads * vectors.step_bytes)),
        )
        divisors = Divisors(
            neighbours=self.parts if vectors.problem.has_planes else self.tiles_at_once,
            tiles_across=self.tiles // vectors.problem.extents.groups,
            across=self.across,
            step_stride=self.parts * rows if is_interleaved else rows,
            span=vectors.span,
        )
        return {
            "extents": (*vectors.problem.extents, vectors.lanes, vectors.repeat),
            "schedule": schedule,
            "divisors": divisors,
            "inverses": tuple(_signed((2**64 - 1) // divisor) for divisor in divisors),
        }


def reduction_bytes(threads: int, thread_channels: int, real: DType, is_backward: bool) -> int:
    """The size of block_merge.cl's buffer in shared memory."""
    fields = max(thread_channels * (2 if is_backward else 3), 3)
    return ceil_div(8 * threads + fields * (threads + 32 // thread_channels) * real.itemsize, 128) * 128


def for_both_passes(vectors: Vectors, target: Target, *, needs_order: bool = False) -> Tiling | None:
    """One launch for both passes, where that pays. With `needs_order`, all of the first pass precedes the second."""
    single = _tiled(vectors, Phase.BOTH, target)
    if vectors.columns_per_channel == 1 and not needs_order:
        suits_block = single.tile_bytes <= _BLOCK_BYTES and single.steps <= _MOST_STEPS
        if vectors.problem.has_planes and 2 < single.steps <= _FEW_STEPS and single.tiles <= target.units:
            # Each block has a multiprocessor to itself, and more threads wait for memory fewer times.
            lone = _tiled(vectors, Phase.BOTH, target, 2 * BLOCK_THREADS)
            return replace(lone, most_blocks=1, most_shared_bytes=_shared(_LONE_SHARE, target))
        if single.steps <= _FEW_STEPS or (suits_block and single.tiles >= target.units):
            return replace(single, most_shared_bytes=_shared(_BLOCK_SHARE, target))
        cluster = min(next_power_of_two(ceil_div(single.tile_bytes, _BLOCK_BYTES)), target.max_cluster)
        fits = single.tile_bytes <= cluster * _CLUSTER_BLOCK_BYTES and single.tiles * cluster >= target.units
        if vectors.problem.has_planes and cluster > 1 and fits:
            return replace(single, parts=cluster, cluster=cluster, most_shared_bytes=_shared(_CLUSTER_SHARE, target))
    return _cooperative(vectors, target) if target.cooperative else None


def _cooperative(vectors: Vectors, target: Target) -> Tiling | None:
    """One large block on nearly each multiprocessor, with a grid-wide barrier between the passes."""
    problem, units = vectors.problem, max(target.units - max(int(target.units * _SPARE_UNITS), 2), 1)
    caches = problem.x.nbytes / target.cache_bytes
    # A narrow tile's share of the mask would be a small part of a sector.
    tile_bytes = _NARROW_TILE_BYTES if caches <= 1 and problem.mask is None else _COOPERATIVE_TILE_BYTES
    tiling = _tiled(vectors, Phase.BOTH, target, _COOPERATIVE_THREADS, tile_bytes)
    on_chip, rounds = int(_ROUND_CACHES * target.cache_bytes), ceil_div(tiling.tiles, units)
    if problem.has_planes and 0 < tiling.tile_bytes <= on_chip:
        rounds = max(rounds, ceil_div(tiling.tiles, on_chip // tiling.tile_bytes))
    elif caches > _COOPERATIVE_CACHES and tiling.columns < problem.extents.width:
        return None
    if rounds > 1 and vectors.columns_per_channel > 1:
        return None  # One channel's columns could fall in different rounds.
    tiling = replace(tiling, rounds=rounds, most_shared_bytes=_shared(_COOPERATIVE_SHARE, target))
    if target.arch != 90:
        tiling = replace(tiling, most_items=6)  # The compiler needs more registers for other GPUs, and would spill.
    tiling = replace(tiling, parts=max(min(units // tiling.tiles_at_once, tiling.tile_steps // 2), 1))
    fills_device = rounds == 1 or tiling.tiles * tiling.parts >= 0.85 * rounds * units
    return tiling if fills_device and tiling.steps <= _MOST_STEPS and tiling.can_merge(tiling.sources) else None


def for_reduce(vectors: Vectors, target: Target) -> Tiling:
    """The first pass has few parts, so that there is little to merge: as many blocks as the device runs at once."""
    tiling = _tiled(vectors, Phase.REDUCE, target)
    wave = tiling.min_blocks * target.units
    fewest = max(ceil_div(tiling.tile_steps, _MOST_STEPS), 1)
    waves = ceil_div(fewest * tiling.tiles, wave)
    return replace(tiling, parts=max(min(waves * wave // tiling.tiles, tiling.tile_steps // 4), fewest))


def for_apply(vectors: Vectors, target: Target) -> Tiling:
    """The second pass has many small parts, so that all multiprocessors finish together."""
    tiling = _tiled(vectors, Phase.APPLY, target)
    steps = min(max(tiling.tiles * tiling.tile_steps // (tiling.min_blocks * target.units), 4), _APPLY_STEPS)
    return replace(tiling, parts=max(ceil_div(tiling.tile_steps, steps), 1))


def _tiled(
    vectors: Vectors, phase: Phase, target: Target, threads: int = BLOCK_THREADS, tile_bytes: int = _TILE_BYTES
) -> Tiling:
    """Cut the width into tiles that are as even as can be, and have no more columns than the block has threads."""
    threads = min(threads, target.max_threads)
    tiling = Tiling(vectors, phase, threads, 1, most_blocks=resident_blocks(target, threads, registers=64))
    if vectors.problem.has_planes:
        return tiling
    width, itemsize = vectors.problem.extents.width, vectors.problem.x.itemsize
    row_vectors, is_nearly_one_tile = width // vectors.vec, 2 * width * itemsize <= 3 * tile_bytes
    widest = min(threads, width if is_nearly_one_tile else tile_bytes // itemsize) // vectors.vec
    across = ceil_div(row_vectors, ceil_div(row_vectors, widest))
    # Two neighbours may share a byte of the mask, or a sector of memory.
    return replace(tiling, across=across + across % 2 if across < row_vectors else across)


def _shared(share: float, target: Target) -> int:
    """Drivers keep a little of a block's shared memory for themselves."""
    return min(round(share * target.sm_shared_bytes / 1024) * 1024, target.shared_bytes - 1024)


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)
