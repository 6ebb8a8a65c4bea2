"""Handing a norm's twin to a tensor's second consumer, so that the norm's backward adds the two gradients.

Each norm's pytorch/fork.py makes the twins. Only the layers and adds that a `Deferral` runs itself ever get one.
"""

import operator
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from eaves.ops import fused
from eaves.runtime.pytorch.private import storage


class Fork:
    """The twin of a norm's input, which the norm has read, or of its result, which nothing has read yet."""

    def __init__(self, twin: Tensor, is_input: bool) -> None:
        self._twin: Tensor | None = twin
        self._is_input, self._is_read = is_input, is_input
        self.is_exposed = False

    def read(self, tensor: Tensor) -> Tensor:
        """What the next consumer of the tensor gets."""
        twin, was_read, self._is_read = self._twin, self._is_read, True
        if twin is None or not was_read:
            return tensor
        self._twin = None
        # An input's gradient is whole either way, and a compiled graph shows none of its own.
        return twin if self._is_input or torch.compiler.is_compiling() else fused.alias_or_tensor(tensor, twin, self)

    def expose(self) -> None:
        """Other code now holds the tensor. It may write to it, or ask for its gradient, which must then be whole."""
        self._twin, self.is_exposed = None, True


class Parts:
    """The tensors whose channels were joined. A DenseNet joins the same ones again and again, each time with one more.

    The next concatenation reads the last one's twin in their place. Its gradient then goes back as one slice, and not
    as a slice for each tensor that must be added to that tensor's others.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._versions = list(map(weakref.ref, tensors)), storage.versions_of(tensors)

    def shared_with(self, later: "Parts") -> int:
        """How many these are, if the later ones begin with them, unchanged, and go on. Otherwise 0."""
        count = len(self._tensors)
        if self._versions is None or later._versions is None or len(later._tensors) <= count:
            return 0
        # Python hands out the same weak reference for as long as an object lives.
        are_same = all(map(operator.is_, self._tensors, later._tensors)) and self._versions == later._versions[:count]
        return count if are_same else 0
