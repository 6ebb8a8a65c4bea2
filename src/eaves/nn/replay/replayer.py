"""Receives the calls of a model, and decides for each whether to trace it, replay it, or run the model's own code.

A call is traced whole or not at all. Where a module cannot be traced, its own code runs, and each of its blocks gets a
replayer in turn.
"""

import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from eaves.nn.replay import internals
from eaves.nn.replay.call import replay
from eaves.nn.replay.captures import Allowance, CaptureFailed, Captures, Scratch
from eaves.nn.replay.code_guard import CodeGuard
from eaves.nn.replay.conditions import Signature, check_context, check_modules, signature_of
from eaves.nn.replay.errors import NotReplayed, NotWhole, NotYetReplayed
from eaves.nn.replay.program import Program
from eaves.nn.replay.recorder import RECORDERS, Recorder
from eaves.nn.replay.trace import Trace

ATTRIBUTE = "_eaves_replayer"
"""PyTorch leaves a module's call attribute out of copies and pickles. This second attribute brings it back in them."""

CALLS_BEFORE_TRACE = 2
"""The first calls run the model's own code, which builds its lazy layers and fills its caches."""
_MOST_SIGNATURES = 256
_MOST_TRACES_OF_A_SIGNATURE = 4
_MOST_UNUSED_OF_A_SIGNATURE = 2
_MOST_UNUSED = 3
"""A last batch in training and another in validation each leave a trace that is not used again for an epoch."""
_FEWEST_LAYERS = 3
"""A block with fewer layers that have weights takes less time to run than to replay."""


class Status(NamedTuple):
    replayed: bool | None
    """Whether the latest call ran the module from a graph. It is None until the first attempt at a capture."""
    reason: str | None = None


@dataclass(eq=False)
class _Entry:
    trace: Trace
    program: Program
    is_reused: bool = False


@dataclass
class _History:
    """What is known of the calls with one signature."""

    calls: int = 0
    entries: list[_Entry] = field(default_factory=list)
    """The latest to have been used comes first."""
    refusal: tuple[type[NotReplayed], str] | None = None
    """Why no further trace is made."""


class _Scope(threading.local):
    root: "Replayer | None" = None
    """The replayer whose blocks may be replayed now, because the module around them is running its own code."""


_scope = _Scope()


class Replayer:
    def __init__(self, module: nn.Module, root: "Replayer | None" = None) -> None:
        self.module, self.root = module, root or self
        self.status = Status(None)
        self.is_divided = False
        """Whether the latest call left the replaying to the module's blocks."""
        self.blocks: list[Replayer] | None = None
        self._own_code = internals.call_of(module)
        self._scratch: Scratch = root._scratch if root else weakref.WeakValueDictionary()
        self._captures = Captures(self._scratch, is_whole_model=root is None)
        self._histories: dict[Signature, _History] = {}
        self._traces = Allowance(most=8, replays_to_earn_one=500)
        self._code: CodeGuard | None = None
        self._lock = threading.Lock()
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, without graphs."""
        return (attach, (self.module,)) if self.root is self else (type(None), ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or internals.dynamo_callback() is not None:
            return self._own_code(*args, **kwargs)
        module = internals.called_module()
        if module is not self.module and isinstance(module, nn.Module):  # DataParallel copies a module's attributes.
            return internals.call_of(module)(*args, **kwargs)
        if self.root is not self and _scope.root is not self.root:
            return self._own_code(*args, **kwargs)

        is_divided = False
        if self._lock.acquire(blocking=False):  # A second thread does not wait.
            try:
                result = self._replay(args, kwargs)
                self.status, self.is_divided = Status(True), False
                return result
            except NotReplayed as refusal:
                is_divided = isinstance(refusal, NotWhole)
                self._note(refusal)
            finally:
                self._lock.release()
        outer, _scope.root = _scope.root, self.root if is_divided else None
        try:
            return self._own_code(*args, **kwargs)
        finally:
            _scope.root = outer

    def _replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_context()
        signature = signature_of(self.module, chain(args, kwargs.values()))
        if signature.device.type not in RECORDERS:
            self._forget()
            raise NotReplayed("the model is not on a CUDA device")
        recorder = RECORDERS[signature.device.type](signature.device)
        if obstacle := recorder.obstacle():
            raise NotReplayed(obstacle)
        if self._code is not None and not self._code.holds():
            self._forget()
        history = self._history_of(signature)
        history.calls += 1

        for entry in history.entries:
            result = self._call(entry, history, recorder, args, kwargs)
            if result is not NotImplemented:
                entry.is_reused = True
                history.entries.sort(key=lambda each: each is not entry)
                return result
        entry = self._trace(history, recorder, args, kwargs)
        result = self._call(entry, history, recorder, args, kwargs)
        if result is NotImplemented:
            raise NotWhole("something that it reads is new each time")
        return result

    def _history_of(self, signature: Signature) -> _History:
        if signature not in self._histories:
            if len(self._histories) >= _MOST_SIGNATURES:
                self._histories = {key: each for key, each in self._histories.items() if each.entries or each.refusal}
            self._histories[signature] = _History()
        return self._histories[signature]

    def _call(self, entry: _Entry, history: _History, recorder: Recorder, args: Any, kwargs: Any) -> Any:
        return entry.trace.call(self.module, args, kwargs, partial(self._run, entry, history, recorder))

    def _run(self, entry: _Entry, history: _History, recorder: Recorder, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Dynamo calls this in the place of the graph, once the guards have passed and before any side effect."""
        if entry.program.is_differentiable:
            self._release_blocks()
        try:
            capture = self._captures.for_call(entry.program, inputs, self.module, recorder)
        except (NotWhole, CaptureFailed) as refusal:
            self._drop(history, [entry])
            history.refusal = type(refusal), str(refusal)
            raise
        self._traces.count_replay()
        return replay(capture, inputs)

    def _trace(self, history: _History, recorder: Recorder, args: Any, kwargs: Any) -> _Entry:
        unused = [entry for entry in history.entries if not entry.is_reused]
        if len(unused) >= _MOST_UNUSED_OF_A_SIGNATURE:
            guard = unused[0].trace.failing_guard(self.module, args, kwargs)
            self._drop(history, unused)
            history.refusal = NotWhole, f"something that it reads keeps changing: {guard}"
        if history.refusal:
            kind, reason = history.refusal
            raise kind(reason)
        if history.calls <= CALLS_BEFORE_TRACE and not self._must_share_pool():
            raise NotYetReplayed("too few calls have had these sizes and modes")
        if not self._traces.spend():
            raise NotReplayed("its sizes or settings keep changing")
        try:
            check_modules(self.module)
            trace = Trace(self.module, args, kwargs)
            entry = _Entry(trace, Program(trace.graph, recorder.device))
        except NotReplayed as refusal:
            history.refusal = type(refusal), str(refusal)
            raise
        # The other traces' modules stay guarded, since a module that was swapped out may be swapped in again.
        self._code = CodeGuard([self.module, *(self._code.modules if self._code else ())])
        history.entries.insert(0, entry)
        self._drop(history, history.entries[_MOST_TRACES_OF_A_SIGNATURE:])
        return entry

    def _must_share_pool(self) -> bool:
        """Whether to capture a new size at once, such as an epoch's last batch. Its activations then need no memory."""
        unused = sum(not entry.is_reused for history in self._histories.values() for entry in history.entries)
        return unused < _MOST_UNUSED and any(each._captures.holds_activations() for each in self.with_blocks())

    def _note(self, refusal: NotReplayed) -> None:
        """Prepare for a call that runs the module's own code."""
        self.is_divided = isinstance(refusal, NotWhole)
        if not isinstance(refusal, NotYetReplayed) or self.status.replayed is not None:
            self.status = Status(False, str(refusal))
        if torch.is_grad_enabled():  # The call's activations must not lie beside idle memory for another set.
            self._captures.release_idle()
            if not self.is_divided:
                self._release_blocks()
        if self.is_divided and self.blocks is None:
            self.blocks = [_install(Replayer(block, self.root)) for block in _blocks_of(self.module)]
        if isinstance(refusal, CaptureFailed) and not self.root._has_warned:
            self.root._has_warned = True
            warnings.warn(f"{type(self.module).__name__} runs without a CUDA graph, because {refusal}", stacklevel=4)

    def with_blocks(self) -> Iterator["Replayer"]:
        yield self
        for block in self.blocks or ():
            yield from block.with_blocks()

    def _release_blocks(self) -> None:
        for block in self.blocks or ():
            for each in block.with_blocks():
                each._captures.release_idle()

    def _drop(self, history: _History, entries: list[_Entry]) -> None:
        history.entries = [entry for entry in history.entries if entry not in entries]
        for entry in entries:
            self._captures.drop(entry.program)

    def _forget(self) -> None:
        for history in self._histories.values():
            self._drop(history, history.entries)
        self._histories, self._code = {}, None


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The nearest blocks that are worth a graph. A `Sequential` may be called or iterated, so its blocks count too."""
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        layers = sum(next(each.parameters(recurse=False), None) is not None for each in child.modules())
        if not is_list and layers >= _FEWEST_LAYERS and vars(child).get(internals.CALL) is None:
            yield child
        if is_list or isinstance(child, nn.Sequential):
            yield from _blocks_of(child)


def _install(replayer: Replayer) -> Replayer:
    vars(replayer.module)[internals.CALL] = replayer
    return replayer


def attach(model: nn.Module) -> Replayer:
    """Replay the calls of `model` from now on. A pickle calls this by name, before the model has its state."""
    attributes = vars(model)
    replayer = attributes.get(ATTRIBUTE)
    if replayer is None or replayer.module is not model:
        replayer = attributes[ATTRIBUTE] = Replayer(model)
    is_compiled = not isinstance(attributes.get(internals.CALL), Replayer | None)
    return replayer if is_compiled else _install(replayer)


def detach(model: nn.Module) -> None:
    """Stop replaying `model` and every module in it, and free their graphs."""
    for module in model.modules():
        for name in (ATTRIBUTE, internals.CALL):
            replayer = vars(module).get(name)
            if isinstance(replayer, Replayer):
                del vars(module)[name]
                if replayer.module is module:
                    replayer._forget()
