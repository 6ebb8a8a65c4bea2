"""What the GPU planners share: occupancy limits, vector widths, and where a layer's kernels lie."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from eaves.runtime.plan import Argument, GpuKernel, Target
from eaves.runtime.view import View

WARP = 32
VECTOR_BYTES = 16
VECTOR_WIDTHS = (8, 4, 2, 1)

_RESERVED_SHARED_BYTES = 1024
"""The CUDA driver keeps this much of a multiprocessor's shared memory for each block."""
_STATIC_SHARED_BYTES = 47 << 10
"""CUDA allows 48 KB of static shared memory on every card, and OpenCL takes a little of it."""


def kernel_beside(module_file: str, name: str) -> GpuKernel:
    """A kernel of the layer whose `gpu` folder holds that module. It and its backward are in the file of its name."""
    folder = Path(module_file).parent
    return GpuKernel(folder / f"{name.removesuffix('_backward')}.cl", name, layer=folder.parent.name)


def resident_blocks(target: Target, threads: int, *, registers: int = 1, shared_bytes: int = 0) -> int:
    """How many blocks fit on one multiprocessor: the most that `Grid.min_blocks` may ask for.

    Args:
        target: The device.
        threads: The threads of one block.
        registers: The registers that each thread needs so as not to spill.
        shared_bytes: The shared memory of one block, static and dynamic.

    Returns:
        The number of blocks, which is at least 1.
    """
    by_registers = target.sm_registers // (threads * registers)
    by_shared = target.sm_shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES)
    return max(min(target.sm_blocks, target.sm_threads // threads, by_registers, by_shared), 1)


def shared_per_block(target: Target, blocks: int = 1) -> int:
    """The most bytes of shared memory, static and dynamic, that leave room for `blocks` blocks on a multiprocessor."""
    return min(target.shared_bytes, (target.sm_shared_bytes // blocks - _RESERVED_SHARED_BYTES) // 256 * 256)


def static_shared_bytes(target: Target) -> int:
    """The most that the arrays which a kernel declares as `SHARED` may take."""
    return min(shared_per_block(target), _STATIC_SHARED_BYTES)


def most_lanes(views: Iterable[View]) -> int:
    """How many elements a thread could move at a time, going by their types."""
    return min(VECTOR_BYTES // max(view.itemsize for view in views), VECTOR_WIDTHS[0])


def widest_vector(views: list[View], most: int | None = None) -> int:
    """How many elements a thread can move at a time, going by the views' types and layouts, up to `most`."""
    most = most_lanes(views) if most is None else most
    return next(n for n in VECTOR_WIDTHS if n <= most and all(view.has_vectors(n) for view in views))


def are_in_step(views: list[View], vec: int) -> bool:
    """Whether each row starts at the same offset within an aligned vector, in all the views."""
    return len({(view.misalignment(vec), *(stride % vec for stride in view.strides)) for view in views}) == 1


def with_strides(views: Mapping[str, View | None]) -> dict[str, Argument]:
    """Each view, and its strides as the argument `name_strides`."""
    return {**views, **{f"{name}_strides": view.strides if view else () for name, view in views.items()}}
