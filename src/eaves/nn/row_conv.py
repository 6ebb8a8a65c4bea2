"""The row convolution module."""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from eaves.ops.common import activations
from eaves.ops.row_conv.op import filter_of, row_conv
from eaves.ops.row_conv.planner import check_lookback
from eaves.runtime import checks


class RowConv(nn.Module):
    """`eaves.row_conv` with learned weights.

    The parameters have the names, shapes and initial values of `Conv1d(width, width, context, groups=width)`,
    whose checkpoints therefore load.
    """

    dilation = 1
    """Modules that release 0.1.0 pickled have none of their own."""

    def __init__(
        self,
        width: int,
        context: int,
        *,
        lookback: int,
        dilation: int = 1,
        bias: bool = False,
        activation: activations.Argument = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, value, least in (("width", width, 0), ("context", context, 1)):
            if checks.integer(name, value) < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        check_lookback(filter_of(lookback, activation, dilation).lookback, context)
        self.width = width
        self.context = context
        self.lookback = lookback
        self.dilation = dilation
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
        """Return `eaves.row_conv` of these arguments, with the module's weights and options."""
        options: dict[str, Any] = {"lookback": self.lookback, "bias": self.bias, "activation": self.activation}
        options |= {"dilation": self.dilation, "lengths": lengths, "state": state, "return_state": return_state}
        if isinstance(x, fx.Proxy):
            return x.tracer.create_proxy("call_function", row_conv, (x, self.weight, starts), options)
        return row_conv(x, self.weight, starts, **options)

    def extra_repr(self) -> str:
        dilation = "" if self.dilation == 1 else f"dilation={self.dilation}, "
        return (
            f"{self.width}, {self.context}, lookback={self.lookback}, {dilation}"
            f"bias={self.bias is not None}, activation={self.activation!r}"
        )
