"""Sums, products and concatenations. PyTorch computes them, and the window then knows that the result is private."""

from typing import Any

import torch
from torch import Tensor

from eaves.nn.fusion import calls
from eaves.nn.fusion.graph import Operation, tensor_of
from eaves.runtime.pytorch.routing import ORDINARY

_PLAIN = (*ORDINARY, int, float)
"""Any other type of operand may bring code of its own."""


class _Binary(Operation):
    def __init__(self, x: Any, other: Any) -> None:
        self.x, self.other = x, other

    def fits(self, x: Any) -> bool:
        return type(x) in _PLAIN and type(tensor_of(self.other)) in _PLAIN


class Add(_Binary):
    def __init__(self, x: Any, other: Any, in_place: bool = False) -> None:
        self.x, self.other, self.in_place = x, other, in_place

    def obstacle(self) -> str | None:
        return "it writes to its operand" if self.in_place else None

    def run(self) -> Any:
        return self.x + self.other


class Multiply(_Binary):
    def run(self) -> Any:
        return self.x * self.other


class JoinChannels(Operation):
    """`torch.cat(parts, 1)`. The parts are real tensors, since a list holds no values."""

    waits = True

    def __init__(self, parts: Any) -> None:
        self.parts = tuple(parts) if type(parts) in (list, tuple) else None

    def fits(self, x: Any) -> bool:
        return self.parts is not None and set(map(type, self.parts)) == {Tensor}

    def run(self) -> Any:
        return torch.cat(self.parts, 1)  # type: ignore[arg-type]


def _add(input: Any, other: Any) -> Add | None:
    """The sum of two Python numbers is a tensor here, and no tensor for the operator."""
    return None if isinstance(input, (int, float)) else Add(input, other)


calls.OPERATORS.update(add=Add, iadd=lambda x, other: Add(x, other, True), mul=Multiply)
calls.function(torch, "add", _add, operands=2)
calls.function(Tensor, "add", _add, operands=2)
calls.function(Tensor, "add_", lambda input, other: Add(input, other, True), operands=2)
calls.function(torch, "cat", lambda tensors, dim=0: JoinChannels(tensors) if type(dim) is int and dim == 1 else None, 0)
