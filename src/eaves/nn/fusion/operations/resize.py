"""`functional.interpolate` and the layers that call it. Only a rule runs this."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import suggests_channels_last
from eaves.ops import fused

_LONGEST_SIDE = 1 << 22
"""Up to this length, float32 holds the place of each pixel and of its centre."""


class Interpolate(Operation):
    def __init__(
        self,
        input: Any,
        size: Any = None,
        scale_factor: Any = None,
        mode: Any = "nearest",
        align_corners: Any = None,
        recompute_scale_factor: Any = None,
        antialias: Any = False,
    ) -> None:
        self.x, self.size, self.factors = input, _pair(size), _pair(scale_factor)
        self.is_linear, self.aligns_corners = mode == "bilinear", align_corners is True
        takes_mode = self.is_linear and type(align_corners) in (bool, type(None))
        self._is_usual = (takes_mode or (mode == "nearest" and align_corners is None)) and (
            antialias is False and recompute_scale_factor is None and (size is None) is not (scale_factor is None)
        )

    def is_copy_of(self, x: Tensor) -> bool:
        return self._is_usual and self.size == x.shape[2:]

    def result_size(self, x: Tensor) -> tuple[int, int] | None:
        """The height and the width, or None if no kernel takes the call. PyTorch then words any error."""
        given, kinds = (self.size, (int,)) if self.factors is None else (self.factors, (int, float))
        if not (self._is_usual and x.ndim == 4 and x.numel() and len(given) == 2):
            return None
        if not all(type(each) in kinds and 1 <= each < _LONGEST_SIDE for each in given):
            return None
        lengths = x.shape[2:]
        height, width = self.size or [math.floor(n * factor) for n, factor in zip(lengths, given, strict=True)]
        for axis, (length, result) in enumerate(zip(lengths, (height, width), strict=True)):
            # PyTorch's forward and backward can disagree on the nearest pixel, unless the step is exact in binary.
            ratio = self.factors[axis] if self.factors else result / length
            if not (length < result < _LONGEST_SIDE and (self.is_linear or math.frexp(ratio)[0] == 0.5)):
                return None
        return height, width

    def resize(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        factors = [float(each) for each in self.factors or ()]
        size, sampling = self.result_size(x), fused.Sampling(self.is_linear, self.aligns_corners, *factors)
        assert size is not None
        return fused.resize(x, sampling, size, suggests_channels_last(x), dtype)


def _pair(value: Any) -> Any:
    return None if value is None else tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def _of_module(module: nn.Upsample, input: Any) -> Interpolate:
    settings = module.size, module.scale_factor, module.mode, module.align_corners, module.recompute_scale_factor
    return Interpolate(input, *settings)


calls.layer(nn.Upsample, _of_module, "interpolate")
calls.function(functional, "interpolate", Interpolate)
