"""The short causal convolutions of Mamba and its kin in `transformers`.

Each model's file has two functions for them, which its layers reach through a global name. A converted layer gets
copies of its methods, and of the functions on the way, that read other names. Those lead to Eaves, and nothing else
uses them.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from eaves.compat.causal_conv1d import causal_conv1d_update, convolve
from eaves.nn.fusion.adapters.base import Override
from eaves.nn.fusion.classes import Recipe, original_class
from eaves.nn.fusion.deferral import Deferral
from eaves.nn.fusion.eligibility import reachable_methods
from eaves.nn.fusion.methods import Method
from eaves.nn.fusion.source import Unfusable, nested_codes
from eaves.nn.inputs import is_ordinary
from eaves.runtime.pytorch.routing import is_recording

_PREFIX = "_eaves_"
_ACTIVATIONS = (None, "silu", "swish", "relu", "relu6", "gelu")
"""These names mean the same in both libraries."""


def _has_kernels(x: Tensor, weight: Tensor, activation: Any) -> bool:
    return is_ordinary(x) and is_ordinary(weight) and activation in _ACTIVATIONS


def _in_place_of_fn(theirs: Any) -> Callable[..., Tensor]:
    def causal_conv1d_fn(
        hidden_states: Tensor,
        weight: Tensor,
        bias: Any = None,
        activation: Any = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        seq_idx = kwargs.get("seq_idx")
        keeps_sequences_apart = kwargs.get("cu_seqlens") is None if seq_idx is None else dilation == 1
        if keeps_sequences_apart and _has_kernels(hidden_states, weight, activation):
            return convolve(hidden_states, weight, bias, activation, dilation=dilation, seq_idx=seq_idx)
        return theirs(hidden_states, weight, bias, activation, dilation=dilation, **kwargs)

    return causal_conv1d_fn


def _in_place_of_update(theirs: Any) -> Callable[..., Tensor]:
    def update(
        hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Any = None, activation: Any = None
    ) -> Tensor:
        # Theirs lets gradients flow through the state.
        if _has_kernels(hidden_states, weight, activation) and not is_recording((hidden_states, conv_state)):
            return causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)
        return theirs(hidden_states, conv_state, weight, bias, activation)

    return update


_STAND_INS = {"causal_conv1d_fn": _in_place_of_fn, "causal_conv1d_update": _in_place_of_update}


def _check_known(name: str, theirs: FunctionType, ours: Callable[..., Tensor]) -> None:
    """Their function must take no argument that ours lacks, and give the known result on an example."""
    parameters, known = (list(inspect.signature(each).parameters) for each in (theirs, ours))
    is_known = theirs.__globals__["__name__"].startswith("transformers.")
    if is_known and parameters in (known, [each for each in known if each != "dilation"]):
        x, state, weight = torch.tensor([[[3, 4]], [[1, 2]], [[1, 10]]], dtype=torch.float32, device="cpu").split(1)
        with torch.autocast("cpu", enabled=False):
            y = theirs(x, state, weight[0]) if name.endswith("update") else theirs(x, weight[0])
        if (y.tolist(), state.tolist()) in (([[[30, 43]]], [[[1, 2]]]), ([[[32, 43]]], [[[3, 4]]])):
            return
    raise Unfusable(f"{name} of transformers has been patched, or has changed")


def _definition(value: Any) -> FunctionType | None:
    """The function under any decorators. With the `kernels` package, one of those wraps it in a module."""
    if isinstance(value, nn.Module):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) else None


def _redirected(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> FunctionType | None:
    """A copy of a function that calls Eaves, or None if it reaches neither of their two functions."""
    namespace, uses = function.__globals__, _uses_of_names(function.__code__)
    renamed = set()
    for name in (name for name, kinds in uses.items() if kinds == {"LOAD_GLOBAL"}):
        callee = _definition(namespace.get(name))
        if callee is not None and name in _STAND_INS:
            ours: Any = _STAND_INS[name](namespace[name])
            _check_known(name, callee, ours)
        elif callee is not None and callee.__globals__ is namespace and callee not in callers:
            ours = _redirected(callee, (*callers, function))
            ours = ours and (_decorated_like(namespace[name], ours) if inspect.isfunction(namespace[name]) else ours)
        else:
            continue
        if ours is not None:
            namespace.setdefault(_PREFIX + name, ours)
            renamed.add(name)
    return _copy(function, _renamed(function.__code__, renamed), function.__closure__) if renamed else None


def _uses_of_names(code: CodeType) -> dict[str, set[str]]:
    uses: dict[str, set[str]] = {}
    for step in (step for each in nested_codes(code) for step in dis.get_instructions(each)):
        if step.opcode in dis.hasname:
            uses.setdefault(step.argval, set()).add(step.opname)
    return uses


def _renamed(code: CodeType, names: set[str]) -> CodeType:
    constants = (_renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts)
    new_names = (_PREFIX + name if name in names else name for name in code.co_names)
    return code.replace(co_names=tuple(new_names), co_consts=tuple(constants))


def _decorated_like(outer: Any, inner: FunctionType) -> FunctionType:
    """`inner` under copies of the wrappers that make up `outer`."""
    if not hasattr(outer, "__wrapped__"):
        return inner
    wrapped, cells = outer.__wrapped__, getattr(outer, "__closure__", None) or ()
    held = [cell == CellType(wrapped) for cell in cells]
    if not any(held):
        raise Unfusable(f"{outer.__qualname__} has a decorator that Eaves cannot see through")
    ours = CellType(_decorated_like(wrapped, inner))
    return _copy(outer, outer.__code__, tuple(ours if holds else cell for cell, holds in zip(cells, held, strict=True)))


def _copy(function: FunctionType, code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _methods(module_class: Any) -> list[Method]:
    methods = []
    for owner, name in reachable_methods(module_class):
        definition = _definition(getattr(owner, name)) if owner is module_class else None
        if redirected := definition and _redirected(definition):
            methods.append(Method(owner, name, _as_one_step(_decorated_like(getattr(owner, name), redirected)), None))
    if not methods:
        raise Unfusable(f"{module_class.__name__} does not call its convolution in the usual way")
    return methods


def _as_one_step(method: FunctionType) -> Callable[..., Any]:
    """Nothing inside the method is fused, and a dry run passes over it."""

    def deferring(module: nn.Module, deferral: Deferral, /, *args: Any, **kwargs: Any) -> Any:
        return deferral.run(method, module, *args, **kwargs)

    return deferring


@functools.lru_cache(maxsize=256)
def _names_a_convolution(function: Any) -> bool:
    codes = nested_codes(inspect.unwrap(function).__code__)
    return any(name.startswith("causal_conv1d_") for code in codes for name in code.co_names)


class ShortConvolution(Override):
    def __init__(self, home: str) -> None:
        super().__init__(home, Recipe("short_convolution", _methods), is_norm=False)
        self.is_listed = True

    def recognizes(self, module: nn.Module) -> bool:
        module_class = original_class(module)
        homes = (sys.modules.get(base.__module__) for base in module_class.__mro__)
        if not any("causal_conv1d_fn" in getattr(home, "__dict__", ()) for home in homes):
            return False
        methods = (getattr(owner, name) for owner, name in reachable_methods(module_class))
        return super().recognizes(module) and any(map(_names_a_convolution, methods))
