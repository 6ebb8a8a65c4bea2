"""What batch and group norm share on tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eaves.ops.common.norm import Form
from eaves.runtime.arrays.tensor import NUMPY_TYPES
from eaves.runtime.pytorch.private import storage

Map = Callable[[Tensor], Tensor]


def form(parameter: Tensor | None) -> Form | None:
    return None if parameter is None else Form(tuple(parameter.shape), NUMPY_TYPES[parameter.dtype])


def kept_residual(residual: Tensor | None, out: Tensor | None) -> tuple[Tensor | None, int | None]:
    """The residual and its version, so that backward notices a change; or a copy, where it could not."""
    version = None if residual is None or out is not None else storage.version_of(residual)
    return residual.clone() if residual is not None and version is None else residual, version


def moments(values: Tensor, count: Any, total: Map, masked: Map = lambda terms: terms) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the values less it, and the variance. A second `total` takes out the rounding of the first."""
    rough = total(values.detach()) / count
    gaps = masked(values - rough)
    excess = total(gaps) / count
    centred = masked(gaps - excess)
    # Dividing first keeps the sum finite wherever the variance is. Past that, NaN is better than a result of 0.
    variance = total(centred * (centred / count))
    return rough + excess, centred, torch.where(variance == math.inf, math.nan, variance)
