"""A norm and its gradients in float64. Batch, group and layer norm differ only in which values share a mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from eaves.ops.common.activations import RELU, Activation, Keeps
from eaves.runtime.accuracy import Expected, Floats, as_float64, last_place, tolerance

Map = Callable[[Floats], Floats]


class Sets(NamedTuple):
    """Which values of x belong together. Each function takes an array like x."""

    total: Map
    """The sum over each set of values that share a mean. It broadcasts against x."""
    size: int
    """Of one such set."""
    channel_total: Map
    """The sum over the values that share a mean and a channel, with the channels along the second of two axes."""
    masked: Map = lambda values: values
    """The values, with zeros in the padding."""

    def moments(self, x: Floats) -> tuple[Floats, Floats]:
        mean = self.total(x) / self.size
        mean += self.total(x - mean) / self.size  # This takes out the first sum's own rounding.
        return mean, self.total((x - mean) ** 2) / self.size


class Gradients(NamedTuple):
    """`dweight` and `dbias` are flat."""

    dx: Expected
    dweight: Expected
    dbias: Expected
    dresidual: Expected


@dataclass(frozen=True)
class Layer:
    """Everything but x, broadcast against x."""

    sets: Sets
    mean: Floats
    deviation: Floats
    """sqrt(var + eps)."""
    weight: Floats | float
    bias: Floats | float
    residual: Floats | float
    activation: Activation
    compute_type: DTypeLike
    is_coupled: bool = True
    """Whether the statistics are those of x, so that the gradient flows through them."""
    centres: bool = True
    """Whether the mean is one of those statistics. In RMS norm it is the constant 0."""

    @property
    def drift(self) -> Floats:
        """How far the mean may be off: two units in its last place."""
        return 2 * last_place(self.mean, self.compute_type)

    def forward(self, x: Floats) -> Expected:
        centred, activate = x - self.mean, self.activation.reference.forward
        y, *drifted = (
            self.sets.masked(activate(np, self._z(centred + shift), self.activation.slope))
            for shift in (0.0, self.drift, -self.drift)
        )
        return Expected(y, self.sets.masked(self._size(centred)), _furthest(y, drifted))

    def backward(self, dy: Floats, x: Floats, y: ArrayLike | None) -> Gradients:
        """Where z is within rounding of a step in the activation's gradient, either side is right.

        For ReLU, pass the `y` under test to take its side. Otherwise the jump at such an element is allowed for.
        """
        activation, centred, drift = self.activation, x - self.mean, self.drift
        z = as_float64(y) if y is not None and activation == RELU else self._z(centred)

        def gradients(centred: Floats) -> Gradients:
            at = z if activation.keeps is Keeps.MASK else self._z(centred)
            return self._gradients(activation.reference.backward(np, dy, at, activation.slope), centred)

        rounding = tolerance(self.compute_type) * self._size(centred) + np.abs(self.weight) * drift / self.deviation
        jumps = np.zeros_like(dy) if activation == RELU else activation.jump_near(dy, z, rounding)
        exact, *drifted = (gradients(centred + shift) for shift in (0.0, drift, -drift))
        dx, dweight, dbias, dresidual = (
            Expected(own.value, own.size, jump.size + _furthest(own.value, [other.value for other in others]))
            for own, jump, *others in zip(
                exact, self._gradients(Expected(jumps, jumps), centred), *drifted, strict=True
            )
        )
        return Gradients(dx, _over_sets(dweight), _over_sets(dbias), dresidual)

    def _size(self, centred: Floats) -> Floats:
        """What the error of z is measured against."""
        return np.abs(self.weight) * (1 + np.abs(centred) / self.deviation) + np.abs(self.bias) + np.abs(self.residual)

    def _z(self, centred: Floats) -> Floats:
        return self.weight * centred / self.deviation + self.bias + self.residual

    def _gradients(self, dz: Expected, centred: Floats) -> Gradients:
        total, count, channel_total, masked = self.sets
        normal = centred / self.deviation
        dnormal, size = self.weight * dz.value, np.abs(self.weight) * dz.size
        if self.is_coupled:
            dnormal = dnormal - (self.centres * total(dnormal) + normal * total(dnormal * normal)) / count
            size = size + (self.centres * total(size) + np.abs(normal) * total(size * np.abs(normal))) / count
        return Gradients(
            Expected(masked(dnormal / self.deviation), masked(size / self.deviation)),
            Expected(channel_total(dz.value * normal), channel_total(dz.size * np.abs(normal))),
            Expected(channel_total(dz.value), channel_total(dz.size)),
            Expected(masked(dz.value), masked(dz.size)),
        )


def _over_sets(terms: Expected) -> Expected:
    """Each mean is rounded in its own direction, so the allowances add up where the drifts themselves might cancel."""
    return Expected(terms.value.sum(0), terms.size.sum(0), np.sum(terms.slack, 0))


def _furthest(value: Floats, drifted: Sequence[Floats]) -> Floats:
    """How far a result moves when the mean drifts, either way."""
    return np.max([np.abs(other - value) for other in drifted], axis=0)
