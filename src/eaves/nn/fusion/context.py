"""What surrounds a call: whether anything is watching that must see PyTorch's own layers, and any checkpoint."""

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from eaves.nn import internals
from eaves.runtime.pytorch.private import modes


class _Switch(threading.local):
    is_on = False


_ORIGINAL_CODE = _Switch()


@contextmanager
def original_code() -> Iterator[None]:
    """On this thread, converted models run as they did before `convert`."""
    was_on, _ORIGINAL_CODE.is_on = _ORIGINAL_CODE.is_on, True
    try:
        yield
    finally:
        _ORIGINAL_CODE.is_on = was_on


@modes.constant_under_compile
def is_under_original_code() -> bool:
    return _ORIGINAL_CODE.is_on


@modes.constant_under_compile
def _wants_original_code() -> bool:
    return _ORIGINAL_CODE.is_on or internals.is_jit_tracing() or not internals.has_usual_call(nn.Module)


@modes.constant_under_compile
def _inductor_freezes() -> bool:
    """Whether Inductor is set to fold the norms of a model in inference into its weights."""
    return bool(getattr(sys.modules.get("torch._inductor.config"), "freezing", False))


def may_fuse() -> bool:
    """Whether Eaves may take the place of PyTorch's layers. Tracers, transforms and global hooks must meet those."""
    if _wants_original_code() or modes.is_exporting() or internals.has_global_hooks():
        return False
    if is_dynamo_compiling() and not torch.is_grad_enabled() and _inductor_freezes():
        return False
    return not (internals.has_function_mode() or modes.has_func_transform() or modes.has_forward_ad())


Log = dict[Hashable, list[bool]]

_LOGS: WeakKeyDictionary[Any, Log] = WeakKeyDictionary()
_REPEATED: WeakKeyDictionary[Any, Counter[Hashable]] = WeakKeyDictionary()


class Decisions:
    """What a checkpoint's forward decided, so that each recomputation decides alike.

    Autograd matches the tensors that the two save by their order, and a hook that comes or goes between them would
    change what is fused.
    """

    def __init__(self, checkpoint: internals.Checkpoint) -> None:
        self._log = _LOGS.setdefault(checkpoint.call, defaultdict(list))
        self._repeated = checkpoint.recomputation and _REPEATED.setdefault(checkpoint.recomputation, Counter())

    def settle(self, question: Hashable, answer: bool) -> bool:
        """In forward, note the answer. In a recomputation, give forward's next answer to that question."""
        answers = self._log[question]
        if self._repeated is None:
            answers.append(answer)
            return answer
        self._repeated[question] += 1
        return answers[self._repeated[question] - 1] if self._repeated[question] <= len(answers) else answer


def checkpoint_decisions() -> Decisions | None:
    """The decisions of the checkpoint that saves tensors now, if there is one. The compiler has its own checkpoints."""
    checkpoint = None if is_dynamo_compiling() or not torch.is_grad_enabled() else internals.current_checkpoint()
    return None if checkpoint is None else Decisions(checkpoint)
