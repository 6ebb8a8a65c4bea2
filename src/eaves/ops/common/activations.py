"""The activations that a layer can fuse: one record each, with its formulas for every back end.

A new activation is one record here, listed in `ACTIVATIONS`, and its function and gradient in activations.cl. Formulas
take their library as the first argument, so that importing this file imports neither PyTorch nor LLVM.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from eaves.ops.common import normal
from eaves.runtime import checks
from eaves.runtime.accuracy import Expected, Floats


class Keeps(Enum):
    """What backward must know of the activation's input `z`."""

    NOTHING = auto()
    MASK = auto()
    """One bit for each element: whether the gradient is the one at z = 1, which is dy, or the one at z = -1."""
    INPUT = auto()
    """The value of z, which backward computes again."""


class Formulas(NamedTuple):
    """An activation written for one back end."""

    forward: Callable[..., Any]
    """`(library, z, slope) -> y`."""
    backward: Callable[..., Any]
    """`(library, dy, z, slope) -> dz`."""


@dataclass(frozen=True, repr=False)
class Activation:
    """The function that a layer applies last. The record of the identity is false."""

    name: str | None
    """What users call it."""
    keeps: Keeps = field(compare=False)
    c: str = field(compare=False)
    """The function in activations.cl. A GPU kernel gets it as the constant `ACTIVATION`."""
    cpu: Formulas = field(compare=False)
    """The library of these formulas is `eaves.runtime.cpu.simd`."""
    pytorch: Formulas = field(compare=False)
    """The library of these formulas is `torch`."""
    reference: Formulas = field(compare=False)
    """The float64 definition. The library is NumPy, and backward returns an `Expected`."""
    steps: tuple[float, ...] = field(default=(), compare=False)
    """The values of z at which the gradient jumps. Within rounding of one, either side is right."""
    slope: float = 0.0
    """The parameter of an activation that has one. Kernels get it as an argument, so a new value compiles nothing."""

    # PyTorch's operators and `saved` carry an activation as these two values, as they would a named tuple's fields.
    _fields = ("name", "slope")

    @staticmethod
    def _make(values: Any) -> "Activation":
        return restore(*values)

    @property
    def generic(self) -> "Activation":
        """The record with its default slope: a CPU kernel's compile-time constant."""
        return ACTIVATIONS[self.name]

    def jump_near(self, dy: Floats, z: Floats, rounding: Floats) -> Floats:
        """How far dz may be off because an error of `rounding` in z carries it across a step."""
        jumps = np.zeros_like(dy)
        for step in self.steps:
            sides = [np.full_like(dy, np.nextafter(step, side)) for side in (-np.inf, np.inf)]
            below, above = (self.reference.backward(np, dy, side, self.slope).value for side in sides)
            jumps += np.where(np.abs(z - step) <= rounding, np.abs(above - below), 0)
        return jumps

    def __bool__(self) -> bool:
        return self.name is not None

    def __repr__(self) -> str:
        # This stands in `explain` and in the key of a compiled CPU kernel.
        return self.c

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.name, self.slope)


def _single_term(dz: Floats) -> Expected:
    return Expected(dz, np.abs(dz))


IDENTITY = Activation(
    name=None,
    keeps=Keeps.NOTHING,
    c="identity",
    cpu=Formulas(lambda simd, z, _: z, lambda simd, dy, z, _: dy),
    pytorch=Formulas(lambda torch, z, _: z, lambda torch, dy, z, _: dy),
    reference=Formulas(lambda np, z, _: z, lambda np, dy, z, _: _single_term(dy)),
)

RELU = Activation(
    name="relu",
    keeps=Keeps.MASK,
    c="relu",
    # Each test is false for NaN, which therefore passes through.
    cpu=Formulas(lambda simd, z, _: simd.where(z <= 0, 0.0, z), lambda simd, dy, z, _: simd.where(z <= 0, 0.0, dy)),
    pytorch=Formulas(lambda torch, z, _: z.relu(), lambda torch, dy, z, _: torch.where(z <= 0, 0, dy)),
    reference=Formulas(lambda np, z, _: np.maximum(z, 0), lambda np, dy, z, _: _single_term(np.where(z <= 0, 0, dy))),
    steps=(0,),
)


def _relu6_backward(library: Any, dy: Any, z: Any, _: Any) -> Any:
    return library.where((z <= 0) | (z >= 6), 0.0, dy)


RELU6 = Activation(
    name="relu6",
    keeps=Keeps.MASK,
    c="relu6",
    cpu=Formulas(lambda simd, z, _: simd.where(z <= 0, 0.0, simd.where(z >= 6, 6.0, z)), _relu6_backward),
    pytorch=Formulas(lambda torch, z, _: torch.nn.functional.relu6(z), _relu6_backward),
    reference=Formulas(lambda np, z, _: np.clip(z, 0, 6), lambda *arguments: _single_term(_relu6_backward(*arguments))),
    steps=(0, 6),
)


def _leaky_relu(library: Any, z: Any, slope: Any) -> Any:
    return library.where(z > 0, z, z * slope)


def _leaky_relu_backward(library: Any, dy: Any, z: Any, slope: Any) -> Any:
    return library.where(z > 0, dy, dy * slope)


LEAKY_RELU = Activation(
    name="leaky_relu",
    keeps=Keeps.MASK,
    c="leaky_relu",
    cpu=Formulas(_leaky_relu, _leaky_relu_backward),
    pytorch=Formulas(lambda torch, z, slope: torch.nn.functional.leaky_relu(z, slope), _leaky_relu_backward),
    reference=Formulas(_leaky_relu, lambda *arguments: _single_term(_leaky_relu_backward(*arguments))),
    steps=(0,),
    slope=0.01,
)


def _hardswish_backward(library: Any, dy: Any, z: Any, _: Any) -> Any:
    return library.where(z <= -3, 0.0, library.where(z < 3, dy * (z * (1 / 3) + 0.5), dy))


def _hardswish_backward_reference(np: Any, dy: Floats, z: Floats, slope: float) -> Expected:
    """The derivative crosses zero at z = -1.5, so its size is that of its two terms."""
    dz = _hardswish_backward(np, dy, z, slope)
    return Expected(dz, np.where(np.abs(z) < 3, np.abs(dy) * (np.abs(z) / 3 + 0.5), np.abs(dz)))


HARDSWISH = Activation(
    name="hardswish",
    keeps=Keeps.INPUT,
    c="hardswish",
    cpu=Formulas(lambda simd, z, _: z * simd.minimum(simd.maximum((z + 3) * (1 / 6), 0.0), 1.0), _hardswish_backward),
    pytorch=Formulas(lambda torch, z, _: torch.nn.functional.hardswish(z), _hardswish_backward),
    reference=Formulas(lambda np, z, _: z * (np.clip(z + 3, 0, 6) / 6), _hardswish_backward_reference),
    steps=(-3, 3),
)


def _silu_backward_cpu(simd: Any, dy: Any, z: Any, _: Any) -> Any:
    sigmoid = 1 / simd.sigmoid_denominator(z)
    return dy * (sigmoid * simd.fma(z, 1 - sigmoid, 1))


@np.errstate(all="ignore")
def _silu_backward_reference(np: Any, dy: Floats, z: Floats, _: float) -> Expected:
    """The derivative crosses zero near z = -1.28, so its size is that of its two terms."""
    sigmoid, complement = 1 / (1 + np.exp(-z)), 1 / (1 + np.exp(z))
    return Expected(dy * sigmoid * (1 + z * complement), np.abs(dy) * sigmoid * (1 + np.abs(z) * complement))


SILU = Activation(
    name="silu",
    keeps=Keeps.INPUT,
    c="silu",
    cpu=Formulas(lambda simd, z, _: z / simd.sigmoid_denominator(z), _silu_backward_cpu),
    pytorch=Formulas(
        lambda torch, z, _: torch.nn.functional.silu(z),
        lambda torch, dy, z, _: dy * z.sigmoid() * (1 + z * (-z).sigmoid()),
    ),
    reference=Formulas(np.errstate(all="ignore")(lambda np, z, _: z / (1 + np.exp(-z))), _silu_backward_reference),
)


def _gelu_backward_cpu(simd: Any, dy: Any, z: Any, _: Any) -> Any:
    cdf, bell = normal.distribution(simd, z)
    return dy * simd.fma(z * normal.DENSITY_AT_ZERO, bell, cdf)


def _gelu_backward_pytorch(torch: Any, dy: Any, z: Any, _: float) -> Any:
    return dy * (0.5 * torch.erfc(z * -(0.5**0.5)) + z * normal.DENSITY_AT_ZERO * torch.exp(-0.5 * z * z))


def _normal_cdf(z: Floats) -> Floats:
    return np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2)) / 2


@np.errstate(all="ignore")
def _gelu_backward_reference(np: Any, dy: Floats, z: Floats, _: float) -> Expected:
    """The derivative has three terms: 1/2, erf(z / sqrt(2)) / 2, and z times the density."""
    cdf, last = _normal_cdf(z), z * normal.DENSITY_AT_ZERO * np.exp(-z * z / 2)
    return Expected(dy * (cdf + last), np.abs(dy) * (0.5 + np.abs(cdf - 0.5) + np.abs(last)))


GELU = Activation(
    name="gelu",
    keeps=Keeps.INPUT,
    c="gelu",
    cpu=Formulas(lambda simd, z, _: z * normal.distribution(simd, z)[0], _gelu_backward_cpu),
    pytorch=Formulas(lambda torch, z, _: torch.nn.functional.gelu(z), _gelu_backward_pytorch),
    reference=Formulas(np.errstate(all="ignore")(lambda np, z, _: z * _normal_cdf(z)), _gelu_backward_reference),
)

# GELU's tanh form is z * (1 + tanh(u)) / 2, with u = sqrt(2 / pi) * (z + 0.044715 * z**3). That sum cancels where z is
# negative, so Eaves computes its equal, z * sigmoid(logit), with logit = 2 * u = z * (_LINEAR + _CUBIC * z**2).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SATURATED_SQUARE = 1e4
"""The sigmoid is 0 or 1 in every type once z**2 is this large. The cap keeps the gradient from being 0 * inf."""


def _logit_and_derivative(library: Any, z: Any) -> tuple[Any, Any]:
    square = library.where(z * z < _SATURATED_SQUARE, z * z, _SATURATED_SQUARE)
    return z * (_LINEAR + _CUBIC * square), _LINEAR + 3 * _CUBIC * square


def _gelu_tanh_backward_cpu(simd: Any, dy: Any, z: Any, _: Any) -> Any:
    logit, derivative = _logit_and_derivative(simd, z)
    sigmoid = 1 / simd.sigmoid_denominator(logit)
    return dy * simd.fma(sigmoid * (1 - sigmoid) * z, derivative, sigmoid)


def _gelu_tanh_backward_pytorch(torch: Any, dy: Any, z: Any, _: float) -> Any:
    logit, derivative = _logit_and_derivative(torch, z)
    return dy * (logit.sigmoid() + logit.sigmoid() * (-logit).sigmoid() * z * derivative)


@np.errstate(all="ignore")
def _gelu_tanh_reference(np: Any, z: Floats, _: float) -> Any:
    return z / (1 + np.exp(-_logit_and_derivative(np, z)[0]))


@np.errstate(all="ignore")
def _gelu_tanh_backward_reference(np: Any, dy: Floats, z: Floats, _: float) -> Expected:
    """The derivative has three terms: 1/2, tanh(u) / 2, and z times the slope of those two."""
    logit, derivative = _logit_and_derivative(np, z)
    sigmoid = 1 / (1 + np.exp(-logit))
    last = sigmoid / (1 + np.exp(logit)) * z * derivative
    return Expected(dy * (sigmoid + last), np.abs(dy) * (0.5 + np.abs(sigmoid - 0.5) + np.abs(last)))


GELU_TANH = Activation(
    name="gelu_tanh",
    keeps=Keeps.INPUT,
    c="gelu_tanh",
    cpu=Formulas(
        lambda simd, z, _: z / simd.sigmoid_denominator(z * simd.fma(z * z, _CUBIC, _LINEAR)), _gelu_tanh_backward_cpu
    ),
    pytorch=Formulas(lambda torch, z, _: z * _logit_and_derivative(torch, z)[0].sigmoid(), _gelu_tanh_backward_pytorch),
    reference=Formulas(_gelu_tanh_reference, _gelu_tanh_backward_reference),
)

# CLIP's approximation of GELU is z * sigmoid(_STEEPNESS * z). Only `convert` uses it, so users cannot name it.
_STEEPNESS = 1.702


def _quick_gelu_backward_cpu(simd: Any, dy: Any, z: Any, _: Any) -> Any:
    sigmoid = 1 / simd.sigmoid_denominator(z * _STEEPNESS)
    return dy * simd.fma(sigmoid * (1 - sigmoid) * z, _STEEPNESS, sigmoid)


def _quick_gelu_backward_pytorch(torch: Any, dy: Any, z: Any, _: float) -> Any:
    logit = _STEEPNESS * z
    return dy * (logit.sigmoid() + logit.sigmoid() * (-logit).sigmoid() * z * _STEEPNESS)


QUICK_GELU = Activation(
    name="quick_gelu",
    keeps=Keeps.INPUT,
    c="quick_gelu",
    cpu=Formulas(lambda simd, z, _: z / simd.sigmoid_denominator(z * _STEEPNESS), _quick_gelu_backward_cpu),
    pytorch=Formulas(lambda torch, z, _: z * (_STEEPNESS * z).sigmoid(), _quick_gelu_backward_pytorch),
    reference=Formulas(
        np.errstate(all="ignore")(lambda np, z, _: z / (1 + np.exp(-_STEEPNESS * z))),
        lambda np, dy, z, slope: _silu_backward_reference(np, dy, _STEEPNESS * z, slope),
    ),
)

ACTIVATIONS = {
    each.name: each for each in (IDENTITY, RELU, RELU6, LEAKY_RELU, HARDSWISH, SILU, GELU, GELU_TANH, QUICK_GELU)
}
ACTIVATIONS["swish"] = SILU
NAMES = tuple(name for name in ACTIVATIONS if name != QUICK_GELU.name)
"""The names that users may pass."""

Argument = str | tuple[str, float] | None
"""How users name an activation."""


def lookup(argument: Any) -> Activation:
    """Parse the argument `activation`.

    Args:
        argument: None, a name, `("leaky_relu", slope)`, or a record, which is returned as it is.

    Raises:
        ValueError: The name is unknown or takes no slope, or the slope is not finite.
        TypeError: The slope is no number.
    """
    if isinstance(argument, Activation):
        return argument
    if argument is None:
        return IDENTITY
    if not isinstance(argument, (tuple, list)):
        checks.choice("activation", argument, NAMES)
        return ACTIVATIONS[argument]
    if len(argument) != 2 or argument[0] != LEAKY_RELU.name:
        raise ValueError(f"activation must be a name or the pair ('leaky_relu', slope), not {argument!r}")
    return restore(LEAKY_RELU.name, checks.normal("activation's slope", argument[1]))


def restore(name: str | None, slope: float) -> Activation:
    """The record with this `name` and `slope`."""
    activation = QUICK_GELU if name == QUICK_GELU.name else lookup(name)
    return activation if slope == activation.slope else replace(activation, slope=slope)
