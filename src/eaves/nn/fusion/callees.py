"""What the evaluator needs to know of the thing that is called: a layer, a block, or a function."""

import sys
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import nn

from eaves.nn import adapters
from eaves.nn.adapters import written_norms
from eaves.nn.fusion import calls, rules  # noqa: F401  Importing the rules fills the tables of calls.
from eaves.nn.fusion.calls import Call
from eaves.nn.rewrite import entries, functions, wrappers
from eaves.nn.rewrite.methods import REWRITTEN_OF_PYTORCH

SKIPPED = "_eaves_skipped"
"""The attribute of a module that must always be called as it is."""

LIBRARIES = sys.stdlib_module_names | {"torch", "eaves", "numpy"}
"""The packages whose functions are never rewritten."""


def is_layer(module: nn.Module) -> bool:
    """Whether a module is of a kind that Eaves has, be it convertible or not."""
    return any(is_of_kind(module) for is_of_kind in calls.KINDS)


def is_layer_norm(module: nn.Module) -> bool:
    """Whether a module is a layer or RMS norm, be it PyTorch's or written out."""
    return isinstance(module, (nn.LayerNorm, nn.RMSNorm)) or written_norms.is_written_norm(type(module))


def layer_of(module_class: type) -> Call | None:
    """The call that a module of this class makes. Another library's layer joins the table when it is first met."""
    layer = calls.LAYERS.get(module_class)
    if layer is None or not layer.originals.are_intact():
        adapted = adapters.layer_of(module_class)
        if adapted is not None:
            layer = calls.LAYERS[module_class] = adapted
    return layer


def function_call(callee: Any) -> Call | None:
    """The call that a function makes. Another library's function joins the table when it is first met."""
    for known in calls.FUNCTIONS.get(callee.__name__, ()):
        if known.function is callee:
            return known
    adapted = adapters.function_call(callee)
    if adapted is not None:
        calls.FUNCTIONS.setdefault(callee.__name__, []).append(replace(adapted, function=callee))
    return adapted


def known_functions(_: None) -> tuple[Call, ...]:
    return tuple(known for named in calls.FUNCTIONS.values() for known in named)


def is_wanted(function: Any) -> bool:
    """Whether `convert` has found that a fusion may lie in a function. Its decorators do not count."""
    if type(function) is not FunctionType:
        return False
    if id(function.__code__) in functions.WANTED:
        return True
    if not function.__dict__:
        return False
    inner = wrappers.innermost(function)
    return entries.target_of(function) is not None or (
        type(inner) is FunctionType and id(inner.__code__) in functions.WANTED
    )


def is_python_code(function: Any) -> bool:
    """Whether a function is a model's own, or one of the few of PyTorch's that are rewritten too."""
    inner = wrappers.innermost(function)
    if type(inner) is not FunctionType:
        return False
    home = str(inner.__globals__.get("__name__"))
    return inner in REWRITTEN_OF_PYTORCH or home.partition(".")[0] not in LIBRARIES or home.startswith("eaves.bench.")


def may_rewrite(function: Any) -> bool:
    """Whether the function under any decorators has a rewritten form."""
    return is_python_code(function) and functions.rewritten(wrappers.innermost(function)).code is not None


def is_decorated(function: Any) -> bool:
    """Whether a function is wrappers round one that can be rewritten. Those round an entry need no copies."""
    wrapped = list(wrappers.chain(function))
    return len(wrapped) > 1 and not any(map(entries.target_of, wrapped)) and may_rewrite(function)


def written_by(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call may overwrite, if it keeps to PyTorch's conventions."""
    if isinstance(callee, nn.Module):
        is_in_place = callee.__dict__.get("inplace")
    else:
        name = callee.__name__ if isinstance(callee, (FunctionType, type(len))) else ""
        is_in_place = name.endswith("_") or kwargs.get("inplace") or any(each is True for each in args)
    return [*((*args[:1], kwargs.get("input")) if is_in_place else ()), kwargs.get("out")]
