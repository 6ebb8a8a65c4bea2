"""Local response normalization, as a module and as a call of `functional.local_response_norm`."""

from typing import Any

from torch import nn
from torch.nn import functional

from eaves.nn import lrn
from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation
from eaves.nn.inputs import has_kernels

_NAME = "local_response_norm"


class LocalResponseNorm(Operation):
    name = _NAME

    def __init__(self, input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.x, self.settings = input, (size, alpha, beta, k)

    def fits(self, x: Any) -> bool:
        return has_kernels(x) and x.ndim >= 3 and x.numel() > 0

    def run(self) -> Any:
        return lrn.compute(self.x, *self.settings)


def _of_module(module: nn.LocalResponseNorm, input: Any) -> LocalResponseNorm:
    return LocalResponseNorm(input, module.size, module.alpha, module.beta, module.k)


calls.layer(nn.LocalResponseNorm, _of_module, _NAME)
calls.function(functional, _NAME, LocalResponseNorm)
calls.kind(_NAME, nn.LocalResponseNorm)
