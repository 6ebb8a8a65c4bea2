"""PyTorch's products for sums that are wider than their operands, without a temporary of a sum's size.

Every matrix product here names its `out` or its `out_dtype`, so autocast leaves it alone.
"""

from functools import cache

import torch
from torch import Tensor

from eaves.runtime.pytorch.routing import KERNELS, route

_PART_ELEMENTS = 1 << 22
"""Where PyTorch cannot convert types inside a product, each wide temporary has at most this many elements."""


def add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool, may_round: bool = False) -> None:
    """`total += left @ right`, without rounding the product to a half type. The first product overwrites `total`.

    With `may_round`, a CPU does round the first product, since it would otherwise multiply in float32, which is slow.
    """
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
        return
    has_wide_product = left.is_cuda and _has_wide_product(left.device, left.dtype)
    if has_wide_product and _has_wide_addend(left.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
        return
    rounds = may_round and is_first and left.is_cpu
    right = right if has_wide_product or rounds else right.to(total.dtype)
    rows = max(1, _PART_ELEMENTS // max(1, *right.shape))
    for part, left_part in zip(total.split(rows), left.split(rows), strict=True):
        if rounds:
            part.copy_(torch.mm(left_part, right, out=right.new_empty(part.shape)))
        elif not has_wide_product:
            torch.addmm(part, left_part.to(total.dtype), right, beta=beta, out=part)
        elif is_first:
            torch.mm(left_part, right, out_dtype=total.dtype, out=part)
        else:
            part += torch.mm(left_part, right, out_dtype=total.dtype)


def scaled(values: Tensor, factor: Tensor, dtype: torch.dtype, may_overwrite: bool) -> Tensor:
    """`values * factor`, computed in the factor's type and rounded once to `dtype`."""
    factor = factor.reshape(1)  # A factor without axes would first be rounded to the type of half values.
    if route(values) != KERNELS:
        return (values * factor).to(dtype)
    out = values.detach() if may_overwrite and values.dtype == dtype else values.new_empty(values.shape, dtype=dtype)
    # A GPU converts types as it loads and stores. A CPU makes converted copies, which the parts keep small.
    size = max(1, values.numel()) if values.is_cuda else _PART_ELEMENTS
    for part, out_part in zip(values.reshape(-1).split(size), out.view(-1).split(size), strict=True):
        torch.mul(part, factor, out=out_part)
    return out


@cache
def _has_wide_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether cuBLAS gives a float32 product of this half type. For bfloat16 that came with Ampere."""
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _has_wide_addend(device: torch.device) -> bool:
    """The first releases of PyTorch that have `out_dtype` refuse an addend of that type."""
    half = torch.zeros(8, 8, dtype=torch.float16, device=device)
    total = half.float()
    try:
        torch.addmm(total, half, half, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return True
