"""Layer and RMS norm, as modules and as calls of `functional.layer_norm` and `rms_norm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn import internals, layer_norm
from eaves.nn.fusion import calls, sizes, transformers
from eaves.nn.fusion.graph import Operation
from eaves.nn.fusion.operations.epilogue import WithEpilogue
from eaves.nn.inputs import HALVES
from eaves.nn.namesake import Result
from eaves.ops import fused
from eaves.ops.layer_norm import op
from eaves.ops.layer_norm.planner import Arrays
from eaves.ops.layer_norm.problem import Options
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.pytorch.tensors import autocast_type

SMALLEST_EPS = 1e-30


class Settings(NamedTuple):
    """What one call reads beside its input."""

    normalized_shape: Any
    weight: Any
    bias: Any
    eps: Any
    centres: bool
    axis: int | None = None
    """Where the normalized axes begin, if they are not the last ones."""


class LayerNorm(WithEpilogue):
    name = "layer_norm"
    condition = "when its input is large"
    takes_residual = False
    keeps_more_than_pytorch = is_pure = needs_large_input = True

    skip: Tensor | None = None
    """What is added to x first. Its type is no wider than that of x."""
    gives_sum = False
    sum: Tensor | None = None
    """With `gives_sum`, this is `x + skip` once the norm has run."""
    alias: Any = None
    """A rule's request for a second result: see `rules/aliases.py`."""
    wanted_type: torch.dtype | None = None
    """The type to which the only consumer would convert the result first."""
    modulation: tuple[Tensor, Tensor | None] | None = None
    """For a norm without parameters, the factor and the shift that follow it. Each has a vector for each sample."""

    def __init__(self, x: Any, settings: Settings) -> None:
        self.x, self.settings = x, settings

    def fits(self, x: Any) -> bool:
        """Whether x is large, and neither Eaves nor PyTorch would raise."""
        shape, weight, bias, eps, centres, _ = self.settings
        if not (transformers.is_large(x) and isinstance(shape, (tuple, list))):
            return False
        shape, is_widened = tuple(shape), x.dtype in HALVES and (x.is_cpu or autocast_type(x) is not None)
        if not shape or x.shape[-len(shape) :] != shape:
            return False
        for each in (weight, bias):
            if each is not None and not (type(each) in ORDINARY and each.shape == shape and each.device == x.device):
                return False
        types = {each.dtype for each in (weight, bias) if each is not None}
        if not (types <= {x.dtype} or (is_widened and types == {torch.float32})):
            return False
        return (eps is None and not centres) or (isinstance(eps, float) and SMALLEST_EPS <= eps <= 1)

    def result_type(self) -> torch.dtype:
        return op.default_type(self.x, None, self.settings.centres) or self.x.dtype

    def keeps_order(self) -> bool:
        """Whether PyTorch's result has the memory order of x, as opposed to being contiguous."""
        return not layer_norm.gives_contiguous(self.x, self.settings.centres)

    def result(self) -> Result:
        return Result(self.result_type(), self.keeps_order())

    def pytorch_keeps_x(self) -> bool:
        return self.result_type() is self.x.dtype

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        """A norm without parameters may yet be modulated, by a factor that is computed after it."""
        return self.settings.weight is None and self.settings.bias is None

    def shape(self) -> tuple[int, ...]:
        return tuple(self.settings.normalized_shape)

    def parameters(self) -> tuple[Any, Any]:
        """The weight and the bias as the kernel takes them."""
        return self.settings.weight, self.settings.bias

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        _, _, _, eps, centres, axis = self.settings
        weight, bias = self.modulation or self.parameters()
        if self.modulation and self.activation and bias is not None:
            bias = bias.clone()  # PyTorch's add keeps nothing, so other code is free to overwrite the shift.
        arrays = Arrays(x, None, self.skip, weight, bias, op.rms_eps(None, x, None) if eps is None else eps)
        options = Options(self.shape(), axis, centres, self.activation, self.modulation is not None)
        dtype = self.wanted_type or self.result_type()
        needs_new_order = not (x.is_contiguous() or self.keeps_order())
        if self.gives_sum:
            y, self.sum = op.normalize(arrays, options, dtype, True, is_contiguous=needs_new_order)
        elif self.alias is None or needs_new_order:
            y = op.normalize(arrays, options, dtype, False, is_contiguous=needs_new_order)
        else:
            y, second = fused.layer_norm_with_alias(arrays, options, dtype, may_have_hooks=not sizes.CAPTURE.is_on)
            self.alias.fill(second, x)
        return y


class RMSNorm(LayerNorm):
    name = "rms_norm"

    def pytorch_keeps_x(self) -> bool:
        """Where it is made of several operations, those keep a float32 copy of a half x, or only the normalized x."""
        return self.x.dtype not in HALVES and self.x.requires_grad


class SumOfNorm(Operation):
    """The second result of a norm that has taken the add before it. It lies behind that norm in the window."""

    is_pure = True

    def __init__(self, norm: LayerNorm) -> None:
        self.x, self.norm = norm.x, norm

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        return True

    def run(self) -> Any:
        return self.norm.sum


class WrittenNorm(RMSNorm):
    """A norm of one axis that a model writes out in elementary operations. One call saves time at any size."""

    def __init__(self, x: Any, settings: Settings, result_types: dict[torch.dtype, torch.dtype]) -> None:
        """`result_types` has the type of the result for each type of x that the formula holds for."""
        self.x, self.settings, self._result_types = x, settings, result_types

    def fits(self, x: Any) -> bool:
        _, weight, bias, _, _, axis = self.settings
        if not (transformers.takes(x) and x.dtype in self._result_types and x.ndim > (axis or 0)):
            return False
        is_beside = (weight is None or weight.device == x.device) and (bias is None or bias.device == x.device)
        return is_beside and (weight is None or weight.numel() == x.shape[axis or -1])

    def result_type(self) -> torch.dtype:
        return self._result_types[self.x.dtype]

    def keeps_order(self) -> bool:
        return True

    def pytorch_keeps_x(self) -> bool:
        return not self.settings.centres and super().pytorch_keeps_x()

    def shape(self) -> tuple[int, ...]:
        return (self.x.shape[self.settings.axis or -1],)

    def parameters(self) -> tuple[Any, Any]:
        _, weight, bias, *_ = self.settings
        return _flat(weight), _flat(bias)


class _TracedNorm(WrittenNorm):
    def pytorch_keeps_x(self) -> bool:
        """The trace has shown that nothing writes to x."""
        return True


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()


def _traced_norm(
    x: Any, weight: Any, bias: Any, eps: float, axis: int | None, x_type: torch.dtype, result_type: torch.dtype
) -> _TracedNorm:
    return _TracedNorm(x, Settings(None, weight, bias, eps, False, axis), {x_type: result_type})


def written_rms_norm(x: Tensor, *arguments: Any) -> Tensor:
    """What replay puts in the place of the steps of an RMS norm. The arguments are those of `_traced_norm`."""
    return _traced_norm(x, *arguments).run()


def _of_layer_norm(module: Any, input: Any) -> LayerNorm:
    return LayerNorm(input, Settings(module.normalized_shape, *internals.weight_and_bias(module), module.eps, True))


def _of_rms_norm(module: Any, x: Any) -> RMSNorm:
    return RMSNorm(x, Settings(module.normalized_shape, module.weight, None, module.eps, False))


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> LayerNorm:
    return LayerNorm(input, Settings(normalized_shape, weight, bias, eps, True))


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> RMSNorm:
    return RMSNorm(input, Settings(normalized_shape, weight, None, eps, False))


for _layer, _of_module, _name, _of_call in (
    (nn.LayerNorm, _of_layer_norm, "layer_norm", _layer_norm),
    (nn.RMSNorm, _of_rms_norm, "rms_norm", _rms_norm),
):
    calls.layer(_layer, _of_module, _name)
    calls.function(functional, _name, _of_call)
    calls.kind(_name, _layer)
calls.own_function(written_rms_norm, _traced_norm)
