"""The tensors and options of a loss behind a linear layer, and the checks of their shapes and types."""

from typing import Any, NamedTuple

from eaves.ops.loss.problem import Options
from eaves.runtime import checks
from eaves.runtime.dtypes import DType


class Tensors(NamedTuple):
    x: Any
    linear_weight: Any
    linear_bias: Any
    target: Any
    weight: Any


class Gradients(NamedTuple):
    """The gradients of x, the linear weight and the linear bias. One that is not wanted is None."""

    x_gradient: Any
    weight_gradient: Any
    bias_gradient: Any


class Wanted(NamedTuple):
    """Which of the `Gradients` to make."""

    x: bool
    linear_weight: bool
    linear_bias: bool


class Settings(NamedTuple):
    loss: Options
    logits_type: DType
    """The type in which `F.linear` would multiply, and to which it would round its result."""
    returns_argmax: bool


def check_tensors(tensors: Tensors, options: Options, has_autocast: bool) -> None:
    """Autocast brings floats of other types to the type of the logits, but leaves float64 as it is."""
    x, linear_weight, linear_bias, target, weight = tensors
    if x.ndim == 0:
        raise ValueError("x must have an axis of features, not be a scalar")
    if linear_weight.ndim != 2 or linear_weight.shape[1] != x.shape[-1]:
        raise ValueError(f"linear_weight must have shape (classes, {x.shape[-1]}), not {tuple(linear_weight.shape)}")
    checks.shape("linear_bias", linear_bias, linear_weight.shape[:1])
    checks.shape("weight", weight, linear_weight.shape[:1])
    checks.shape(options.target_name(), target, x.shape[:-1])
    named = {"linear_weight": linear_weight, "linear_bias": linear_bias}
    for name, tensor in named.items():
        if tensor is not None and (not has_autocast or tensor.dtype.itemsize == 8):
            checks.dtype(name, tensor, x.dtype)
    for name, tensor in {**named, options.target_name(): target, "weight": weight}.items():
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} must be on the device of x, {x.device}, not on {tensor.device}")
