"""Giving a block its fused forward, and keeping it through copies and pickles.

The forward lives on a subclass of the block's class, with the same name. The block itself holds nothing new, so
shallow copies and DataParallel's replicas run on their own children.
"""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from eaves.nn.fusion.codegen import HOOKS, Constants, compile_forward, write_branch, write_forward
from eaves.nn.fusion.patterns import find_patterns, rewrite
from eaves.nn.fusion.tracing import ORIGINAL_CLASS, Trace, original_class
from eaves.nn.fusion.vetting import Unfusable, vet_block_class

# Equal blocks share a class, so that torch.compile need not compile each one anew.
_fused_classes: dict[tuple[Any, ...], type[nn.Module]] = {}


@dataclass
class Outcome:
    """What fusing one block did, for the report."""

    descriptions: list[str] = field(default_factory=list)
    fused: set[nn.Module] = field(default_factory=set)
    obstacles: dict[nn.Module, str] = field(default_factory=dict)


def fuse(block: nn.Module) -> Outcome:
    """Fuse what no child can fuse for itself. Raise `Unfusable`, with the original forward in place, if in doubt."""
    block_class = original_class(block)
    if type(block) is not block_class:
        block.__class__ = block_class
    if is_parametrized(block):
        raise Unfusable("it has a parametrization, which also changes its class")
    vet_block_class(block_class)

    outcome, constants = Outcome(), Constants()
    branches: dict[str, None] = {}
    for training in (True, False):
        survey = _trace(block, training, None, Constants())
        patterns = find_patterns(survey)
        outcome.obstacles |= {p.place.module: p.obstacle for p in patterns if not p.is_fusable}
        if own := [p for p in patterns if p.is_fusable and not p.lies_in_one_child]:
            # Trace again with the other children as leaves, which keep their hooks and their own fusions.
            trace = _trace(block, training, survey.pass_throughs.union(*(p.children_to_inline for p in own)), constants)
            if _rewrite_all(trace, outcome):
                branches[write_branch(trace.guards, trace.graph, constants)] = None
        if not survey.reads_training:
            break

    if branches:
        source = write_forward(block_class, list(branches), constants)
        key = (block_class, source, *map(id, constants.namespace.values()))
        if key not in _fused_classes:
            _fused_classes[key] = _subclass(block_class, forward=compile_forward(block_class, source, constants))
        block.__class__ = _fused_classes[key]
    return outcome


def _trace(block: nn.Module, *arguments: Any) -> Trace:
    try:
        return Trace(block, *arguments)
    except Unfusable:
        raise
    except Exception as error:  # The user's code ran on stand-ins, and may fail in any way.
        raise Unfusable(f"tracing it raised {type(error).__name__}: {error}") from error


def _rewrite_all(trace: Trace, outcome: Outcome) -> bool:
    patterns = [pattern for pattern in find_patterns(trace) if pattern.is_fusable]
    descriptions = [f"fused {pattern}" for pattern in patterns]
    for pattern in patterns:
        outcome.fused.add(pattern.place.module)
        rewrite(trace, pattern)
    hooked = [place for place in trace.bypassed if any(getattr(place.module, name) for name in HOOKS)]
    if patterns:
        descriptions += [f"runs unfused while {place.name} has a hook" for place in hooked]
    outcome.descriptions = list(dict.fromkeys(outcome.descriptions + descriptions))
    return bool(patterns)


def _subclass(block_class: type[nn.Module], **methods: Any) -> type[nn.Module]:
    looks = {name: getattr(block_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {ORIGINAL_CLASS: block_class, "__reduce_ex__": _reduce, **looks, **methods}
    return type(block_class.__name__, (block_class,), members)


def _reduce(block: nn.Module, protocol: int) -> tuple[Any, ...]:
    if ORIGINAL_CLASS not in vars(type(block)):  # Another tool has subclassed ours, and has its own way.
        return object.__reduce_ex__(block, protocol)  # type: ignore[return-value]
    return _new_fused_block, (original_class(block),), block.__getstate__()


def _new_fused_block(block_class: type) -> nn.Module:
    """An empty block that fuses itself once its state is set.

    Stored pickles call this as `eaves.nn._new_fused_block`: its name and argument can never change.
    """
    return object.__new__(_loading_class(block_class))


@functools.cache
def _loading_class(block_class: type[nn.Module]) -> type[nn.Module]:
    def set_state(block: nn.Module, state: Any) -> None:
        block.__class__ = block_class
        block.__setstate__(state)
        with contextlib.suppress(Unfusable):  # The class may have been rewritten since the block was saved.
            fuse(block)

    return _subclass(block_class, __setstate__=set_state)
