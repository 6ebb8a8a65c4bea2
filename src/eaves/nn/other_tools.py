"""Tools of PyTorch that undo Eaves' modules, or cannot handle them. Each gets an error or a warning with the remedy."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from eaves.nn import internals

_REMEDY = "call eaves.nn.revert(model) first"


class Namesake:
    """What the modules that `convert` installs have in common."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(f"TorchScript cannot compile eaves.nn.{type(self).__name__}: {_REMEDY}, or use torch.export")


def named_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A batch norm's method. `convert_sync_batchnorm` calls it on the module that it is about to throw away."""
    caller = sys._getframe(1)
    is_converter = caller.f_code.co_name == "convert_sync_batchnorm"
    # Our own method of that name goes through PyTorch's.
    if is_converter and not issubclass(caller.f_locals.get("cls", object), Namesake):
        warnings.warn(
            "convert_sync_batchnorm replaces Eaves' batch norms with unfused ones: call eaves.nn.convert "
            "again afterwards, or use eaves.nn.convert(model, sync=True) in its place",
            stacklevel=2,
        )
    return nn.Module.named_children(module)


def warn_if_folding() -> None:
    """For a batch norm that torch.fx traces. Its folding matches exact classes, and so would pass over ours."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(name.startswith(("torch.fx.experimental.optimization", "torch.ao.quantization")) for name in callers):
        warnings.warn(f"torch.fx cannot fold Eaves' batch norms into convolutions: {_REMEDY}", stacklevel=2)


def refuse_quantization_fusers(namesakes: dict[type, type]) -> None:
    """`fuse_modules` looks up exact classes too, and its own error would only say that it found none."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"torch.ao.quantization cannot fuse Eaves' batch norms and convolutions: {_REMEDY}")

    for classes in list(internals.quantization_fusers):
        internals.quantization_fusers.setdefault(tuple(namesakes.get(each, each) for each in classes), refuse)
