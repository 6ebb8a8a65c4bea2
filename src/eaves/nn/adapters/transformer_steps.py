"""The rotary embedding, the activation modules and the transposed linear layer of `transformers`."""

import inspect
import sys
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from eaves.nn import originals
from eaves.nn.adapters.recipes import Unknown, bare, checked_names, on_own_thread
from eaves.nn.adapters.short_convolutions import is_of_transformers
from eaves.nn.fusion import sizes, transformers
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.graph import Operation
from eaves.nn.fusion.operations.activation import Activate
from eaves.nn.fusion.operations.linear import of_transposed
from eaves.nn.fusion.operations.written_activation import activation_of
from eaves.nn.inputs import has_kernels
from eaves.nn.originals import Originals
from eaves.nn.rewrite.source import names_in
from eaves.ops import fused
from eaves.ops.common.activations import GELU, GELU_TANH, SILU

_ROTARY_NAMES = {"unsqueeze", "rotate_half", "dtype", "to", "float"}
_HALVES_NAMES = {"shape", "torch", "cat"}
_MOST_FUNCTIONS = 256


class RotaryEmbedding(Operation):
    """A call of `apply_rotary_pos_emb`. It saves a dozen calls, and so pays at any size."""

    needs_large_input = True

    def __init__(self, keeps_types: bool, q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: Any = 1) -> None:
        self.x, self.key, self.cos, self.sin = q, k, cos, sin
        self.axis, self.keeps_types = unsqueeze_dim, keeps_types

    def fits(self, x: Any) -> bool:
        cos, sin, axis = self.cos, self.sin, self.axis
        if not (transformers.takes(x) and sizes.is_on_gpu(x) and all(map(has_kernels, (self.key, cos, sin)))):
            return False
        if cos.requires_grad or sin.requires_grad or cos.shape != sin.shape or cos.dtype is not sin.dtype:
            return False
        if not (type(axis) is int and 0 <= axis < cos.ndim and x.device == self.key.device == cos.device == sin.device):
            return False
        table = (*cos.shape[:axis], 1, *cos.shape[axis:])
        return fused.can_rotate(x, table) and fused.can_rotate(self.key, table)

    def run(self) -> Any:
        cos, sin = self.cos.unsqueeze(self.axis), self.sin.unsqueeze(self.axis)
        return self._rotated(self.x, cos, sin), self._rotated(self.key, cos, sin)

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return fused.rotate(x, cos, sin, x.dtype if self.keeps_types else torch.promote_types(x.dtype, cos.dtype))


@lru_cache(_MOST_FUNCTIONS)
def rotary_embedding(function: Any) -> Call | None:
    """A function of this name may pair other channels, or rotate only some. It then runs as it is."""
    helper = function.__globals__.get("rotate_half")
    if not (is_of_transformers(function) and is_of_transformers(helper)):
        return None
    has_known_code = (
        names_in(function.__code__).keys() <= _ROTARY_NAMES and names_in(helper.__code__).keys() <= _HALVES_NAMES
    )
    if not has_known_code or [*inspect.signature(function).parameters] != ["q", "k", "cos", "sin", "unsqueeze_dim"]:
        return None
    keeps_types = on_own_thread(_keeps_types, function) if function.__defaults__ == (1,) else None
    code = Originals((sys.modules[function.__module__], "rotate_half"), of_pytorch=False)
    return None if keeps_types is None else Call(partial(RotaryEmbedding, keeps_types), code)


def _keeps_types(function: Any) -> bool | None:
    """Whether the results have the types of q and k, and not the promoted ones. It is None for another formula."""
    q, k, cos, sin = torch.linspace(0.1, 99, 4 * 2 * 3 * 3 * 8, dtype=torch.float64).sin().view(4, 2, 3, 3, 8)
    q, k, cos, sin = q.float(), k.float(), cos[:, 0], sin[:, 0]
    try:
        results = function(q, k, cos, sin)
        for x, y in zip((q, k), results, strict=True):
            torch.testing.assert_close(y.float(), fused.rotate(x, cos[:, None], sin[:, None], x.dtype))
    except Exception:  # Code that computes something else may fail in any way.
        return None
    (dtype, *others) = {y.dtype for y in results}
    # The example cannot show whether a result that is not cast back would have been widened.
    is_unclear = dtype is not torch.float32 and "float" in names_in(function.__code__)
    return None if others or is_unclear else dtype is torch.float32


def silu(module_class: Any) -> Call:
    """A module that only calls PyTorch's function."""
    checked_names(module_class, {"nn", "functional", "silu"})
    x = torch.linspace(-2, 2, 5, device="cpu")
    if not torch.equal(module_class.forward(bare(module_class), x.clone()), functional.silu(x)):
        raise Unknown(f"{module_class.__name__} does not compute what Eaves expects")
    code = Originals((module_class, "forward"), of_pytorch=False) + originals.of_function("silu")
    return Call(lambda module, input: Activate(input, SILU), code)


def gelu(module_class: Any) -> Call:
    """A module that only calls its attribute `act`, which is usually one of the two forms of PyTorch's function."""
    checked_names(module_class, {"act"})
    if module_class.forward(bare(module_class, act=lambda *given: given), "x") != ("x",):
        raise Unknown(f"{module_class.__name__} does not compute what Eaves expects")

    def describe(module: Any, input: Any) -> Activate | None:
        act = module.act
        if type(act) is partial and not act.args and act.keywords == {"approximate": "tanh"}:
            return Activate(input, GELU_TANH) if act.func is functional.gelu else None
        return Activate(input, GELU) if act is functional.gelu else None

    return Call(describe, Originals((module_class, "forward"), of_pytorch=False) + originals.of_function("gelu"))


def written_gelu(module_class: Any) -> Call:
    """A module that writes an approximation of GELU out, as those of GPT-2, T5 and CLIP do."""
    names = checked_names(module_class, {"torch", "tanh", "sigmoid", "pow", "math", "sqrt", "pi"})
    activation = on_own_thread(activation_of, partial(module_class.forward, bare(module_class)))
    if activation is None:
        raise Unknown(f"{module_class.__name__} does not compute what Eaves expects")
    code = Originals((module_class, "forward"), of_pytorch=False)
    return Call(lambda module, input: Activate(input, activation, widens="pow" in names), code)


def transposed_linear(module_class: Any) -> Call:
    """GPT-2's `Conv1D`, which is a linear layer."""
    checked_names(module_class, {"size", "nf", "torch", "addmm", "bias", "view", "weight"})
    x, weight = torch.arange(8, dtype=torch.float64, device="cpu").view(2, 2, 2)
    y = on_own_thread(module_class.forward, bare(module_class, nf=2, weight=weight, bias=x[0]), x)
    if not torch.equal(y, x @ weight + x[0]):
        raise Unknown(f"{module_class.__name__} does not compute what Eaves expects")
    code = Originals((module_class, "forward"), of_pytorch=False)
    return Call(lambda module, x: of_transposed(x, module.weight, module.bias), code)
