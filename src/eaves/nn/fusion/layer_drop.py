"""Lets replay trace a model whose LayerDrop is switched off, as it usually is in Whisper, BART, OPT and DETR.

In training, such a model draws `torch.rand([])` on the host for each layer, and skips the layer if that is below a
probability. No trace can branch on a draw, but no draw is below 0. Replay repeats the draws: see `replay/program.py`.
"""

from types import FunctionType
from typing import Any

import torch

from eaves.nn.rewrite import wrappers
from eaves.nn.rewrite.source import names_in

_NAMES = {"rand", "layerdrop"}


def is_in(function: Any) -> bool:
    """Whether the code under a function's decorators looks like a loop with LayerDrop."""
    inner = wrappers.innermost(function)
    return type(inner) is FunctionType and names_in(inner.__code__).keys() >= _NAMES


def is_draw(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return callee is torch.rand and not kwargs and len(args) == 1 and isinstance(args[0], (list, tuple)) and not args[0]


class Draw:
    """What traced code gets for `torch.rand([])`. Any other use fails the trace, as a tensor on the host would."""

    def __init__(self) -> None:
        self.tensor = torch.rand([])

    def __lt__(self, probability: Any) -> Any:
        return False if isinstance(probability, (int, float)) and probability <= 0 else self.tensor < probability
