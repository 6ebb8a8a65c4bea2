"""The softmax modules."""

from torch import Tensor, nn

from eaves.nn.inputs import is_ordinary
from eaves.nn.internals import implicit_softmax_axis
from eaves.nn.namesake import Namesake
from eaves.ops.softmax.op import log_softmax, softmax


class Softmax(Namesake, nn.Softmax):
    """`torch.nn.Softmax`, computed by `eaves.softmax`. The result is contiguous, as PyTorch's is."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_ordinary(input) or self.is_left_to_pytorch():
            return super().forward(input)
        axis = implicit_softmax_axis("softmax", input.dim(), 5) if self.dim is None else self.dim
        return softmax(input.contiguous(), axis)


class LogSoftmax(Namesake, nn.LogSoftmax):
    """`torch.nn.LogSoftmax`, computed by `eaves.log_softmax`. The result is contiguous, as PyTorch's is."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_ordinary(input) or self.is_left_to_pytorch():
            return super().forward(input)
        axis = implicit_softmax_axis("log_softmax", input.dim(), 5) if self.dim is None else self.dim
        return log_softmax(input.contiguous(), axis)
