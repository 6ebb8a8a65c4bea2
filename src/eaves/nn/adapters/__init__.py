"""The layers and functions of outside libraries that `convert` knows: one file for each library."""

from functools import lru_cache
from types import FunctionType
from typing import Any

from eaves.nn.adapters import timm, torchvision, transformers, written_norms
from eaves.nn.adapters.library import LibraryLayer
from eaves.nn.adapters.recipes import Unknown
from eaves.nn.fusion import calls
from eaves.nn.fusion.calls import Call
from eaves.nn.rewrite.methods import forward_of

_LAYERS = (*timm.LAYERS, *torchvision.LAYERS, *transformers.LAYERS)
_FUNCTIONS = transformers.FUNCTIONS
_PACKAGES = ("timm.", "torchvision.", "transformers.")
_MOST_CLASSES = 1024


def layer_of(module_class: Any) -> Call | None:
    """The call that a library's layer makes, if Eaves knows its class and its present `forward`."""
    forward = forward_of(module_class)
    found = _recognize(module_class, forward) if str(getattr(forward, "__module__", "")).startswith(_PACKAGES) else None
    return found if type(found) is Call else written_norms.call_of(module_class)


def obstacle(module_class: Any) -> str | None:
    """Why a library's layer is not known as it is now. It is None for any other class."""
    if _library_layer(module_class) is None or layer_of(module_class) is not None:
        return None
    found = _recognize(module_class, module_class.forward)
    return found if isinstance(found, str) else f"the forward of {module_class.__name__} is not the library's"


def function_call(function: Any) -> Call | None:
    """The call that a library's function makes, if Eaves knows it."""
    find = _FUNCTIONS.get(function.__name__)
    return None if find is None or not isinstance(function, FunctionType) else find(function)


def _library_layer(module_class: type) -> LibraryLayer | None:
    if not any(base.__module__.startswith(_PACKAGES) for base in module_class.__mro__):
        return None
    return next((layer for layer in _LAYERS if layer.is_base_of(module_class)), None)


@lru_cache(_MOST_CLASSES)
def _recognize(module_class: type, forward: Any) -> Call | str | None:
    """The call, or why there is none. `forward` is part of the key, since a patch can come and go."""
    layer = _library_layer(module_class)
    try:
        return None if layer is None else layer.recipe(module_class)
    except Unknown as unknown:
        return str(unknown)


calls.KINDS.append(lambda module: (layer := _library_layer(type(module))) is not None and layer.is_listed)
calls.KINDS.append(lambda module: written_norms.is_written_norm(type(module)))
calls.KERNEL_NAMES.update(transformers.KERNEL_NAMES)
