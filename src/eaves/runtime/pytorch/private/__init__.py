"""The private names of PyTorch that the runtime uses, each with a stand-in that needs only public ones.

A stand-in gives the same results more slowly. Where PyTorch has no public way to ask a question, the stand-in gives the
cautious answer, which sends calls through the dispatcher or to the decomposition.
"""

import warnings
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

PRIVATE_NAMES: dict[str, bool] = {}
"""Each name that was looked up, and whether this PyTorch has it."""


def look_up(name: str, stand_in: Any = None, *, needs_cuda: bool = False) -> Any:
    """The object called `module:attribute`, or else the stand-in. A build without CUDA is not asked for CUDA's."""
    if needs_cuda and not torch.backends.cuda.is_built():
        return stand_in
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError):
        PRIVATE_NAMES[name] = False
        return stand_in
    PRIVATE_NAMES[name] = True
    return found


@cache
def warn_of_missing_names() -> None:
    """`convert` or the first call on tensors warns. At import, a filter could turn the warning into a fatal error."""
    if missing := [name for name, is_present in PRIVATE_NAMES.items() if not is_present]:
        message = f"PyTorch {torch.__version__} lacks {', '.join(missing)}, so Eaves takes a slower route"
        warnings.warn(message, stacklevel=2)


def always(*_: Any) -> bool:
    return True
