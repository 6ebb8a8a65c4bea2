"""The losses in PyTorch's own operations, for export, transforms, second derivatives and devices without kernels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from eaves.ops.loss.planner import Arrays, check_shapes
from eaves.ops.loss.problem import Options
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import compute_type, in_order_of
from eaves.runtime.signature import Call, fields_of


class _Rows:
    """The softmax of each row, with the classes last. Tensors with one number for each row keep that axis."""

    def __init__(self, arrays: Arrays, options: Options) -> None:
        x, target, weight = arrays
        self.shape, self.axis = check_shapes(arrays, options), options.class_axis(x.ndim)
        x, target = x.movedim(self.axis, -1).to(compute_type(x.dtype)), target.long().unsqueeze(-1)
        classes = x.shape[-1]
        self.is_ignored, self.is_masked = target == options.ignore_index, x == -math.inf
        self.index = target.clamp(0, classes - 1)
        # A target that is no class spoils its row, as it does in the kernels.
        spoiler = torch.where(self.is_ignored | (self.index == target), 0.0, math.nan)
        z = (x.masked_fill(self.is_ignored, 0) + spoiler) * options.scale
        self.tanh: Tensor | None = None
        if options.softcap is not None:
            self.tanh = (z / options.softcap).tanh()
            z = self.tanh * options.softcap
        self.z = z.masked_fill(self.is_masked & ~self.is_ignored, -math.inf)
        self.log_p = self.z.log_softmax(-1)

        self.weight = None if weight is None else weight.to(x.dtype)
        ones = torch.ones_like(target, dtype=x.dtype)
        self.target_weight = ones if self.weight is None else self.weight[self.index]
        self.divisor = self.result(self.target_weight).sum() if options.reduction == "mean" else 1

    def finite_log_p(self) -> Tensor:
        """Where a probability is 0, any finite logarithm gives the entropy and its derivatives the right terms."""
        return self.log_p.clamp(min=-2000)

    def entropy(self) -> Tensor:
        return -_total(self.log_p.exp() * self.finite_log_p())

    def result(self, values: Tensor) -> Tensor:
        return values.masked_fill(self.is_ignored, 0).squeeze(-1).contiguous()


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def native(call: Call) -> tuple[Tensor | None, ...] | None:
    x, options, real = call.x, call.options, compute_type(call.x.dtype)
    if options.z_loss or options.softcap is not None or options.returns_entropy or options.scale != 1:
        return None
    shape, axis = check_shapes(fields_of(call, Arrays), options), options.class_axis(x.ndim)
    rows, target = x.to(real), call.target.long()
    if axis != 1:
        rows, target = rows.movedim(axis, -1).reshape(target.numel(), x.shape[axis]), target.reshape(-1)
    weight = None if call.weight is None else call.weight.to(real)
    settings = {"reduction": options.reduction, "label_smoothing": options.label_smoothing}
    loss = functional.cross_entropy(rows, target, weight, ignore_index=options.ignore_index, **settings)
    loss = loss.reshape(shape) if options.reduction == "none" else loss
    return -loss if options.is_log_prob else loss, None, None, None, None


def forward(call: Call) -> tuple[Tensor | None, ...]:
    """The statistics that this returns are empty, since `backward` here does not read them."""
    options = call.options
    rows, smoothing = _Rows(fields_of(call, Arrays), options), options.label_smoothing
    log_prob = rows.log_p.gather(-1, rows.index)
    losses = -(1 - smoothing) * rows.target_weight * log_prob if smoothing < 1 else torch.zeros_like(log_prob)
    if smoothing:
        weighted = rows.log_p if rows.weight is None else rows.log_p.masked_fill(rows.weight == 0, 0) * rows.weight
        losses = losses - smoothing / weighted.shape[-1] * _total(weighted)
    if options.z_loss:
        losses = losses + options.z_loss * rows.z.logsumexp(-1, keepdim=True).square()
    y = rows.result(log_prob if options.is_log_prob else losses)
    y = y if options.reduction == "none" else y.sum() / rows.divisor
    entropy = rows.result(rows.entropy()) if options.returns_entropy else None
    copies = [each.detach().clone() if call.keeps and each is not None else None for each in (call.target, call.weight)]
    return y, entropy, y.new_empty(0) if call.saves else None, *copies


def backward(call: Call) -> Tensor:
    x, dy, dentropy, options = call.x, call.dy, call.dentropy, call.options
    rows, smoothing = _Rows(fields_of(call, Arrays), options), options.label_smoothing
    checks.shape("dy", dy, rows.shape if options.reduction == "none" else ())
    checks.shape("dentropy", dentropy, rows.shape)
    p = rows.log_p.exp()
    dz = torch.zeros_like(p)
    if dy is not None:
        labels = dz.scatter(-1, rows.index, 1 - smoothing) + smoothing / p.shape[-1]
        labels = labels if rows.weight is None else labels * rows.weight
        mass = _total(labels) + 2 * options.z_loss * rows.z.logsumexp(-1, keepdim=True)
        dz = (-1 if options.is_log_prob else 1) * dy.to(p.dtype).unsqueeze(-1) / rows.divisor * (p * mass - labels)
    if dentropy is not None:
        dz = dz - dentropy.to(p.dtype).unsqueeze(-1) * p * (rows.finite_log_p() + rows.entropy())
    dx = options.scale * (dz if rows.tanh is None else dz * (1 - rows.tanh.square()))
    return in_order_of(x, dx.masked_fill(rows.is_ignored | rows.is_masked, 0).movedim(-1, rows.axis).to(x.dtype))
