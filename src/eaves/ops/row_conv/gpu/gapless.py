"""The geometry of gapless.cl: short filters over samples that each fill one range of memory."""

from typing import NamedTuple

from eaves.ops.row_conv.gpu.arguments import BLOCK_SIZE, flags, sequence_arguments
from eaves.ops.row_conv.problem import SCRATCH_SHARE, Problem, Targets
from eaves.runtime.dtypes import float32
from eaves.runtime.gpu.geometry import kernel_beside, most_lanes, resident_blocks, static_shared_bytes
from eaves.runtime.plan import Argument, Grid, Plan
from eaves.runtime.view import View, ceil_div

GAPLESS, GAPLESS_BACKWARD = (kernel_beside(__file__, name) for name in ("gapless", "gapless_backward"))

_STEPS = {2: (18, 22, 26), 4: (13, 17)}
"""The times of a run, by the bytes of an element. Each is an odd number of words, which spreads runs over the banks."""
_MOST_INTERLEAVED = 32
_LONGEST_SKEWED = 512
"""A warp's runs cover too few longer rows for their banks to matter."""
_MOST_ELEMENTS = 1 << 29
"""Offsets within a sample have 32 bits."""
_SUMMED_TERMS = 256
_LITTLE_SHARED_BYTES = 32 << 10
"""All that OpenCL promises. Backward's arrays then fit only for a smaller block."""
_MOST_PORTABLE_TAPS = 12
"""The limit on other devices than NVIDIA's. PoCL 3 takes most of a minute to compile 31."""


class Sizes(NamedTuple):
    """The struct of this name in gapless.cl."""

    width: int
    runs: int
    """How many a channel has."""
    blocks: int
    """How many a sample has."""
    tile_samples: int
    halo: int
    """How many elements a block reads before and after its runs."""
    owners: int
    """How many of a block's threads write results."""
    lead: int
    trail: int
    """How many threads before and after those only compute dz."""
    places: int
    """The most blocks that have runs of one channel."""


class Geometry(NamedTuple):
    grid: Grid
    constants: dict[str, int | str]
    sizes: Sizes


class _Staging(NamedTuple):
    """How ranges.cl holds a block's range of one array. The sizes are in elements."""

    halo: int
    range_size: int
    is_skewed: bool
    staged_size: int


def geometry(plan: Plan, problem: Problem, rows: list[View | None], targets: Targets | None = None) -> Geometry | None:
    """For forward, or for backward with these targets. `rows` are the other arrays that have the shape of x.

    The result is None where these kernels cannot serve, or would leave most of their threads idle.
    """
    views, time, width = [problem.x, *filter(None, rows)], problem.sequences.time, problem.width
    if not (_is_plain(plan, problem) and (row_step := _row_step(views))):
        return None
    taps, room = problem.context, static_shared_bytes(plan.target)
    threads = min(BLOCK_SIZE if room > _LITTLE_SHARED_BYTES else BLOCK_SIZE // 2, plan.target.max_threads)
    # A run's halo and addresses cost about as much as a few more times would.
    step = min(_STEPS[problem.x.itemsize], key=lambda step: ceil_div(time, step) * (step + 2 + taps // 4))
    exchanges = bool(targets and problem.activation)
    lead, trail = (exchanges * ceil_div(reach, step) * row_step for reach in (problem.lookahead, problem.lookback))
    runs, owners = ceil_div(time, step), threads // row_step * row_step - lead - trail
    blocks = ceil_div(runs * width, max(owners, 1))
    if 2 * time * width < blocks * threads * step:
        return None

    staging = _staging(problem, views, threads, step, row_step)
    shared_bytes = (3 if targets else 2) * staging.staged_size * problem.x.itemsize
    if targets:
        shared_bytes += max((taps + 1) * (threads + 1), exchanges * (threads + row_step) * step) * plan.real.itemsize
    places = blocks if row_step > 1 else 1 if owners % runs == 0 else ceil_div(runs - 1, owners) + 1
    sum_bytes = places * (taps + 1) * plan.real.itemsize if targets and targets.wants_sums else 0
    if shared_bytes > room or sum_bytes * width > problem.scratch_bytes(SCRATCH_SHARE):
        return None

    # On Hopper, one more block is worth a few spilled addresses.
    registers = 3 * taps + 2 * step + 22 if targets else taps + step + (44 if plan.target.arch == 90 else 56)
    min_blocks = resident_blocks(plan.target, threads, registers=registers, shared_bytes=shared_bytes)
    # Short tiles let the multiprocessors finish together. Long ones read the weights and write the sums less often.
    samples, wanted = problem.sequences.count, min(max(taps // 2, 2), 8) << (bool(targets) + (runs < 4))
    most_tiles = problem.most_tiles(SCRATCH_SHARE, sum_bytes) if sum_bytes else samples
    tiles = _fill_waves(ceil_div(samples, wanted), most_tiles, blocks, min_blocks * plan.target.units)
    tile_samples = ceil_div(samples, tiles)
    return Geometry(
        Grid(ceil_div(samples, tile_samples) * blocks, threads, min_blocks=min_blocks),
        {
            **flags(problem, 0.0, targets),
            "VEC": most_lanes(views),
            "STEP": step,
            "ROW_STEP": row_step,
            "TAPS": taps,
            "LOOKBACK": problem.lookback,
            "PADDED": problem.sequences.lengths is not None,
            "SKEWED": staging.is_skewed,
            "RANGE_SIZE": staging.range_size,
            "STAGED_SIZE": staging.staged_size,
            "SUMMED_SAMPLES": _SUMMED_TERMS // step,
        },
        Sizes(width, runs, blocks, tile_samples, staging.halo, owners, lead, trail, places),
    )


def forward(plan: Plan, problem: Problem, geometry: Geometry, out: View) -> None:
    plan.launch(GAPLESS, geometry.grid, geometry.constants, **_arguments(problem, geometry, out=out))


def backward(plan: Plan, problem: Problem, geometry: Geometry, dy: View, targets: Targets) -> View | None:
    """Returns the partial sums, if any are wanted."""
    places = geometry.grid.blocks // geometry.sizes.blocks * geometry.sizes.places
    partials = plan.empty((places, 1, problem.context + 1, problem.width), plan.real) if targets.wants_sums else None
    arguments = _arguments(problem, geometry, dy=dy, dx=targets.dx)
    plan.launch(GAPLESS_BACKWARD, geometry.grid, geometry.constants, **arguments, partials=partials)
    return partials


def _arguments(problem: Problem, geometry: Geometry, **rows: View | None) -> dict[str, Argument]:
    arrays = sequence_arguments(problem.sequences, x=problem.x, weight=problem.weight, bias=problem.bias, **rows)
    return arrays | {"sizes": geometry.sizes, "slope": problem.activation.slope}


def _is_plain(plan: Plan, problem: Problem) -> bool:
    """Whether the filter is short, and needs nothing but x and its lengths."""
    if problem.is_dilated or problem.state or problem.links or problem.sequences.starts or plan.real != float32:
        return False
    return problem.is_short and (plan.target.arch > 0 or problem.context <= _MOST_PORTABLE_TAPS)


def _row_step(views: list[View]) -> int | None:
    """The elements from one time to the next, if the samples of all the views lie alike and without gaps."""
    x, *_ = views
    _, time, width = x.shape
    if not x.size or time * width > _MOST_ELEMENTS or any(view.dtype != x.dtype for view in views):
        return None
    samples = [view.select(0, 0) for view in views]
    if time > 1 and all(sample.strides_match((1, time)) for sample in samples):
        return 1
    return width if width <= _MOST_INTERLEAVED and all(sample.is_contiguous for sample in samples) else None


def _staging(problem: Problem, views: list[View], threads: int, step: int, row_step: int) -> _Staging:
    time, vec = problem.sequences.time, most_lanes(views)
    is_aligned = all(view.permute((0, 2, 1)).has_vectors(vec) for view in views)
    is_skewed = is_aligned and time % (2 * vec) == 0 and time <= _LONGEST_SKEWED
    halo = max(problem.lookback, problem.lookahead) * row_step
    range_size = threads * step + 2 * halo
    # A row has at least one run, and two vectors.
    most_rows = threads + halo // vec + 2
    return _Staging(halo, range_size, is_skewed, (range_size // vec + 2 + is_skewed * most_rows) * vec)


def _fill_waves(wanted: int, most: int, blocks: int, resident: int) -> int:
    """About the wanted number of tiles, and at most `most`. Their `blocks` each fill whole waves of `resident`."""
    waves = ceil_div(wanted * blocks, resident)
    if waves * resident // blocks > most:
        waves = most * blocks // resident
    return waves * resident // blocks or most
