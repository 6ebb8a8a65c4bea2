"""The norms of timm, which hold their activation as a child, and its stochastic depth."""

import sys
from functools import cache
from typing import Any

from torch import nn

from eaves.nn.adapters import recipes
from eaves.nn.adapters.library import LibraryLayer
from eaves.nn.batch_norm import SyncBatchNorm

_LAYERS = r"timm\.(models\.)?layers"
_BATCH_NORMS = LibraryLayer(
    rf"{_LAYERS}\.norm_act\.(BatchNormAct2d|SyncBatchNormAct)", recipes.batch_norm_with_activation
)

LAYERS = (
    _BATCH_NORMS,
    LibraryLayer(rf"{_LAYERS}\.norm_act\.FrozenBatchNormAct2d", recipes.frozen),
    LibraryLayer(rf"{_LAYERS}\.(norm_act\.GroupNorm1?Act|norm\.GroupNorm1?)", recipes.group_norm_with_activation),
    LibraryLayer(rf"{_LAYERS}\.drop\.DropPath", recipes.stochastic_depth, is_listed=False),
)


def synchronized_class(module_class: type) -> type | None:
    """What `sync=True` makes of one of timm's two batch norms, and None for any other class."""
    is_exact = module_class.__module__.startswith("timm.") and _BATCH_NORMS.is_base_of(module_class)
    if not is_exact or module_class.__name__ not in ("BatchNormAct2d", "SyncBatchNormAct"):
        return None
    theirs = getattr(sys.modules[module_class.__module__], "SyncBatchNormAct", None)
    return None if theirs is None else _on_eaves(theirs)


@cache
def _on_eaves(theirs: type) -> type:
    """timm's synchronized norm calls `super().forward`, which in this subclass is that of Eaves' module."""

    def reduce(module: nn.Module, protocol: int) -> Any:
        return _new_synchronized, (theirs,), module.__getstate__()

    return type(theirs.__name__, (theirs, SyncBatchNorm), {"__module__": theirs.__module__, "__reduce_ex__": reduce})


def _new_synchronized(theirs: type) -> nn.Module:
    """An empty module, for pickle to fill. Stored pickles call this as `eaves.nn._new_synchronized`."""
    return object.__new__(_on_eaves(theirs))


_new_synchronized.__module__ = "eaves.nn"
