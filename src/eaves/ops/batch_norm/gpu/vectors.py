"""How wide a GPU thread's vectors can be, and the view of a problem in which they are whole and aligned.

Narrow rows are laid side by side, and short planes are taken a whole sample at a time. A channel then has several
columns, each of which makes a partial of its own.
"""

from dataclasses import dataclass

from eaves.ops.batch_norm.problem import Problem
from eaves.runtime.gpu.geometry import VECTOR_WIDTHS, most_lanes
from eaves.runtime.symbolic import gcd
from eaves.runtime.view import ceil_div

_SHORTEST_PLANE = 32


@dataclass(frozen=True)
class Vectors:
    """The problem as the threads see it."""

    problem: Problem
    vec: int
    """How many elements a thread moves at a time."""
    lanes: int
    """How many channels a row has. Its width is a multiple of that."""
    repeat: int = 1
    """How many neighbouring columns belong to one channel."""
    is_ragged: bool = False
    """Whether planes start or end inside a vector."""

    @property
    def channels(self) -> int:
        return self.problem.extents.groups * self.lanes

    @property
    def columns_per_channel(self) -> int:
        return self.problem.extents.width // self.lanes

    @property
    def span(self) -> int:
        """How many steps it takes one thread to cover `middle`."""
        middle = self.problem.extents.middle
        if not self.problem.has_planes:
            return middle
        return ceil_div(middle + (self.vec - gcd(middle, self.vec)), self.vec)

    @property
    def step_bytes(self) -> int:
        """How much a thread reads at each step that both passes need."""
        tensors = self.problem.tensors
        return self.vec * sum(tensors[name].itemsize for name in ("x", "dy") if name in tensors)


def vectorize(problem: Problem, widest: int | None = None) -> Vectors:
    """The widest vectors that all tensors allow, up to `widest` elements or by default 16 bytes."""
    widest = widest or most_lanes(problem.tensors.values())
    _, groups, middle, lanes = problem.extents
    repeat = 1
    if problem.has_gapless_planes and middle < _SHORTEST_PLANE:
        # Planes this short would waste most of each access.
        problem, lanes, repeat = problem.as_samples(), groups, middle
    views = problem.tensors.values()
    for vec in (n for n in VECTOR_WIDTHS if 1 < n <= widest):
        if lanes * repeat > 1 or not problem.has_planes:
            folded = problem.folded(problem.most_folds(vec // gcd(problem.extents.width, vec)))
            if all(view.has_vectors(vec) for view in folded.tensors.values()):
                return Vectors(folded, vec, lanes, repeat)
        elif all(view.select(3, 0).has_vectors(vec) for view in views):
            return Vectors(problem, vec, 1)
        elif problem.is_contiguous and all(view.size % vec == 0 and view.misalignment(vec) == 0 for view in views):
            return Vectors(problem, vec, 1, is_ragged=True)
    return Vectors(problem, 1, lanes, repeat)
