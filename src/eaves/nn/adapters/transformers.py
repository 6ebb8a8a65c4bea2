"""The frozen batch norm of the DETR family, BiT's group norm, stochastic depth, and a causal language model's loss.

Each model has its own copy of the first three. The short convolutions have a file to themselves.
"""

import inspect
import sys
from contextlib import suppress
from typing import Any

from torch import nn

from eaves.compat import causal_lm_loss, losses
from eaves.nn import originals
from eaves.nn.adapters import recipes, short_convolutions, transformer_steps
from eaves.nn.adapters.library import FindCall, LibraryLayer
from eaves.nn.adapters.short_convolutions import is_of_transformers
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import has_kernels, is_ordinary
from eaves.nn.originals import Originals
from eaves.ops.loss.linear.op import linear_cross_entropy

_MODELS = r"transformers\.models\.[\w.]+"


class CausalLoss(Operation):
    """A call of a model's `loss_function`, where that is the usual one of a causal language model."""

    name = "loss_function"
    head: Any = None
    """The deferred `Head` whose logits x stands for, if the loss is to be computed without them."""
    words: tuple[str, ...] = ()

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
        self.x, self.labels, self.shift_labels = logits, labels, shift_labels
        self.vocab_size, self.count, self.ignore_index = vocab_size, num_items_in_batch, ignore_index
        self.targets = labels if shift_labels is None else shift_labels

    def fits(self, x: Any) -> bool:
        return has_kernels(x) and is_ordinary(self.targets)

    def run(self) -> Any:
        head, count, ignored = self.head, self.count, self.ignore_index
        if head is None:
            return causal_lm_loss(self.x, self.labels, self.vocab_size, count, ignored, self.shift_labels)
        target = losses.next_tokens(self.labels, self.shift_labels, ignored, head.x).clone()
        scale, softcap = head.scale_and_softcap()
        options = {
            "ignore_index": ignored,
            "reduction": losses.reduction_for(count),
            "scale": scale,
            "softcap": softcap,
        }
        return losses.per_item(
            linear_cross_entropy(head.x, head.weight, target, linear_bias=head.bias, **options), count
        )


def head_of(module: nn.Module) -> nn.Module | None:
    """The layer that makes the logits, if the module is a model of `transformers` that has one."""
    if not any(base.__module__ == "transformers.modeling_utils" for base in type(module).__mro__):
        return None
    with suppress(AttributeError, NotImplementedError):
        head = module.get_output_embeddings()  # type: ignore[operator]
        return head if isinstance(head, nn.Module) else None
    return None


def _causal_loss(function: Any) -> Call | None:
    inner = function.__globals__.get("fixed_cross_entropy")
    is_known = is_of_transformers(function) and is_of_transformers(inner)
    if not is_known or [*inspect.signature(function).parameters] != [*inspect.signature(causal_lm_loss).parameters]:
        return None
    home = sys.modules[function.__module__]
    code = Originals((home, "fixed_cross_entropy"), of_pytorch=False) + originals.of_function("cross_entropy")
    return Call(CausalLoss, code, keyword="logits")


LAYERS = (
    LibraryLayer(rf"{_MODELS}FrozenBatchNorm2d", recipes.frozen),
    LibraryLayer(rf"{_MODELS}GroupNormActivation", recipes.group_norm_with_activation),
    LibraryLayer(rf"{_MODELS}DropPath", recipes.stochastic_depth, is_listed=False),
    LibraryLayer(r"transformers\.activations\.SiLUActivation", transformer_steps.silu, is_listed=False),
    LibraryLayer(r"transformers\.activations\.GELU(Activation|Tanh)", transformer_steps.gelu, is_listed=False),
    LibraryLayer(
        r"transformers\.activations\.(New|Fast|Quick)GELU\w+", transformer_steps.written_gelu, is_listed=False
    ),
    LibraryLayer(r"transformers\.pytorch_utils\.Conv1D", transformer_steps.transposed_linear, is_listed=False),
)
FUNCTIONS: dict[str, FindCall] = {"ForCausalLMLoss": _causal_loss, **short_convolutions.FUNCTIONS}
KERNEL_NAMES = ("loss_function", *FUNCTIONS)
FUNCTIONS["apply_rotary_pos_emb"] = transformer_steps.rotary_embedding
