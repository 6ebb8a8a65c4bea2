"""The norms of timm, which hold their activation as a child, its stochastic depth, and its "same" padding."""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from eaves.nn import convolution, originals
from eaves.nn.adapters import recipes
from eaves.nn.adapters.library import LibraryLayer
from eaves.nn.batch_norm import SyncBatchNorm
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.operations import depthwise
from eaves.nn.originals import Originals

_LAYERS = r"timm\.(models\.)?layers"
_BATCH_NORMS = LibraryLayer(
    rf"{_LAYERS}\.norm_act\.(BatchNormAct2d|SyncBatchNormAct)", recipes.batch_norm_with_activation
)


def _same_convolution(module_class: Any) -> Call:
    """A convolution that pads as TensorFlow does: by the size of each input, with an odd element at the end."""
    recipes.checked_names(module_class, {"conv2d_same", "weight", "bias", "stride", "padding", "dilation", "groups"})
    values = torch.linspace(0, 9, 80, dtype=torch.float64, device="cpu").sin()
    x, weight = values[:60].view(1, 2, 5, 6), values[60:].view(2, 1, 2, 5)
    settings = convolution.Settings(weight, None, (2, 2), (0, 0), (3, 1), 2)
    height, width = _same_padding(settings, x.shape)
    expected = functional.conv2d(functional.pad(x, (*width, *height)), *settings)
    recipes.check_agrees(
        module_class, lambda: [(recipes.bare(module_class, **settings._asdict()).forward(x), expected)]
    )
    home = sys.modules[module_class.forward.__module__]
    own = Originals((module_class, "forward"), (home, "conv2d_same"), (home, "pad_same"), of_pytorch=False)
    return Call(_of_same_convolution, own + originals.of_function("conv2d") + originals.of_function("pad"))


def _of_same_convolution(module: Any, x: Any) -> depthwise.PaddedConv2d | None:
    if not depthwise.is_of_kind(module):
        return None
    settings = convolution.settings_of(module)
    return depthwise.PaddedConv2d(x, settings, partial(_same_padding, settings))


def _same_padding(settings: convolution.Settings, shape: Any) -> tuple[tuple[int, int], ...]:
    axes = zip(shape[2:], settings.weight.shape[2:], settings.stride, settings.dilation, strict=True)
    totals = [max((size - 1) * gap - (length - 1) % stride, 0) for length, size, stride, gap in axes]
    return tuple([(total // 2, total - total // 2) for total in totals])


LAYERS = (
    _BATCH_NORMS,
    LibraryLayer(rf"{_LAYERS}\.norm_act\.FrozenBatchNormAct2d", recipes.frozen),
    LibraryLayer(rf"{_LAYERS}\.(norm_act\.GroupNorm1?Act|norm\.GroupNorm1?)", recipes.group_norm_with_activation),
    LibraryLayer(rf"{_LAYERS}\.drop\.DropPath", recipes.stochastic_depth, is_listed=False),
    LibraryLayer(rf"{_LAYERS}\.conv2d_same\.Conv2dSame", _same_convolution, is_listed=False),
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
