"""The frozen batch norm of the DETR family, BiT's group norm, stochastic depth, and a causal language model's loss.

Each model has its own copy of the first three. The short convolutions have a file to themselves.
"""

import inspect
import sys
from typing import Any

from eaves.compat import causal_lm_loss
from eaves.nn import originals
from eaves.nn.adapters import recipes, short_convolutions
from eaves.nn.adapters.library import FindCall, LibraryLayer
from eaves.nn.adapters.short_convolutions import is_of_transformers
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.nn.originals import Originals

_MODELS = r"transformers\.models\.[\w.]+"


class CausalLoss(Operation):
    """A call of a model's `loss_function`, where that is the usual one of a causal language model."""

    name = "loss_function"

    def __init__(
        self,
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> None:
        self.x, self.arguments = logits, (labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        self.targets = labels if shift_labels is None else shift_labels

    def fits(self, x: Any) -> bool:
        return has_kernels(x) and is_ordinary(self.targets)

    def run(self) -> Any:
        return causal_lm_loss(self.x, *self.arguments)


def _causal_loss(function: Any) -> Call | None:
    inner = function.__globals__.get("fixed_cross_entropy")
    is_known = is_of_transformers(function) and is_of_transformers(inner)
    if not is_known or [*inspect.signature(function).parameters] != [*inspect.signature(causal_lm_loss).parameters]:
        return None
    home = sys.modules[function.__module__]
    code = Originals((home, "fixed_cross_entropy"), of_pytorch=False) + originals.of_function("cross_entropy")
    return Call(CausalLoss, code)


LAYERS = (
    LibraryLayer(rf"{_MODELS}FrozenBatchNorm2d", recipes.frozen),
    LibraryLayer(rf"{_MODELS}GroupNormActivation", recipes.group_norm_with_activation),
    LibraryLayer(rf"{_MODELS}DropPath", recipes.stochastic_depth, is_listed=False),
)
FUNCTIONS: dict[str, FindCall] = {"ForCausalLMLoss": _causal_loss, **short_convolutions.FUNCTIONS}
KERNEL_NAMES = ("loss_function", *FUNCTIONS)
