"""The local response normalization module."""

from torch import Tensor, nn

from eaves.nn.inputs import is_ordinary
from eaves.nn.other_tools import Namesake
from eaves.ops.lrn.op import lrn


class LocalResponseNorm(Namesake, nn.LocalResponseNorm):
    """`torch.nn.LocalResponseNorm`, computed by `eaves.lrn`. An even window leans as PyTorch's does."""

    def forward(self, input: Tensor) -> Tensor:
        # PyTorch also words the error for too few axes.
        if not is_ordinary(input) or input.dim() < 3:
            return super().forward(input)
        return lrn(input, (self.size // 2, (self.size - 1) // 2), self.alpha, self.beta, self.k)
