"""A value inside rewritten code: a tensor, or a norm with the steps that have been fused with it so far."""

from typing import Any

from eaves.nn.fusion.forks import Fork, Parts
from eaves.nn.fusion.operations import Norm
from eaves.ops.common.activations import IDENTITY


class Deferred:
    """The result of a norm that may not have run yet, or a tensor that only rewritten code has seen."""

    # Every convolution's result is one, so the usual values cost no assignment.
    norm: Any = None
    module: Any = None
    x: Any = None
    residual: Any = None
    owns_residual = False
    activation = IDENTITY
    is_shared = False
    """Whether another variable, or other code, may see it too. Then only steps in place can be fused."""
    may_fork = False
    """Whether a twin of the result would pay, should that have two consumers."""
    source: "Deferred | None" = None
    """What x came from, if the norm is to make a twin of that instead."""
    earlier: "Deferred | None" = None
    """The norm before it, if that has not run either."""
    adds_earlier = False
    """Whether that one's result is the residual."""
    fork: Fork | None = None
    parts: Parts | None = None
    """What it was joined from, if it is a concatenation."""

    def __init__(self, result: Any = None) -> None:
        self.result = result

    def may_pair_with(self, later: Norm) -> bool:
        """Whether it should wait behind the next norm, since it is large and nothing has been fused with it."""
        return later.run_pair is not None and self.activation.name is None and self.is_large_and_alone()

    def is_large_and_alone(self) -> bool:
        """Whether it is a large batch norm, with no add and no norm behind it, that only the next step sees."""
        return self.may_fork and not self.is_shared and self.residual is None and self.earlier is None
