"""Records a program as graphs: one for forward, and one or several for backward."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from eaves.nn.fusion import sizes
from eaves.nn.replay import internals, interpreter
from eaves.nn.replay.derivative import Derivative
from eaves.nn.replay.errors import NotWhole
from eaves.nn.replay.program import Program
from eaves.nn.replay.recorder import Graph, Pool
from eaves.nn.replay.saved import SavedTensors, forgetting_activations
from eaves.nn.replay.substitutes import Substitutes
from eaves.nn.replay.tensors import copy_into, empty_as, memory_of, results_of


class PoolInUse(Exception):
    """A warm-up may have left a tensor in the pool, as a cache would, where the pool's graphs would overwrite it."""


@dataclass
class Stage:
    """A part of backward, after which some of the inputs have their whole gradients."""

    graph: Graph
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """By the index of the input."""


class Capture:
    """The graphs of a program, and the buffers that they read and write.

    The buffers are borrowed from the pools, where other captures use the same memory. So a call fills them just before
    a launch, and copies what it needs out of them just after.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        resident: Sequence[int],
        pool: Pool,
        backward_pool: Pool,
        used_results: frozenset[int] | None,
        stage_bytes: float,
    ) -> None:
        """Warm the program up and record it. That changes no input, and draws no random number.

        Args:
            resident: The inputs that the graphs read where they lie. Each call copies the others into buffers.
            used_results: The results that backward will get gradients for, or None to guess.
            stage_bytes: A stage of backward ends when it has finished this many bytes of gradients.
        """
        self.program, self.pool, self.backward_pool, self.recorder = program, pool, backward_pool, pool.recorder
        self.resident = list(resident)
        self.addresses = [inputs[index].data_ptr() for index in resident]
        self.types = [each.dtype for each in inputs]
        self.written_memory = {memory_of(inputs[index]) for index in program.written}
        self.replays = 0
        self.stages: list[Stage] = []
        self.seeds: dict[int, Tensor] = {}
        """The buffers for the gradients of the results that backward was recorded for."""
        self.unexpected_uses: list[frozenset[int]] = []
        """The results that the latest backward passes used, since the last pass that used those of `seeds`."""
        self._recording: tuple[Graph, Pool] | None = None
        copied = sorted(set(range(len(inputs))) - set(resident))
        if not set(program.written).isdisjoint(copied):
            raise NotWhole("it changes an argument in place")
        if any(inputs[index].is_conj() or inputs[index].is_neg() for index in copied):
            raise NotWhole("an argument is a conjugate view")
        with self._undisturbed():
            self.recorder.prepare()
            self.recorder.free_cached_memory()
            with self._memory_for_warm_up():
                self._warm_up(inputs, copied)
                torch.clear_autocast_cache()
            self.recorder.free_cached_memory()
            self._record(inputs, copied, used_results, stage_bytes)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        device, has_grad = self.recorder.device, torch.is_grad_enabled()
        with ExitStack() as stack:
            if gc.isenabled():  # Destroying another graph would spoil the recording.
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device]))
            # Buffers that were made in inference mode, the generator's among them, could not be written outside it.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            # A recording belongs to one thread, and so does cuDNN's choice of algorithms.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self.recorder.recording_stream())
            stack.enter_context(sizes.for_capture())
            stack.enter_context(Substitutes())
            stack.callback(torch.clear_autocast_cache)  # The casts in it were recorded, and never computed.
            try:
                yield
            except BaseException:
                if self._recording:
                    graph, pool = self._recording
                    self.recorder.abandon(graph, pool.handle)
                raise

    @contextmanager
    def _memory_for_warm_up(self) -> Iterator[None]:
        """A pool that has graphs is idle, and has room. But cuDNN's trials of algorithms would enlarge it for good."""
        pool, recorder = self.pool, self.recorder
        if not pool.has_graphs or self.backward_pool.is_shared or torch.backends.cudnn.benchmark:
            yield
            return
        before = recorder.allocated_bytes(pool.handle)
        try:
            with recorder.allocating_from(pool.handle):
                yield
        except NotWhole as refusal:
            raise PoolInUse from refusal
        gc.collect(0)
        if recorder.allocated_bytes(pool.handle) > before:
            raise PoolInUse

    def _as_leaf(self, tensor: Tensor, original: Tensor) -> Tensor:
        """A new leaf has none of the caller's hooks, and no cast in autocast's cache."""
        return tensor.detach().requires_grad_(original.requires_grad and self.program.is_differentiable)

    def _half_weights(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """Autocast would cast these one by one, and their gradients too. A call casts those as it copies them out."""
        types = {index: self.program.half_types[index] for index in self.resident if index in self.program.half_types}
        halves = internals.convert_all([inputs[index].detach() for index in types], list(types.values()))
        return dict(zip(types, halves, strict=True))

    def _warm_up(self, inputs: Sequence[Tensor], copied: list[int]) -> None:
        """Have every kernel compiled and chosen, and check what Dynamo's stand-ins for the tensors could not show."""
        program = self.program
        leaves, stand_ins = [], self._half_weights(inputs)
        for index, tensor in enumerate(inputs):
            # Some operations update statistics without telling autograd, so only weights of several axes are shared.
            is_shared = isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1 and index not in program.written
            if index not in stand_ins and not is_shared:
                stand_ins[index] = copy_into(empty_as(tensor), tensor.detach())
            leaves.append(self._as_leaf(stand_ins.get(index, tensor), tensor))
        modes, random_state = _modes(program.device), _random_state(program.device)
        with forgetting_activations(self.recorder):
            outputs = interpreter.run(program, leaves)

        if _modes(program.device) != modes:
            raise NotWhole("it leaves autograd or autocast switched")
        if program.has_checkpoint and not torch.equal(_random_state(program.device), random_state):
            raise NotWhole("it has both checkpoints and random numbers")
        if not all(leaf.is_leaf for leaf in leaves):
            raise NotWhole("it writes a value that needs a gradient into a buffer")
        if not all(torch.allclose(leaves[index], inputs[index], 0, 0, equal_nan=True) for index in copied):
            raise NotWhole("it changes an argument in place")
        for output, example in zip(outputs, program.outputs, strict=True):
            if any(getattr(output, name) != getattr(example, name) for name in ("shape", "dtype", "requires_grad")):
                raise NotWhole("Dynamo predicts one of its results wrongly")
        results, _ = results_of(outputs, leaves)
        if roots := [result for result in results if result.requires_grad]:
            self.recorder.free_cached_memory()
            with torch.autocast(program.device.type, enabled=False):
                torch.autograd.backward(roots, [torch.zeros_like(root) for root in roots])
        if any(leaf.grad is not None and leaf.grad.layout != torch.strided for leaf in leaves):
            raise NotWhole("it has a sparse gradient")

    def _record(
        self, inputs: Sequence[Tensor], copied: list[int], used_results: frozenset[int] | None, stage_bytes: float
    ) -> None:
        self.forward = self._begin(self.pool)
        owners = {index: empty_as(inputs[index]) for index in copied}
        self.arguments = {index: internals.borrow(owner) for index, owner in owners.items()}
        owners |= self._half_weights(inputs)
        # An argument is borrowed again, so that filling its buffer does not count as a change to a saved tensor. The
        # leaves also keep the weights' memory alive, should the caller replace them between forward and backward.
        self._leaves = [
            self._as_leaf(internals.borrow(owners[index]) if index in owners else each, each)
            for index, each in enumerate(inputs)
        ]
        saved = SavedTensors(self._leaves, self.program.device)
        with saved.hooks():
            results, self.outputs = results_of(interpreter.run(self.program, self._leaves), self._leaves)
        self._end()
        torch.clear_autocast_cache()
        saved.check_unchanged()
        self.saved_inputs = sorted(saved.inputs_saved - owners.keys())
        self.results = [internals.borrow(result) for result in results]
        self.derivative = Derivative(results, self._leaves)
        del results
        if self.derivative.roots:
            if used_results is None or not used_results <= self.derivative.roots.keys():
                used_results = self.derivative.likely_results()
            self._record_backward(used_results, stage_bytes)
        saved.drop_owners()
        is_certain = len(self.derivative.roots) == 1  # Of several results, the loss may ignore any.
        certain = {index for stage in self.stages for index in stage.gradients if is_certain}
        self.may_lack_gradient = self.derivative.leaves.keys() - certain

    def _record_backward(self, used_results: frozenset[int], stage_bytes: float) -> None:
        roots, leaves = self.derivative.roots, self.derivative.leaves
        self.stages.append(Stage(self._begin(self.backward_pool)))
        seeds = {index: torch.empty_like(roots[index]) for index in sorted(used_results)}
        self.seeds = {index: internals.borrow(seed) for index, seed in seeds.items()}
        finished_bytes = 0

        def finish(index: int, leaf: Tensor) -> None:
            nonlocal finished_bytes
            if leaf.grad is not None:
                self.stages[-1].gradients[index] = internals.borrow(leaf.grad)
                finished_bytes += leaf.grad.nbytes
            if finished_bytes >= stage_bytes:
                finished_bytes = 0
                self._end()
                self.stages.append(Stage(self._begin(self.backward_pool)))

        with ExitStack() as stack, torch.autocast(self.program.device.type, enabled=False):
            for index, leaf in leaves.items():
                stack.enter_context(leaf.register_post_accumulate_grad_hook(partial(finish, index)))
            torch.autograd.backward([roots[index] for index in seeds], list(seeds.values()), retain_graph=True)
        self._end()
        if len(self.stages) > 1 and not self.stages[-1].gradients:
            self.stages.pop()
        for leaf in leaves.values():
            leaf.grad = None

    def _begin(self, pool: Pool) -> Graph:
        graph = pool.begin()
        self._recording = graph, pool
        return graph

    def _end(self) -> None:
        assert self._recording is not None
        graph, _ = self._recording
        self.recorder.end(graph)
        self._recording = None


def _modes(device: torch.device) -> tuple[object, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
