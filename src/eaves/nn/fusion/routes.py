"""What a call of a module comes down to, as far as its class decides that.

Only code that the window cannot see can patch a class. So an evaluator finds each class's route once after such code,
and for further modules of that class it checks nothing but their hooks.
"""

from types import FunctionType
from typing import Any

from eaves.nn import internals, originals
from eaves.nn.fusion import callees, calls
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.transformers import NEEDS_LARGE_INPUT
from eaves.nn.rewrite import entries, functions

Route = Call | FunctionType | bool
"""The call that a layer makes, a block's rewritten `forward`, or False if each call must be looked at by itself."""

_UNKNOWN_LAYER = Call(lambda module, input: None, originals.Originals(), is_of_pytorch=True)
"""A layer of PyTorch for which Eaves has no operation."""


def route_of(module_class: Any) -> Route:
    if not internals.has_usual_call(module_class):
        return False
    layer = calls.LAYERS.get(module_class)
    if layer is not None:
        return layer.originals.are_intact() and layer
    forward = getattr(module_class, "forward", None)
    if not callees.is_wanted(forward):
        return module_class.__module__.startswith("torch.nn.modules.") and _is_leaf(module_class) and _UNKNOWN_LAYER
    if hasattr(module_class, NEEDS_LARGE_INPUT):
        return False
    target = entries.target_of(forward)
    return functions.rewritten_function(forward if target is None else getattr(target.owner, target.name)) or False


def _is_leaf(module_class: type) -> bool:
    """Containers and transformers call the modules that they were given, and so may run any code."""
    _, _, home = module_class.__module__.rpartition(".")
    return home in ("activation", "flatten", "padding", "pooling", "sparse", "upsampling")
