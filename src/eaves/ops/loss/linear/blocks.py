"""The loop over blocks of rows: one product makes the logits, the loss's kernels turn them into their own gradient in
place, and two more products turn that into the gradients of x and of the weight.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from eaves.ops.loss import op
from eaves.ops.loss.linear import results
from eaves.ops.loss.linear.problem import Gradients, Settings, Tensors, Wanted
from eaves.ops.loss.linear.products import add_product, scaled
from eaves.runtime.pytorch.private.autograd import keeps_graph
from eaves.runtime.signature import replaced
from eaves.runtime.view import ceil_div

_BLOCK_BYTES = {"cuda": 640 << 20, "cpu": 192 << 20}
"""Each block reads and writes the weight's whole sum, so blocks should be large. A CPU also widens parts of one."""
_ROW_ALIGNMENT = 8
"""cuBLAS has its fast kernels only for rows that start at multiples of 16 bytes, which 50,257 classes would not."""


def block_rows(row_bytes: int, device: torch.device) -> int:
    """A power of two, since the products' tiles then divide a block."""
    return 1 << max(0, (_BLOCK_BYTES[device.type] // max(1, row_bytes)).bit_length() - 1)


class _Head:
    """The linear layer and the loss of one call. x and the target have one axis of rows here."""

    def __init__(self, tensors: Tensors, settings: Settings) -> None:
        self.dtype: Any = settings.logits_type
        self.target, self.class_weight = tensors.target.reshape(-1).long(), tensors.weight
        self.x = tensors.x.reshape(len(self.target), tensors.x.shape[-1])
        self.weight = tensors.linear_weight.to(self.dtype)
        self.is_in_own_type = tensors.linear_weight.dtype == self.dtype
        self.bias = None if tensors.linear_bias is None else tensors.linear_bias.to(self.dtype)
        self.reduction, self.options = settings.loss.reduction, replaced(settings.loss, reduction="none")

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each block's rows, its part of x, and its logits, which the next block's overwrite."""
        count, classes = len(self.target), len(self.weight)
        stride = ceil_div(classes, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        step = block_rows(stride * self.dtype.itemsize, self.x.device)
        memory = self.weight.new_empty(min(step, count), stride)
        # Without rows there is one empty block, whose products are the zeros that the sums need.
        for start in range(0, max(1, count), step):
            x = self.x[start : start + step].to(self.dtype)
            logits = memory[: len(x), :classes]
            if self.bias is None:
                torch.mm(x, self.weight.T, out=logits)
            else:
                torch.addmm(self.bias, x, self.weight.T, out=logits)
            yield slice(start, start + len(x)), x, logits

    def divisor(self, real: torch.dtype) -> Tensor | int:
        """What a reduction divides the sum of the rows' losses by."""
        if self.reduction != "mean":
            return 1
        counts = self.target != self.options.ignore_index
        if self.class_weight is None or not len(self.class_weight):
            return counts.sum().to(real)
        weights = self.class_weight[self.target.clamp(0, len(self.class_weight) - 1)]
        return torch.where(counts, weights, 0).sum(dtype=real)

    def statistics_of(self, rows: slice, statistics: Tensor) -> Tensor:
        fields = self.options.statistics_fields(self.class_weight is not None)
        return statistics[fields * rows.start : fields * rows.stop]

    def differentiate(self, rows: slice, logits: Tensor, statistics: Tensor, dy: Any, dentropy: Any = None) -> None:
        """Write a block's gradient over its logits. `dy` and `dentropy` have one entry for each row of all blocks."""
        upstream = [None if each is None else each[rows] for each in (dy, dentropy)]
        operands = logits, self.target[rows], self.class_weight, statistics, *upstream, logits
        op.BACKWARD.call(operands, (self.options,))

    def add_gradients(self, gradients: Gradients, rows: slice, x: Tensor, dlogits: Tensor) -> None:
        dx, dweight, dbias = gradients
        if dx is not None:
            part = dx.view(self.x.shape)[rows]
            if part.dtype == self.dtype:
                torch.mm(dlogits, self.weight, out=part)
            else:
                part.copy_(torch.mm(dlogits, self.weight, out=x.new_empty(x.shape)))
        if dweight is not None:
            # The only block's product is the whole gradient, which is rounded to the weight's type in any case.
            may_round = self.is_in_own_type and len(x) == len(self.x)
            add_product(dweight, dlogits.T, x, is_first=rows.start == 0, may_round=may_round)
        if dbias is not None:
            total = dlogits.sum(0, dtype=dbias.dtype)
            dbias.copy_(total if rows.start == 0 else dbias + total)


def forward(tensors: Tensors, settings: Settings, early: Wanted, saves: bool) -> tuple[Any, ...]:
    """Returns the fields of `results.Rows`, with y reduced, and then the `early` gradients for a dy of 1."""
    head, is_early = _Head(tensors, settings), any(early)
    found = results.empty_rows(tensors, settings, saves and not is_early)
    gradients, divisor = results.empty_gradients(tensors, early), head.divisor(found.y.dtype)
    dy = (found.y.new_ones(()) / divisor).expand(head.target.shape) if is_early else None
    for rows, x, logits in head.blocks():
        operands = logits, head.target[rows], head.class_weight
        y, entropy, statistics, *_ = op.FORWARD.call(operands, (head.options, saves or is_early, False))
        found.y.view(-1)[rows] = y
        if found.entropy is not None:
            found.entropy.view(-1)[rows] = entropy
        if found.argmax is not None:
            found.argmax.view(-1)[rows] = first_largest(logits, head.target[rows], head.options.ignore_index)
        if found.statistics is not None:
            head.statistics_of(rows, found.statistics).copy_(statistics)
        if is_early:
            head.differentiate(rows, logits, statistics, dy)
            head.add_gradients(gradients, rows, x, logits)
    y, *others = found
    return y if head.reduction == "none" else y.sum() / divisor, *others, *gradients


def backward(
    tensors: Tensors, settings: Settings, wanted: Wanted, statistics: Tensor, dy: Any, dentropy: Any
) -> tuple[Any, ...]:
    """The gradients, from logits that are made again."""
    head, gradients = _Head(tensors, settings), results.empty_gradients(tensors, wanted)
    if head.reduction != "none":
        dy = (dy / head.divisor(dy.dtype)).expand(head.target.shape)
    dy, dentropy = (None if each is None else each.reshape(-1) for each in (dy, dentropy))
    for rows, x, logits in head.blocks():
        head.differentiate(rows, logits, head.statistics_of(rows, statistics), dy, dentropy)
        head.add_gradients(gradients, rows, x, logits)
    del head, logits  # The block and a narrowed weight make room for the rounded gradients.
    return results.in_own_types(gradients, tensors)


def scale(tensors: Tensors, early: Gradients, dy: Tensor) -> tuple[Any, ...]:
    """The gradients that forward made, times dy. They are scaled in place unless another backward may need them."""
    may_overwrite = not keeps_graph()
    return tuple(
        None if gradient is None else scaled(gradient, dy, own.dtype, may_overwrite)
        for gradient, own in zip(early, tensors, strict=False)
    )


def first_largest(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    if logits.shape[-1] == 0:
        return torch.full_like(target, ignore_index)
    return logits.max(-1).indices.masked_fill(target == ignore_index, ignore_index)
