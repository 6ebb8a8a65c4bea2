"""The RMS and layer norms that models write out in elementary operations, known by what they compute.

Such a `forward` may mention only a few names, so that nothing but the module's settings and the types can steer it.
For each set of settings it is tried on examples, which show its formula and the type of its result.
"""

import itertools
import math
import sys
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from eaves.nn import internals
from eaves.nn.adapters.recipes import bare, on_own_thread
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.operations.layer_norm import SMALLEST_EPS, Settings, WrittenNorm
from eaves.nn.inputs import HALVES
from eaves.nn.originals import Originals
from eaves.nn.rewrite.methods import forward_of
from eaves.nn.rewrite.source import names_in
from eaves.runtime.pytorch.routing import ORDINARY

_WEIGHTS, _BIASES, _EPSILONS = ("weight", "gamma", "scale"), ("bias", "beta"), ("eps", "variance_epsilon", "epsilon")
_ATTRIBUTES = (*_WEIGHTS, *_BIASES, *_EPSILONS, "with_scale", "channel_first", "normalized_shape", "_fast_norm")
_ROOTS = {"rsqrt", "sqrt", "normalize", "_norm", "rms_norm2d"}
_NAMES = {
    *(*_ATTRIBUTES, *_ROOTS, "torch", "F", "nn", "functional", "pow", "square", "mean", "any", "str"),
    *("dtype", "to", "type_as", "float", "float32", "float16", "bfloat16"),
}
_HELPERS = {
    "timm": ("rms_norm2d", "fast_rms_norm2d"),
    "diffusers": ("is_torch_npu_available", "torch_npu", "npu_rms_norm"),
}
"""What the norms of a library may mention as well. These names have no effects there."""

_NORMALIZE_EPS = 1e-12
"""The default of `functional.normalize`. It bounds the length of a vector, where a norm's bounds the mean square."""
_EXAMPLE_WIDTH = 5
_MOST_KEPT = 1024


class _Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Formula(NamedTuple):
    centres: bool
    adds_one: bool
    """Whether the factor is 1 + weight, as in Gemma."""
    rank: int | None
    """The number of axes of an input whose axis 1 is normalized. It is None for a norm of the last axis."""


class _Norm(NamedTuple):
    """What a class computes with one set of settings."""

    formula: _Formula
    weight: str
    bias: str
    """These two name the attributes, and are empty for one that the norm lacks."""
    eps: float
    result_types: dict[torch.dtype, torch.dtype]


class _ModuleNorm(WrittenNorm):
    def __init__(self, x: Any, norm: _Norm, values: dict[str, Any]) -> None:
        (centres, _, rank), self._formula = norm.formula, norm.formula
        settings = Settings(None, values.get(norm.weight), values.get(norm.bias), norm.eps, centres, rank and 1)
        super().__init__(x, settings, norm.result_types)

    def fits(self, x: Any) -> bool:
        return super().fits(x) and self._formula.rank in (None, x.ndim)

    def parameters(self) -> tuple[Any, Any]:
        weight, bias = super().parameters()
        return 1.0 + weight.float() if self._formula.adds_one else weight, bias


def is_written_norm(module_class: type) -> bool:
    return call_of(module_class) is not None


def call_of(module_class: type) -> Call | None:
    """The call that a class makes, if its present `forward` mentions only what a norm would."""
    forward = forward_of(module_class)
    takes_a_root = type(forward) is FunctionType and not _ROOTS.isdisjoint(forward.__code__.co_names)
    return _call_of(module_class, forward) if takes_a_root else None


@lru_cache(_MOST_KEPT)
def _call_of(module_class: Any, forward: FunctionType) -> Call | None:
    helpers, names = _HELPERS.get(str(forward.__module__).partition(".")[0], ()), set(names_in(forward.__code__))
    methods: dict[str, Any] = {"forward": forward}
    methods |= {"_norm": getattr(module_class, "_norm", None)} if "_norm" in names else {}
    if not all(_is_plain(method, helpers) for method in methods.values()):
        return None
    attributes = [name for name in _ATTRIBUTES if any(name in names_in(each.__code__) for each in methods.values())]
    if not internals.has_usual_getattr(module_class) or any(hasattr(module_class, name) for name in attributes):
        return None

    def describe(module: Any, x: Any) -> WrittenNorm | None:
        if is_dynamo_compiling() or "_norm" in module.__dict__:
            return None
        values: dict[str, Any] = {name: getattr(module, name, None) for name in attributes}
        settings = [
            (name, _Parameter(each.shape, each.dtype) if type(each) in ORDINARY else each)
            for name, each in values.items()
        ]
        is_hashable = all(isinstance(each, (tuple, int, float, type(None))) for _, each in settings)
        norm = _norm_of(module_class, forward, tuple(settings)) if is_hashable else None
        return None if norm is None else _ModuleNorm(x, norm, values)

    home = sys.modules.get(forward.__module__)
    places = [(module_class, name) for name in methods] + [(home, name) for name in helpers if hasattr(home, name)]
    return Call(describe, Originals(*places, of_pytorch=False))


def _is_plain(method: Any, helpers: tuple[str, ...]) -> bool:
    """Whether a method takes one tensor, mentions only the known names, and reads no global but PyTorch's modules."""
    if type(method) is not FunctionType or method.__closure__:
        return False
    code = method.__code__
    names = set(names_in(code)).difference(helpers)
    read = [method.__globals__[name] for name in names if name in method.__globals__]
    is_of_pytorch = all(isinstance(each, ModuleType) and each.__name__.partition(".")[0] == "torch" for each in read)
    return code.co_argcount == 2 and not code.co_kwonlyargcount and names <= _NAMES and is_of_pytorch


@lru_cache(_MOST_KEPT)
def _norm_of(module_class: Any, forward: FunctionType, settings: tuple[tuple[str, Any], ...]) -> _Norm | None:
    """`forward` is part of the key, since a patch can come and go."""
    return on_own_thread(_try_examples, module_class, dict(settings))


def _try_examples(module_class: Any, settings: dict[str, Any]) -> _Norm | None:
    parameters = {name: each for name, each in settings.items() if type(each) is _Parameter}
    weight, bias = (next((name for name in names if name in parameters), "") for names in (_WEIGHTS, _BIASES))
    shapes = {each.shape for each in parameters.values()}
    shape = shapes.pop() if weight else (_EXAMPLE_WIDTH,)
    is_vector = len(shape) > 0 and 1 < shape[0] == math.prod(shape) and not shapes
    if settings.get("_fast_norm") or not is_vector or not parameters.keys() <= {weight, bias}:
        return None
    eps = next((settings[name] for name in _EPSILONS if name in settings), _NORMALIZE_EPS**2 / shape[0])
    if not (isinstance(eps, float) and SMALLEST_EPS <= eps <= 1):
        return None

    # One row is small enough for eps to matter, or for a constant to show that takes the place of a missing one.
    sizes = max(eps**0.5, 1e-8), 1.0
    ranks = (None, 4) if len(shape) == 1 else (len(shape) + 1,)
    for formula in itertools.starmap(
        _Formula, itertools.product((False, True), (False, True)[: 1 + bool(weight)], ranks)
    ):
        norm = _Norm(formula, weight, bias, eps, {})
        if all(_result_type(module_class, settings, norm, shape[0], sizes, None, rank) for rank in (2, 3, 4)):
            # These squares overflow float16, so only a norm that widens them passes. Autocast does not change that one.
            types = {
                each: _result_type(module_class, settings, norm, shape[0], (400, 400), each, 3)
                for each in (torch.float32, *HALVES)
            }
            taken = types if types[torch.float16] else [torch.float32]
            return norm._replace(result_types={each: found for each in taken if (found := types[each])})
    return None


def _result_type(
    module_class: Any,
    settings: dict[str, Any],
    norm: _Norm,
    width: int,
    sizes: tuple[float, float],
    dtype: torch.dtype | None,
    rank: int,
) -> torch.dtype | None:
    """The type that an example gives, or None if its values are not the formula's.

    The example has two samples of those `sizes`. Without a `dtype`, all is float32 and the comparison is strict.
    """
    centres, adds_one, channels_first_rank = norm.formula
    axis, rank = (1, channels_first_rank) if channels_first_rank else (-1, rank)
    count = 2 ** (rank - 1) * width
    rows = (0.5 + torch.linspace(0.1, 1.3 * count, count).sin()).view(2, -1) * torch.tensor(sizes)[:, None]
    x = rows.view(*[2] * (rank - 1), width).movedim(-1, axis).to(dtype or torch.float32)
    vectors = {
        name: torch.linspace(-2, 3, width).add(index).cos().view(each.shape).to(each.dtype if dtype else torch.float32)
        for index, (name, each) in enumerate(settings.items())
        if type(each) is _Parameter
    }

    exact = x.double().movedim(axis, -1)
    exact = exact - exact.mean(-1, keepdim=True) if centres else exact
    exact = exact * (exact.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    exact = exact * (vectors[norm.weight].double().flatten() + adds_one) if norm.weight else exact
    exact = exact + vectors[norm.bias].double().flatten() if norm.bias else exact
    given = x.clone()
    try:
        # Code that branches on the values fails without them.
        module_class.forward(
            bare(module_class, **settings | {name: each.to("meta") for name, each in vectors.items()}), x.to("meta")
        )
        y = module_class.forward(bare(module_class, **settings | vectors), given)
        tolerance = 1e-5 if dtype is None else 0.05
        agrees = y.shape == x.shape and torch.allclose(y.double().movedim(axis, -1), exact, tolerance, tolerance)
    except Exception:  # Code that computes something else may fail in any way.
        return None
    return y.dtype if agrees and torch.equal(x, given) else None
