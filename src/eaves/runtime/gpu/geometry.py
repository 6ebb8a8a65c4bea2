"""What the GPU planners share."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from eaves.runtime.plan import Argument, GpuKernel
from eaves.runtime.view import View

WARP = 32
REGISTERS = 65536
"""Of one NVIDIA multiprocessor."""
VECTOR_BYTES = 16
VECTOR_WIDTHS = (8, 4, 2, 1)


def kernel_beside(module_file: str, name: str) -> GpuKernel:
    """A kernel and its backward are both in the file that has its name."""
    return GpuKernel(Path(module_file).with_name(f"{name.removesuffix('_backward')}.cl"), name)


def most_lanes(views: Iterable[View]) -> int:
    """How many elements a thread could move at a time, going by their types."""
    return min(VECTOR_BYTES // max(view.itemsize for view in views), VECTOR_WIDTHS[0])


def widest_vector(views: list[View], most: int | None = None) -> int:
    """How many it can, going by their layouts too."""
    most = most_lanes(views) if most is None else most
    return next(n for n in VECTOR_WIDTHS if n <= most and all(view.has_vectors(n) for view in views))


def with_strides(views: Mapping[str, View | None]) -> dict[str, Argument]:
    """Each view, and its strides as the argument `name_strides`."""
    return {**views, **{f"{name}_strides": view.strides if view else () for name, view in views.items()}}
