"""The softmax, LRN and row convolution modules."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import _get_softmax_dim  # type: ignore[attr-defined]

from eaves.nn.inputs import is_ordinary
from eaves.ops.lrn.api import lrn
from eaves.ops.row_conv.api import row_conv
from eaves.ops.row_conv.planner import ACTIVATIONS, check_lookback
from eaves.ops.softmax.api import log_softmax, softmax
from eaves.runtime import checks


class Softmax(nn.Softmax):
    """`torch.nn.Softmax`, computed by `eaves.softmax`. The result is contiguous, as PyTorch's is."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_ordinary(input):
            return super().forward(input)
        return softmax(
            input.contiguous(), _get_softmax_dim("softmax", input.dim(), 5) if self.dim is None else self.dim
        )


class LogSoftmax(nn.LogSoftmax):
    """`torch.nn.LogSoftmax`, computed by `eaves.log_softmax`. The result is contiguous, as PyTorch's is."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_ordinary(input):
            return super().forward(input)
        axis = _get_softmax_dim("log_softmax", input.dim(), 5) if self.dim is None else self.dim
        return log_softmax(input.contiguous(), axis)


class LocalResponseNorm(nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm`, computed by `eaves.lrn`. An even window leans as PyTorch's does."""

    def forward(self, input: Tensor) -> Tensor:
        # PyTorch also words the error for too few axes.
        if not is_ordinary(input) or input.dim() < 3:
            return super().forward(input)
        return lrn(input, (self.size // 2, (self.size - 1) // 2), self.alpha, self.beta, self.k)


class RowConv(nn.Module):
    """`eaves.row_conv` with learned weights.

    The parameters have the names, shapes and initial values of `Conv1d(width, width, context, groups=width)`,
    whose checkpoints therefore load.
    """

    def __init__(
        self,
        width: int,
        context: int,
        *,
        lookback: int,
        bias: bool = False,
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, value, least in (("width", width, 0), ("context", context, 1)):
            if checks.integer(name, value) < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        check_lookback(checks.integer("lookback", lookback), context)
        checks.choice("activation", activation, ACTIVATIONS)
        self.width = width
        self.context = context
        self.lookback = lookback
        self.activation = activation
        self.weight = nn.Parameter(torch.empty(width, 1, context, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(width, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(self.context)
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(
        self,
        x: Tensor,
        starts: Any = None,
        *,
        lengths: Any = None,
        state: Tensor | None = None,
        return_state: bool = False,
    ) -> Any:
        return row_conv(
            x,
            self.weight,
            starts,
            lookback=self.lookback,
            bias=self.bias,
            activation=self.activation,
            lengths=lengths,
            state=state,
            return_state=return_state,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.width}, {self.context}, lookback={self.lookback}, "
            f"bias={self.bias is not None}, activation={self.activation!r}"
        )
