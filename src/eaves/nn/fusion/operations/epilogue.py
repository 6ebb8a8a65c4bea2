"""The layers whose kernel can also add a residual and apply an activation."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from eaves.nn.fusion import saved_inputs
from eaves.nn.fusion.graph import Operation
from eaves.nn.namesake import Result
from eaves.ops.common.activations import IDENTITY, Keeps


class WithEpilogue(Operation):
    """`activation(layer(x) + sum(residuals))`. It waits, and rules fill in the residuals and the activation."""

    waits = True
    takes_residual: ClassVar[bool] = True
    keeps_more_than_pytorch: ClassVar[bool] = False
    """Whether it often keeps x itself for backward where PyTorch keeps a copy."""

    residuals: tuple[Tensor, ...] = ()
    owns_residuals = True
    """Whether no other code can see the sum of the residuals."""
    activation = IDENTITY

    def compute(self, x: Tensor, residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def result(self) -> Result:
        """The type and memory order that PyTorch's layer gives."""
        return Result(self.x.dtype, True)

    def keeps_residual(self) -> bool:
        """Whether backward reads the residual again."""
        return self.activation.keeps is Keeps.INPUT

    def pytorch_keeps_x(self) -> bool:
        """Whether PyTorch's layer keeps x itself for backward, so that no working program overwrites it."""
        return True

    def may_keep_x(self) -> bool:
        return self.owns_x or self.pytorch_keeps_x()

    def is_bare(self) -> bool:
        """Whether nothing has been fused with the layer yet."""
        return not self.residuals and self.activation.name is None

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        return self.takes_residual and self.activation.name is None

    def run(self) -> Any:
        residual = None
        if self.residuals:
            residual = sum(self.residuals[1:], self.residuals[0])
            if not self.owns_residuals and self.keeps_residual() and torch.is_grad_enabled():
                residual = residual.clone()  # PyTorch's add keeps nothing, so other code is free to overwrite it.
        if self.owns_x or self.pytorch_keeps_x():
            return self.compute(self.x, residual)
        return saved_inputs.run_keeping(self.x, lambda x: self.compute(x, residual))
