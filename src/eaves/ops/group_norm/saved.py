"""What forward hands to backward."""

from dataclasses import dataclass
from typing import Any

from eaves.ops.common.norm import HoldsResidual, Wanted
from eaves.ops.group_norm.planner import Options
from eaves.runtime.view import Shape


@dataclass(eq=False, repr=False)
class Saved(HoldsResidual):
    """What `group_norm_backward` needs beside x. `mean` and `var` are (samples, num_groups)."""

    # Stored pickles hold the fields by these names.
    _statistics: Any
    """It is laid out as `Statistics` in problem.py has it."""
    _residual: Any
    _shape: Shape
    _options: Options
    _eps: float
    _dtype: Any
    """That of forward's result."""
    _had: Wanted
    """The inputs that forward had, whose gradients backward makes by default."""
    _residual_version: int | None = None

    @property
    def mean(self) -> Any:
        return self._moment(0)

    @property
    def var(self) -> Any:
        return self._moment(1)

    def _moment(self, index: int) -> Any:
        samples, groups = self._shape[0], self._options.groups
        return self._statistics[index * samples * groups : (index + 1) * samples * groups].reshape(samples, groups)
