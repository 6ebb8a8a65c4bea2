"""While a graph is recorded, Eaves' kernels stand in for the operators that PyTorch runs far below a copy's speed.

Those are its copies and element-wise steps on tensors with gaps, repeats or mixed types, and its sums over rows. Most
of them come from backward, where no rule can reach, so a dispatch mode meets them. A mode costs every call some Python,
which only a graph can afford. Each function here takes its operator's arguments, and gives a result with the values,
the type and the strides of PyTorch's. It gives None where PyTorch is as fast.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eaves.nn.convolution import gives_channels_last
from eaves.nn.fusion import sizes
from eaves.nn.replay import internals
from eaves.ops import fused
from eaves.ops.common.activations import IDENTITY
from eaves.ops.elementwise.problem import Options
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.copy import is_fast_on_gpus
from eaves.runtime.gpu.geometry import widest_vector
from eaves.runtime.view import ALIGNMENT, View, memory_order, merge_axes

aten = torch.ops.aten

_TIMES_THE_SIZE = 1 / 4
"""A substitute adds no small launches, so it pays for smaller tensors than the rules do."""
_FEWEST_LANES = 4
_FEWEST_ROWS = 16
_WIDTH_OF_A_RUN = 256


class Substitutes(internals.DispatchMode):
    lets_eaves_pass = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        substitute, kwargs = _SUBSTITUTES.get(operator), kwargs or {}
        if substitute is not None:
            with torch.no_grad():  # Autograd has already recorded the operator.
                result = substitute(*args, **kwargs)
            if result is not None:
                return result
        return operator(*args, **kwargs)


def _are_large(*tensors: Any, times: float = 1) -> bool:
    """Whether the kernels take all these tensors, and the largest is worth so many launches."""
    are_plain = all(sizes.is_on_gpu(each) and not each.is_neg() for each in tensors)
    return are_plain and max(map(Tensor.numel, tensors)) >= times * _TIMES_THE_SIZE * sizes.fewest_elements()


def _are_one_block(first: Tensor, second: Tensor) -> bool:
    """PyTorch moves such tensors in vectors."""
    one, other = _view(first), _view(second)
    return (one.dtype, one.shape) == (other.dtype, other.shape) and one.is_dense and one.strides_match(other.strides)


def _view(tensor: Tensor) -> View:
    return View(0, NUMPY_TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride(), 0, tensor.data_ptr() % ALIGNMENT)


def _outline(operator: Any, *args: Any) -> Tensor:
    """The operator's result without data. A list among the arguments holds tensors."""

    def without_data(each: Any) -> Any:
        if isinstance(each, Tensor):
            return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
        return list(map(without_data, each)) if isinstance(each, list) else each

    return operator(*map(without_data, args))


# Copies.


def _assembled(result: Tensor, copies: Sequence[tuple[Tensor, Tensor]]) -> Tensor | None:
    """Fill the result by these copies, each from its second tensor to its first, if the kernel is fast for all."""
    copies = [(target, source) for target, source in copies if target.numel()]
    if not (_are_large(result, times=len(copies)) and all(is_fast_on_gpus(*map(_view, each)) for each in copies)):
        return None
    for target, source in copies:
        fused.copy_into(target, source)
    return result


def _copy_(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor | None:
    if not _are_large(target, source):
        return None
    source = source.expand(target.shape)
    return None if _are_one_block(target, source) else _assembled(target, [(target, source)])


def _clone(x: Tensor, *, memory_format: Any = None, dtype: Any = None, **place: Any) -> Tensor | None:
    stays = place.get("device") in (None, x.device) and place.get("layout") in (None, torch.strided)
    if not (stays and _are_large(x)) or place.get("pin_memory"):
        return None
    return _copy_(torch.empty_like(x, dtype=dtype, memory_format=memory_format or torch.preserve_format), x)


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """A part may be empty, as when `transformers` adds the first keys to a cache."""
    filled = [each for each in parts if each.numel()]
    if not (filled and _are_large(*parts, times=1 / len(filled))):
        return None
    if all(each.is_contiguous() and each.dtype == parts[0].dtype for each in parts):
        return None
    result = torch.empty_like(_outline(aten.cat, list(parts), dim), device=parts[0].device)
    return _assembled(result, list(zip(result.split([each.shape[dim] for each in filled], dim), filled, strict=True)))


def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    return _cat([each.unsqueeze(dim) for each in parts], dim) if _are_large(*parts) else None


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor | None:
    """PyTorch makes a pass for each axis. Here each part of x goes straight to its place."""
    if not (_are_large(x) and x.is_contiguous() and len({dim % x.ndim for dim in dims}) == len(shifts) > 1):
        return None
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    copies = [(result, x)]
    for shift, dim in zip(shifts, dims, strict=True):
        wrapped = shift % x.shape[dim]
        kept = x.shape[dim] - wrapped
        copies = [
            pair
            for target, source in copies
            for pair in zip(target.split([wrapped, kept], dim), source.split([kept, wrapped], dim)[::-1], strict=True)
        ]
    return _assembled(result, copies)


# Arithmetic.


def _as_rows(tensors: Sequence[Tensor], order: list[int]) -> list[Tensor] | None:
    """Tensors of one shape as `(samples, rows, channels)`, if their axes merge so in this order and have vectors."""
    views, (axes,) = merge_axes(list(map(_view, tensors)), order)
    if axes > 3 or widest_vector(views, _FEWEST_LANES) < _FEWEST_LANES:
        return None
    if axes == 1:  # The kernels' tiles need rows.
        width = math.gcd(views[0].size, _WIDTH_OF_A_RUN)
        views = [view.reshape((view.size // width, width)) for view in views]
    views = [view.unsqueeze(0) for view in views] if axes < 3 else views
    rows = [tensor.as_strided(view.shape, view.strides) for tensor, view in zip(tensors, views, strict=True)]
    return rows if rows[0].shape[1] >= _FEWEST_ROWS else None


def _sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Tensor | None:
    if not (dims and dtype is None and _are_large(x)):
        return None
    summed, order = {dim % x.ndim for dim in dims}, _order_of(x)
    kept = [1 if axis in summed else length for axis, length in enumerate(x.shape)]
    rows = _as_rows([x, x.new_empty(kept).expand(x.shape)], order)
    if rows is None:
        return None
    terms, totals = rows
    if totals.stride(1) or not totals[:, 0].is_contiguous():
        return None
    return fused.sum_rows(terms, x.dtype).view(kept if keepdim else [kept[i] for i in range(x.ndim) if i not in summed])


def _combine(operator: Any, x: Any, other: Any, *, alpha: Any = 1) -> Tensor | None:
    """A sum or a product."""
    if alpha != 1 or not (_are_large(x, other) and x.numel() and other.numel()) or _are_one_block(x, other):
        return None
    outline = _outline(operator, x, other)
    rows = _as_rows([x.expand(outline.shape), other.expand(outline.shape)], _order_of(outline))
    if rows is None:
        return None
    factor, skip = (rows[1], None) if operator is aten.mul.Tensor else (None, rows[1])
    result = fused.multiply_add(rows[0], None, factor, skip, Options(IDENTITY, 2), outline.dtype)
    return result.as_strided(outline.shape, outline.stride())


def _order_of(tensor: Tensor) -> list[int]:
    return memory_order(tensor.shape, tensor.stride())


# Convolutions, inside which PyTorch would copy its operands and sum the gradient of the bias.


def _for_convolution(tensor: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    may_be_copied = _are_large(tensor) and x.ndim == 4 and gives_channels_last(x, weight)
    copy = _clone(tensor, memory_format=torch.channels_last) if may_be_copied else None
    return tensor if copy is None else copy


def _convolution(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return aten.convolution(_for_convolution(x, x, weight), weight, *others)


def _convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    *options, (wants_dx, wants_dweight, wants_dbias) = others
    dy, x = _for_convolution(dy, x, weight), _for_convolution(x, x, weight)
    sums = _sum(dy, [0, *range(2, dy.ndim)]) if wants_dbias else None
    wanted = [wants_dx, wants_dweight, wants_dbias and sums is None]
    dx, dweight, dbias = aten.convolution_backward(dy, x, weight, *options, wanted)
    return dx, dweight, dbias if sums is None else sums


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: _copy_,
    aten.clone.default: _clone,
    aten._to_copy.default: _clone,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.roll.default: _roll,
    aten.sum.dim_IntList: _sum,
    aten.add.Tensor: partial(_combine, aten.add.Tensor),
    aten.mul.Tensor: partial(_combine, aten.mul.Tensor),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
