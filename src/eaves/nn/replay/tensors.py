"""Copies tensors into and out of a capture's buffers, so that the caller sees the strides and aliases it would have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eaves.nn.replay import internals
from eaves.nn.replay.errors import NotWhole


def empty_as(tensor: Tensor) -> Tensor:
    """Unlike `torch.empty_like`, this keeps the strides of a tensor with gaps or repeats."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """The two have the same strides. `copy_` refuses an expanded target, so that is written without its repeats."""
    if 0 not in target.stride():
        return target.copy_(source)
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(source[once])
    return target


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Output(NamedTuple):
    """How one of a program's outputs is made from the copies that a call has taken out of the capture."""

    result: int
    view: tuple[Any, ...] | None = None
    """The shape, strides and offset, where the output shares its result with other outputs."""
    is_detached: bool = False

    def of(self, results: Sequence[Tensor]) -> Tensor:
        result = results[self.result].detach() if self.is_detached else results[self.result]
        return result if self.view is None else result.as_strided(*self.view)


def results_of(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Output]]:
    """The tensors that a call must copy out, and how its outputs are made from them.

    Outputs that share memory, as the halves of a `chunk` do, become views of one copy.
    """
    of_inputs = {memory_of(each) for each in inputs if each.numel()}
    sharers: dict[object, list[int]] = {}
    for index, output in enumerate(outputs):
        if memory_of(output) in of_inputs:
            raise NotWhole("it returns or stores a view of an argument or a weight")
        if output.is_conj() or output.is_neg() or (output.requires_grad and output.is_leaf):
            raise NotWhole("it returns or stores a conjugate view, or a new leaf")
        sharers.setdefault(memory_of(output) if output.numel() else (index,), []).append(index)

    results: list[Tensor] = []
    recipes: dict[int, Output] = {}
    for indices in sharers.values():
        group = [outputs[index] for index in indices]
        result = group[0] if len(group) == 1 else _common_base(group)
        for index, output in zip(indices, group, strict=True):
            view = None if output is result else (output.shape, output.stride(), output.storage_offset())
            recipes[index] = Output(len(results), view, result.requires_grad and not output.requires_grad)
        results.append(result)
    return results, [recipes[index] for index in range(len(outputs))]


def _common_base(group: list[Tensor]) -> Tensor:
    base = internals.base_of(max(group, key=lambda each: (each.requires_grad, each.numel())))
    covers_all = base.storage_offset() == 0 and base.nbytes == base.untyped_storage().nbytes()
    if covers_all and all(
        each.dtype == base.dtype and (not each.requires_grad or internals.base_of(each) is base) for each in group
    ):
        return base
    raise NotWhole("its results share memory without being views of one tensor")
