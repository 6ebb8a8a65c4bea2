"""Keeps the captures of one module, and finds for each call one that is still valid and whose pool is free."""

import math
import weakref
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, distributed, nn

from eaves.nn.replay import internals
from eaves.nn.replay.capture import Capture, PoolInUse
from eaves.nn.replay.errors import NotReplayed, NotWhole
from eaves.nn.replay.program import Program
from eaves.nn.replay.recorder import Pool, Recorder
from eaves.nn.replay.tensors import memory_of

Scratch = weakref.WeakValueDictionary[torch.device, Pool]
"""The pool that a model's blocks share, for inference and backward. Those leave nothing in it, so it is never busy."""

_MOST_POOLS = 4
"""Each call that waits for its backward needs a pool. Contrastive and adversarial losses make two or three."""
_MOST_STAGES = 8
_FEWEST_STAGE_BYTES = 25 * 2**20
"""The size of a bucket of DistributedDataParallel, by default."""


class CaptureFailed(NotReplayed):
    """The device refused a capture, or had too little memory for it."""


class Allowance:
    """Limits how often something slow is done, to what the replays since have paid for."""

    def __init__(self, most: int, replays_to_earn_one: int) -> None:
        self._price, self._limit = replays_to_earn_one, most * replays_to_earn_one
        self._credit = self._limit

    def count_replay(self) -> None:
        self._credit = min(self._credit + 1, self._limit)

    def spend(self) -> bool:
        if self._credit < self._price:
            return False
        self._credit -= self._price
        return True


class Captures:
    def __init__(self, scratch: Scratch, is_whole_model: bool) -> None:
        self._scratch, self._is_whole_model = scratch, is_whole_model
        self._captures: list[Capture] = []
        self._allowance = Allowance(most=16, replays_to_earn_one=50)
        self._used_results: dict[int, frozenset[int]] = {}
        """The results that the caller's loss was seen to use, by the number of outputs."""

    def for_call(self, program: Program, inputs: Sequence[Tensor], module: nn.Module, recorder: Recorder) -> Capture:
        capture = next((each for each in self._captures if each.program is program and not each.pool.is_busy), None)
        if capture is None:
            capture = self._record(program, inputs, _weights_among(inputs, module), self._free_pool(program, recorder))
        elif [inputs[index].data_ptr() for index in capture.resident] != capture.addresses:
            resident = capture.resident if capture.replays > 1 else _likely_to_stay(capture, inputs)
            self._captures.remove(capture)
            capture = self._record(program, inputs, resident, capture.pool)
        elif len(uses := capture.unexpected_uses) == 2 and uses[0] == uses[1] and uses[0]:
            self._used_results[len(program.outputs)] = uses[0]
            self._captures.remove(capture)
            capture = self._record(program, inputs, capture.resident, capture.pool)
        _check_call(capture, inputs)
        self._allowance.count_replay()
        capture.replays += 1
        return capture

    def holds_activations(self) -> bool:
        return any(capture.stages for capture in self._captures)

    def release_idle(self) -> None:
        """Give up the pools for activations that no call is using."""
        idle = {capture.pool for capture in self._captures if capture.stages and not capture.pool.is_busy}
        self._captures = [capture for capture in self._captures if capture.pool not in idle]
        recorders = {pool.recorder for pool in idle}
        del idle
        for recorder in recorders:  # The allocator would otherwise keep the pools until the device is full.
            recorder.free_cached_memory()

    def drop(self, program: Program) -> None:
        self._captures = [capture for capture in self._captures if capture.program is not program]

    def _free_pool(self, program: Program, recorder: Recorder) -> Pool:
        if not self._is_whole_model and not program.is_differentiable:
            return self._scratch_pool(recorder)
        pools = {each.pool for each in self._captures if each.recorder is recorder and not each.pool.is_shared}
        if free := next((each.pool for each in self._captures if each.pool in pools and not each.pool.is_busy), None):
            return free
        if len(pools) >= _MOST_POOLS:
            raise NotReplayed(f"{_MOST_POOLS} earlier calls still wait for their backward")
        return Pool(recorder)

    def _scratch_pool(self, recorder: Recorder) -> Pool:
        return self._scratch.setdefault(recorder.device, Pool(recorder, is_shared=True))

    def _record(self, program: Program, inputs: Sequence[Tensor], resident: list[int], pool: Pool) -> Capture:
        if not self._allowance.spend():
            raise NotReplayed("its sizes or the addresses of its weights keep changing")
        # A whole model's backward reuses the memory of its activations. Blocks have a pool each, so theirs share one.
        backward_pool = pool if self._is_whole_model else self._scratch_pool(pool.recorder)
        stage_bytes = math.inf
        if self._is_whole_model and distributed.is_available() and distributed.is_initialized():
            gradient_bytes = sum(each.nbytes for each in inputs if each.requires_grad)
            stage_bytes = max(gradient_bytes / _MOST_STAGES, _FEWEST_STAGE_BYTES)
        used_results = self._used_results.get(len(program.outputs))
        try:
            capture = Capture(program, inputs, resident, pool, backward_pool, used_results, stage_bytes)
        except NotWhole:
            raise
        except Exception as error:
            self._captures = [each for each in self._captures if each.pool is not pool]
            self._scratch.clear()
            if isinstance(error, PoolInUse):
                return self._record(program, inputs, resident, Pool(pool.recorder))
            headline = str(error).strip().partition("\n")[0]
            raise CaptureFailed(f"its capture failed with {type(error).__name__}: {headline}") from None
        self._captures.append(capture)
        return capture


def _weights_among(inputs: Sequence[Tensor], module: nn.Module) -> list[int]:
    own = set(map(id, chain(module.parameters(), module.buffers())))
    return [index for index, tensor in enumerate(inputs) if id(tensor) in own]


def _likely_to_stay(capture: Capture, inputs: Sequence[Tensor]) -> list[int]:
    """A buffer that has moved by the second call is probably replaced at every call, and is better copied."""
    return [
        index
        for index, address in zip(capture.resident, capture.addresses, strict=True)
        if isinstance(inputs[index], nn.Parameter) or inputs[index].data_ptr() == address
    ]


def _check_call(capture: Capture, inputs: Sequence[Tensor]) -> None:
    """Refuse what would make this one call differ from the model's own code, though the trace's guards hold."""
    if any(memory_of(inputs[index]) in capture.written_memory for index in capture.arguments):
        raise NotReplayed("an argument shares memory with a buffer that the call changes")
    # Autograd would call such a hook with None, where the model's own code would not call it at all.
    if any(internals.has_gradient_hooks(inputs[index]) for index in capture.may_lack_gradient):
        raise NotReplayed("a weight or an argument has a hook for a gradient that it may not get")
