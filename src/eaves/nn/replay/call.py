"""Launches a capture for one call, and joins the results to the caller's autograd graph.

Autograd sees a chain of nodes, which backward runs from right to left:

    last stage <- ... <- first stage <- first inner result <- ... <- last inner result <- final results

The nodes of the results only collect gradients. The node of each stage launches one graph and returns the gradients
that it finishes, so DistributedDataParallel reduces those while the next stage runs.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves.nn.replay import internals
from eaves.nn.replay.capture import Capture
from eaves.nn.replay.tensors import copy_into, empty_as
from eaves.runtime.pytorch.private.autograd import autograd_function, keeps_graph
from eaves.runtime.pytorch.private.storage import increment_versions

_REMEDY = "Convert the model with graph=False to do that."


def replay(capture: Capture, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The program's outputs. They are copies, which no later call changes."""
    with capture.recorder.launching():
        for index, buffer in capture.arguments.items():
            copy_into(buffer, inputs[index].detach())
        capture.forward.replay()
        results = [copy_into(empty_as(result), result) for result in capture.results]
    capture.program.draw_on_host()
    increment_versions([inputs[index] for index in capture.program.written])
    if capture.stages:
        with torch.enable_grad():
            Call(capture).join(results, inputs)
    return [output.of(results) for output in capture.outputs]


class Call:
    """One forward whose activations wait in the capture's pool. Only autograd's nodes keep it alive."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.derivative = capture, capture.derivative
        self.token = torch.empty(0, device=capture.program.device)
        """What passes between the nodes, to order them."""
        capture.pool.reserve(self)
        # An input that the recorded backward does not reach may still get a gradient from a pass without a graph.
        self.inputs_of = [list(stage.gradients) for stage in capture.stages]
        self.inputs_of[0] += self.derivative.leaves.keys() - {index for each in self.inputs_of for index in each}
        self._watches: dict[int, _Watch] = {}
        self._pass, self._is_spent = -1, False
        self._seeds: dict[int, Tensor] = {}
        self._totals: set[int] = set()
        self._eager_gradients: dict[int, Tensor | None] | None = None

    def join(self, results: list[Tensor], inputs: Sequence[Tensor]) -> None:
        """Give the results their history, in place."""
        link = None
        for stage in reversed(range(len(self.inputs_of))):
            saved = [] if stage else [inputs[index] for index in self.capture.saved_inputs]
            link = _join_stage(self, stage, saved, link, *(inputs[index] for index in self.inputs_of[stage]))
        previous = None
        for indices in (*([index] for index in self.derivative.inner), self.derivative.final):
            joined = _join_results(self, indices, previous, [results[index] for index in indices], link)
            for index, result in zip(indices, joined, strict=True):
                results[index] = result
            previous, link = indices[0], joined[0]
        self._watches = {index: _Watch(results[index]) for index in self.derivative.inner}

    def collect(self, indices: list[int], gradients: Sequence[Tensor | None], previous: int | None) -> Tensor | None:
        """Note the gradients of some results. This gives the gradient for the link to the previous node."""
        if self._pass != internals.backward_pass():
            self._begin_pass()
        self._seeds |= {index: each for index, each in zip(indices, gradients, strict=True) if each is not None}
        if previous is None:
            return self.token
        # The graphs pass an inner result's gradient on unseen. It is computed apart only if somebody may look at it.
        if internals.accumulates_into_all_leaves() and not self._watches[previous].is_watched():
            return None
        with self.capture.recorder.recording_stream():
            gradient = self.derivative.of_result(previous, self._seeds, self._totals)
        self._totals.add(previous)
        return gradient

    def run_stage(self, stage: int) -> list[Tensor | None]:
        """The gradients of that stage's inputs."""
        capture = self.capture
        if stage == 0 and not self._may_launch():
            with capture.recorder.recording_stream():
                self._eager_gradients = self.derivative.of_leaves(self._seeds, self._totals)
        if self._eager_gradients is not None:
            gradients = [self._eager_gradients.pop(index) for index in self.inputs_of[stage]]
        else:
            self._is_spent = True
            with capture.recorder.launching():
                for index, seed in self._seeds.items():
                    capture.seeds[index].copy_(seed)
                capture.stages[stage].graph.replay()
                made = capture.stages[stage].gradients
                gradients = [*internals.convert_all(list(made.values()), [capture.types[index] for index in made])]
            gradients += [None] * (len(self.inputs_of[stage]) - len(gradients))
        self._seeds = {}
        if stage == len(capture.stages) - 1 and not keeps_graph():
            self._is_spent = True
            capture.pool.vacate()
            del self.capture, self.derivative  # The caller may keep its loss, and with it this call, for a long time.
        return gradients

    def _begin_pass(self) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(f"A call that was replayed from a CUDA graph has no second derivative. {_REMEDY}")
        if self._is_spent:
            raise RuntimeError(
                "A call that was replayed from a CUDA graph can have a second backward pass only if the first had "
                f"retain_graph=True. {_REMEDY}"
            )
        self._pass, self._seeds, self._totals, self._eager_gradients = internals.backward_pass(), {}, set(), None

    def _may_launch(self) -> bool:
        """The graphs serve one set of results, and they overwrite the activations as they go."""
        capture = self.capture
        if self._totals or keeps_graph():
            return False
        if self._seeds.keys() == capture.seeds.keys():
            capture.unexpected_uses.clear()
            return True
        capture.unexpected_uses[:] = *capture.unexpected_uses[-1:], frozenset(self._seeds)
        return False


class _Watch:
    """Tells whether the caller has asked for a result's gradient, without keeping the result alive."""

    def __init__(self, result: Tensor) -> None:
        self._result = weakref.ref(result)
        with result.register_hook(print) as handle:  # This makes the dictionary that any later hook joins.
            self._hooks = handle.hooks_dict_ref()

    def is_watched(self) -> bool:
        result = self._result()
        return bool(self._hooks) or (result is not None and result.retains_grad)


def _stage_forward(ctx: Any, call: Call, stage: int, saved: list[Tensor], link: Tensor | None, *_: Tensor) -> Tensor:
    ctx.set_materialize_grads(False)
    ctx.call, ctx.stage, ctx.has_link = call, stage, link is not None
    ctx.save_for_backward(*saved)
    return torch.empty_like(call.token)


def _stage_backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
    _ = ctx.saved_tensors  # This raises autograd's error if a weight has been changed in place since forward.
    return None, None, None, ctx.call.token if ctx.has_link else None, *ctx.call.run_stage(ctx.stage)


def _results_forward(
    ctx: Any, call: Call, indices: list[int], previous: int | None, results: list[Tensor], link: Tensor
) -> tuple[Tensor, ...]:
    ctx.set_materialize_grads(False)
    ctx.call, ctx.indices, ctx.previous = call, indices, previous
    return tuple(results)


def _results_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, None, None, None, ctx.call.collect(ctx.indices, gradients, ctx.previous)


_join_stage = autograd_function("ReplayedStage", _stage_forward, _stage_backward)
_join_results = autograd_function("ReplayedResults", _results_forward, _results_backward)
