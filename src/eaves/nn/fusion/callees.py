"""What the evaluator needs to know of the thing that is called: a layer, a block, or a function."""

import sys
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from eaves.nn import adapters, internals
from eaves.nn.fusion import calls, rules  # noqa: F401  Importing the rules fills the tables of calls.
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.constants import constant
from eaves.nn.rewrite import entries, functions, wrappers

SKIPPED = "_eaves_skipped"
"""The attribute of a module that must always be called as it is."""

LIBRARIES = sys.stdlib_module_names | {"torch", "eaves", "numpy"}
"""The packages whose functions are never rewritten."""
_MODULE_GETATTR = nn.Module.__getattr__
_SEQUENTIAL_FORWARD = nn.Sequential.forward


def is_layer(module: nn.Module) -> bool:
    """Whether a module is of a kind that Eaves has, be it convertible or not."""
    return any(is_of_kind(module) for is_of_kind in calls.KINDS)


def layer_of(module_class: type) -> Call | None:
    return calls.LAYERS.get(module_class) or adapters.layer_of(module_class)


def function_call(callee: Any) -> Call | None:
    """The call that a function makes. The compiler can only compare a function with others, not ask for its name."""
    if is_dynamo_compiling():
        found = [known for known in constant(_all_functions, None) if known.function is callee]
        return found[0] if found else None
    name = callee.__name__
    for known in calls.FUNCTIONS.get(name, ()):
        if known.function is callee:
            return known
    adapted = adapters.function_call(callee)
    if adapted is not None:
        calls.FUNCTIONS.setdefault(name, []).append(replace(adapted, function=callee))
    return adapted


def _all_functions(_: None) -> tuple[Call, ...]:
    return tuple(known for named in calls.FUNCTIONS.values() for known in named)


def only_forward(module: nn.Module) -> Any:
    """The function that a call of the module comes down to, or None if the call does more than run a method."""
    state, module_class = module.__dict__, type(module)  # A class with `__getattr__` makes other look-ups slow.
    if internals.has_hooks(state) or SKIPPED in state or not internals.has_usual_call(module_class):
        return None
    if "forward" not in state:
        return module_class.forward
    own = state["forward"]  # Accelerate leaves the bound method here when it removes its hooks.
    return own.__func__ if isinstance(own, MethodType) and own.__self__ is module else None


def has_usual_attributes(module_class: Any) -> bool:
    return module_class.__getattr__ is _MODULE_GETATTR and module_class.__getattribute__ is object.__getattribute__


def has_usual_look_up(module_class: Any) -> bool:
    return module_class.__getattribute__ is object.__getattribute__


def plain_child(module: nn.Module, name: str) -> nn.Module | None:
    """The child of this name, unless another attribute hides it."""
    child = internals.children_of(module).get(name)
    if child is None or name in module.__dict__ or hasattr(type(module), name):
        return None
    return child if has_usual_attributes(type(module)) else None


def is_wanted(function: Any) -> bool:
    """Whether `convert` has found that a fusion may lie in a function. Its decorators do not count."""
    if type(function) is not FunctionType:
        return False
    if not function.__dict__:
        return functions.is_wanted(function)
    inner = wrappers.innermost(function)
    return entries.target_of(function) is not None or (type(inner) is FunctionType and functions.is_wanted(inner))


def is_python_code(function: Any) -> bool:
    """Whether a function is a model's own. Of PyTorch's, only the `forward` of `Sequential` calls other layers."""
    inner = wrappers.innermost(function)
    if type(inner) is not FunctionType:
        return False
    home = str(inner.__globals__.get("__name__"))
    return inner is _SEQUENTIAL_FORWARD or home.partition(".")[0] not in LIBRARIES or home.startswith("eaves.bench.")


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
