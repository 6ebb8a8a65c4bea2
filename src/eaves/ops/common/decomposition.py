"""What the decompositions of the norms share."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from eaves.ops.common.norm import ShapeAndType

Map = Callable[[Tensor], Tensor]


def as_gradient(sums: Tensor, parameter: ShapeAndType) -> Tensor:
    """A sum for each channel, with the shape and type of the parameter whose gradient it is."""
    shaped = sums.reshape(-1 if parameter.shape is None else parameter.shape)
    return shaped if parameter.dtype is None else shaped.to(cast(torch.dtype, parameter.dtype))


def moments(values: Tensor, count: Any, total: Map, masked: Map = lambda terms: terms) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the values less it, and the variance. A second `total` takes out the rounding of the first."""
    rough = total(values.detach()) / count
    gaps = masked(values - rough)
    excess = total(gaps) / count
    centred = masked(gaps - excess)
    # Dividing first keeps the sum finite wherever the variance is. Past that, NaN is better than a result of 0.
    variance = total(centred * (centred / count))
    return rough + excess, centred, torch.where(variance == math.inf, math.nan, variance)
