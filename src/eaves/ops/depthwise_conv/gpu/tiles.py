"""The compile-time choices for slide.cl. They follow the window, the layout and the types, and no size."""

from typing import NamedTuple

from eaves.ops.depthwise_conv.problem import Problem
from eaves.runtime.gpu.geometry import WARP, static_shared_bytes
from eaves.runtime.plan import Plan
from eaves.runtime.view import View

_MOST_REGISTERS = 255
_MOST_OPEN_SUMS = 98
"""A tall window gets fewer columns, so that its rows of sums leave registers for the weights."""


class Tile(NamedTuple):
    vec: int
    columns: int
    """Of y. In backward, a thread owns `stride` times as many of x."""
    registers: int = _MOST_REGISTERS
    ahead: int = 3
    """How many steps before its use a row is prefetched into L2, or 0 for no prefetch."""
    threads: int = 128
    across: int = 128
    """How many of a block's threads take different tiles. In backward, the others add their sums to those of these."""

    def lanes(self, problem: Problem) -> int:
        """The channels of one thread."""
        return self.vec if problem.is_channels_last else 1

    def exchange_bytes(self, plan: Plan, problem: Problem) -> int:
        """The shared memory in which backward adds the sums of a block's threads."""
        return problem.sums * self.lanes(problem) * self.threads * plan.real.itemsize


class Tuned(NamedTuple):
    """The fastest tiles for one window on an H200, from the widest vectors down. Smaller windows borrow them."""

    taps: int
    is_strided: bool
    forward: list[Tile]
    backward: list[Tile]


# These were timed in bfloat16, and those for planes in float32 too.
_FOR_CHANNELS_LAST = [
    Tuned(9, False, [Tile(4, 4, 168), Tile(2, 4, 80), Tile(1, 4, 64)], [Tile(4, 4), Tile(2, 4, 168), Tile(1, 7, 128)]),
    Tuned(9, True, [Tile(4, 2, 128), Tile(2, 4, 96)], [Tile(4, 2), Tile(2, 4, 168, ahead=0)]),
    Tuned(25, False, [Tile(2, 7, 168, ahead=0), Tile(1, 7, 96)], [Tile(1, 7)]),
    Tuned(25, True, [Tile(2, 4, 128, ahead=0)], [Tile(2, 4, ahead=2)]),
    Tuned(27, False, [Tile(2, 4, 168)], [Tile(1, 6)]),
    Tuned(49, False, [Tile(1, 7, 168)], [Tile(1, 7, ahead=0)]),
    Tuned(49, True, [Tile(2, 4)], [Tile(1, 4, ahead=2)]),
]
_FOR_PLANES = [
    Tuned(9, False, [Tile(4, 4, 80), Tile(1, 2, 64, ahead=0)], [Tile(4, 4, 128), Tile(1, 2)]),
    Tuned(9, True, [Tile(4, 4), Tile(1, 2)], [Tile(4, 4, 128, ahead=0), Tile(1, 2)]),
    Tuned(25, False, [Tile(4, 4, 128), Tile(1, 2, 80)], [Tile(4, 4, 168), Tile(1, 2, 128)]),
    Tuned(49, False, [Tile(4, 4, 168), Tile(1, 2, 128)], [Tile(4, 4, ahead=6), Tile(1, 4)]),
]
_BEHIND_A_NORM = [
    Tuned(9, False, [Tile(2, 7, 128)], [Tile(2, 7)]),
    Tuned(9, True, [Tile(4, 2, 168), Tile(2, 4, 128)], [Tile(2, 2, 168)]),
]
_UNTUNED = [Tile(4, 4), Tile(1, 2)]


def choose_tile(plan: Plan, problem: Problem, images: list[View], is_backward: bool) -> Tile:
    is_strided = problem.height.stride > 1 or problem.width.stride > 1
    table = _FOR_PLANES if not problem.is_channels_last else _BEHIND_A_NORM if problem.before else _FOR_CHANNELS_LAST
    tuned = next((each for each in table if each.taps >= problem.taps and each.is_strided == is_strided), None)
    tiles = [] if tuned is None else tuned.backward if is_backward else tuned.forward
    tiles = [*tiles, Tile(1, 4)] if problem.is_channels_last else [*tiles, *_UNTUNED]
    tile = next(each for each in tiles if _has_vectors(problem, images, each.vec, is_backward))
    if tuned is None or plan.target.arch != 90 or not _is_as_tuned(problem, images, tuned.taps):
        tile = tile._replace(registers=_MOST_REGISTERS)
    if is_backward and problem.taps >= 49 and plan.target.arch >= 100:
        tile = tile._replace(columns=min(tile.columns, 5))  # Seven fill the registers, and Blackwell's code spills.
    if problem.is_channels_last:
        tile = tile._replace(columns=min(tile.columns, max(_MOST_OPEN_SUMS // (problem.height.size * tile.vec), 1)))

    tile = tile._replace(threads=min(tile.threads, plan.target.max_threads))
    while is_backward and tile.exchange_bytes(plan, problem) > static_shared_bytes(plan.target):
        tile = tile._replace(threads=tile.threads // 2)
    return tile._replace(across=min(WARP, tile.threads) if is_backward else tile.threads)


def _has_vectors(problem: Problem, images: list[View], vec: int, is_backward: bool) -> bool:
    if problem.is_channels_last:
        # Backward has twice as many rows in flight, and wider ones would not fit the registers.
        fits = vec * problem.x.itemsize <= (8 if is_backward else 16)
    else:
        fits = vec == 1 or problem.width.dilation == 1
    return fits and all(image.permute(problem.order).has_vectors(vec) for image in images)


def _is_as_tuned(problem: Problem, images: list[View], taps: int) -> bool:
    """Any other kernel, or that for another architecture, may need more registers, and gets all that it needs."""
    are_narrow = all(image.itemsize <= (2 if problem.is_channels_last else 4) for image in images)
    return problem.taps == taps and problem.height.size == problem.width.size and are_narrow and not problem.activation
