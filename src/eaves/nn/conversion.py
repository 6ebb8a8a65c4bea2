"""`convert`: replace the layers of a model, fuse its blocks, and say what was done."""

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from eaves.nn.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, FusingBatchNorm, SyncBatchNorm
from eaves.nn.fusion.blocks import fuse
from eaves.nn.fusion.vetting import Unfusable
from eaves.nn.layers import LocalResponseNorm, LogSoftmax, Softmax

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type[nn.Module]] = {
    nn.Softmax: Softmax,
    nn.LogSoftmax: LogSoftmax,
    nn.LocalResponseNorm: LocalResponseNorm,
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
_REPLACEMENTS |= {ours: ours for ours in _REPLACEMENTS.values()}


def convert(model: Model, *, sync: bool = False, group: Any = None, report: bool = False) -> Model:
    """Make `model` use Eaves, in place, and return it.

    Softmax, LRN and batch norm modules are replaced, and each batch norm is fused with the add and the ReLU or SiLU
    that follow it. Whatever cannot be shown to give the same result is left alone.

    Args:
        model: Any module. It keeps its attributes, hooks, parameter objects and `state_dict` keys.
        sync: Make every batch norm a `SyncBatchNorm`. One that already is keeps its group.
        group: The process group for `sync`; by default, all ranks.
        report: Print each decision, with its reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if group is not None and not sync:
        raise ValueError(f"group={group!r} has no effect without sync=True")

    decisions: dict[nn.Module, list[str]] = {module: [] for module in model.modules()}
    for name, module in model.named_modules():
        if issubclass(type(module), (_BatchNorm, *_REPLACEMENTS)):
            decisions[module].append(_replace(module, sync, group))
            if sync and isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
                warnings.warn(f"{name or 'the model'} is not synchronized: {decisions[module][0]}", stacklevel=2)

    fused: set[nn.Module] = set()
    obstacles: dict[nn.Module, str] = {}
    for block in dict.fromkeys(_blocks_inside_out(model)):
        try:
            outcome = fuse(block)
        except Unfusable as reason:
            decisions[block].append(f"forward left alone: {reason}")
            continue
        decisions[block] += outcome.descriptions
        fused |= outcome.fused
        obstacles |= outcome.obstacles  # An outer block sees further than an inner one.

    if report:
        for name, module in model.named_modules():
            if isinstance(module, FusingBatchNorm) and module not in fused:
                decisions[module].append(f"not fused: {obstacles.get(module, 'no traced forward calls it')}")
            if decisions[module]:
                print(f"{name or '(model)'}: {'; '.join(decisions[module])}")
    return model


def _replace(module: nn.Module, sync: bool, group: Any) -> str:
    """Change the module's class, so that its hooks and every reference to it stay good. Return the decision."""
    replacement = _REPLACEMENTS.get(type(module))
    if replacement is None:
        return f"left alone: {type(module).__name__} is a subclass, which may behave differently"
    if "forward" in vars(module):
        return "left alone: its forward has been replaced"
    if sync and isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
        replacement = SyncBatchNorm
        module.process_group = group
    module.__class__ = replacement
    return f"now eaves.nn.{replacement.__name__}"


def _blocks_inside_out(module: nn.Module) -> Iterator[nn.Module]:
    """The modules with a forward and a batch norm below them. Children come first: parents guard on their classes."""
    if any(isinstance(inner, FusingBatchNorm) for inner in module.modules() if inner is not module):
        for child in module.children():
            yield from _blocks_inside_out(child)
        if type(module).forward is not nn.Module.forward:
            yield module
