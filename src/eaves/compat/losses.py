"""The loss that `transformers` gives its causal language models."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from eaves.ops.loss.op import cross_entropy_of_copies


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The cross entropy of each position's logits against the next position's label. Backward reads its own copy.

    Args:
        logits: `(..., time, vocab_size)`, in any float type and layout.
        labels: `(..., time)`, not yet shifted.
        vocab_size: The number of classes.
        num_items_in_batch: What to divide the sum by, under gradient accumulation. By default it is a mean.
        ignore_index: Labels with this value do not count.
        shift_labels: Labels that are shifted already. They take the place of `labels`.
        **kwargs: Models pass their own arguments on, and they are ignored.

    Returns:
        The loss, in float32.

    Raises:
        TypeError: Neither kind of labels is given, or they are no integers.
        ValueError: There are not as many labels as positions, or a label on the CPU is no class.
    """
    if logits.shape[-1] != vocab_size:
        logits = logits.reshape(-1, vocab_size)
    target, reduction = next_tokens(labels, shift_labels, ignore_index, logits), reduction_for(num_items_in_batch)
    if hasattr(logits, "__tensor_flatten__") or hasattr(target, "__tensor_flatten__"):
        # A subclass such as DTensor has its own rules for PyTorch's loss, under `loss_parallel()` for one.
        rows = logits.float().reshape(-1, vocab_size)
        loss = F.cross_entropy(rows, target.reshape(-1), ignore_index=ignore_index, reduction=reduction)
    else:
        loss = cross_entropy_of_copies(logits, target, -1, ignore_index=ignore_index, reduction=reduction)
    return per_item(loss, num_items_in_batch)


def next_tokens(labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int, rows: Tensor) -> Tensor:
    """The target for each position of `rows`, which are the logits or the hidden states."""
    if shift_labels is None:
        if labels is None:
            raise TypeError("labels must be a tensor where shift_labels is not given, not None")
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if shift_labels.numel() * rows.shape[-1] != rows.numel():
        raise ValueError(
            f"labels must have one entry for each position of the logits {tuple(rows.shape)}, "
            f"not shape {tuple(shift_labels.shape)}"
        )
    return shift_labels.reshape(rows.shape[:-1]).to(rows.device)


def reduction_for(num_items_in_batch: Tensor | int | None) -> str:
    return "mean" if num_items_in_batch is None else "sum"


def per_item(loss: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    """The mean in float32, from a loss with the reduction that `reduction_for` gave."""
    loss = loss.float()
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch)
