"""The layer and RMS norm modules."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from eaves.nn.inputs import is_channels_last, is_ordinary
from eaves.nn.namesake import Namesake, with_epilogue
from eaves.ops.common import activations
from eaves.ops.common.norm import checked_eps
from eaves.ops.layer_norm import op
from eaves.ops.layer_norm.planner import Arrays
from eaves.ops.layer_norm.problem import Options
from eaves.runtime import checks
from eaves.runtime.pytorch.tensors import float_type

_RMS_NORM_KEEPS_ANY_ORDER = torch.__version__ < "2.9"
"""Later versions of PyTorch's RMS norm keep only the channels-last order. Its layer norm keeps none."""


class FusingLayerNorm(Namesake):
    """What the layer and RMS norm modules share."""

    normalized_shape: tuple[int, ...]

    def forward(
        self,
        input: Tensor,
        *,
        skip: Tensor | None = None,
        activation: activations.Argument = None,
        dtype: torch.dtype | None = None,
        return_sum: bool = False,
    ) -> Any:
        """Return `activation(norm(input + skip))`, and with `return_sum` the sum after it.

        The arguments and errors are those of `eaves.layer_norm`. The result has the memory order of PyTorch's.
        """
        module: Any = self
        takes_input = has_kernel(input, self.normalized_shape) and (skip is None or is_ordinary(skip))
        if takes_input and not self.is_left_to_pytorch():
            record, centres = activations.lookup(activation), isinstance(self, nn.LayerNorm)
            bias, eps = (
                (module.bias, checked_eps(module.eps, input))
                if centres
                else (None, op.rms_eps(module.eps, input, skip))
            )
            arrays = Arrays(input, None, skip, module.weight, bias, eps)
            options = Options(tuple(self.normalized_shape), None, centres, record)
            return op.normalize(arrays, options, dtype, return_sum, is_contiguous=gives_contiguous(input, centres))
        s = input if skip is None else _sum(input, skip)
        is_bare = activation is dtype is None and return_sum is False
        z = super().forward(s)  # type: ignore[misc]
        return z if is_bare else _as_asked(z, s, activation, dtype, return_sum)


# The options of a module that is the root of a trace are known only when the trace is run.


@fx.wrap
def _sum(x: Tensor, skip: Tensor | None) -> Tensor:
    if is_ordinary(x):
        checks.shape("skip", skip, x.shape)
    return x if skip is None else x + skip


@fx.wrap
def _as_asked(z: Tensor, s: Tensor, activation: Any, dtype: Any, return_sum: bool) -> Any:
    y = with_epilogue(z, None, activations.lookup(activation))
    y = y if dtype is None else y.to(float_type("dtype", dtype))
    return (y, s) if return_sum else y


class LayerNorm(FusingLayerNorm, nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `eaves.layer_norm`."""


class RMSNorm(FusingLayerNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `eaves.rms_norm`."""


def has_kernel(x: Any, normalized_shape: tuple[int, ...]) -> bool:
    """Any other input goes to PyTorch, which has an implementation for it or words its own error."""
    count = len(normalized_shape)
    return is_ordinary(x) and x.is_floating_point() and count > 0 and x.shape[-count:] == normalized_shape


def gives_contiguous(x: Tensor, centres: bool) -> bool:
    """Whether PyTorch's function does. Otherwise its result has the memory order of x."""
    return centres or not (_RMS_NORM_KEEPS_ANY_ORDER or is_channels_last(x.stride()))
