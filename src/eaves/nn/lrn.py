"""The local response normalization module."""

from torch import Tensor, nn

from eaves.nn.inputs import is_ordinary
from eaves.nn.namesake import Namesake
from eaves.ops.lrn.op import lrn


class LocalResponseNorm(Namesake, nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm`, computed by `eaves.lrn`. An even window leans as PyTorch's does."""

    def forward(self, input: Tensor) -> Tensor:
        # PyTorch also words the error for too few axes.
        if not is_ordinary(input) or input.dim() < 3 or self.is_left_to_pytorch():
            return super().forward(input)
        return compute(input, self.size, self.alpha, self.beta, self.k)


def compute(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    return lrn(x, (size // 2, (size - 1) // 2), alpha, beta, k)
