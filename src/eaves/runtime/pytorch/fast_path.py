"""The eager call on tensors. One that repeats an earlier call, as nearly all in a model do, skips checks and planning.

On small tensors those cost more than the launch. The first call of its kind generates a function that only reads
addresses, allocates and launches, and a call cache finds that function again.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import torch

from eaves.runtime import symbolic
from eaves.runtime.arrays.tensor import KIND, LOW_ADDRESS, NUMPY_TYPES, cpu_threads, is_freed
from eaves.runtime.explain import announce, listeners
from eaves.runtime.operation import Composed, Operation
from eaves.runtime.plan import LaunchRefused
from eaves.runtime.program import Planned, Program
from eaves.runtime.pytorch.call_cache import CallCache
from eaves.runtime.pytorch.codegen import define
from eaves.runtime.pytorch.dynamic_sizes import SymbolicTensor
from eaves.runtime.pytorch.gradient import Recorder
from eaves.runtime.pytorch.private import modes, storage
from eaves.runtime.pytorch.private.cuda import current_device, current_stream
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.signature import Call, Operands, Options, Run, replaced
from eaves.runtime.view import ALIGNMENT

_MOST_PLACEMENTS = 256
"""The layers of one shape share a fast path, and each has its own parameters."""


class FastPath:
    """Makes the functions that run an operation's kernels. `without_kernels` serves a call that `lacks_kernels`."""

    def __init__(self, operation: Operation, without_kernels: Callable[[Call], Any]) -> None:
        self._operation, self._signature, self._without_kernels = operation, operation.signature, without_kernels

    def make(self, cache: CallCache, key: Hashable, call: Call, recorder: Recorder | None) -> Run:
        """The function for this call's operands. If it also serves others like them, the cache gets it under `key`."""
        count = len(self._signature.operands)
        operands, options = call[:count], call[count:]
        may_keep = storage.HAS_TENSOR_GUARDS and not modes.has_dispatch_mode()
        is_usual = may_keep and _are_usual([getattr(call, name) for name in self._signature.arrays])
        run = self._specialized(options, recorder, operands) if is_usual else None
        if run is None:
            saving = replaced(call, saves=True) if recorder else call
            return self._wrapped(partial(self._run_generally, saving[count:]), call, recorder)
        cache.add(operands, key, run, partial(self._specialized, options, recorder))
        return run

    def _specialized(self, options: Options, recorder: Recorder | None, operands: Operands) -> Run | None:
        """The function for any operands that a call cache takes to be like these, whose sizes may be symbols."""
        operation, call = self._operation, self._signature.call_type(*operands, *options)
        saving = replaced(call, saves=True) if recorder else call
        run: Run | None
        if not isinstance(operation.implementation, Planned):
            run = partial(_run_composed, operation.implementation, saving[len(operands) :])
        elif operation.lacks_kernels is not None and operation.lacks_kernels(call):
            run = partial(self._run_generally, saving[len(operands) :])
        else:
            run = _generated(operation, operation.implementation, saving)
        return None if run is None else self._wrapped(run, call, recorder)

    def _run_generally(self, options: Options, *operands: Any) -> Any:
        operation, call = self._operation, self._signature.call_type(*operands, *options)
        if operation.lacks_kernels is not None and operation.lacks_kernels(call):
            return self._without_kernels(call)
        if not isinstance(operation.implementation, Planned):
            return _run_composed(operation.implementation, options, *operands)
        checked = call if operation.checked is None else operation.checked(call)
        arrays = checked[: len(operation.implementation.names)]
        return operation.implementation(*arrays, *planner_options(operation, call))

    def _wrapped(self, run: Run, call: Call, recorder: Recorder | None) -> Run:
        operation = self._operation
        run = run if operation.checks_results is None else operation.checks_results(run, call)
        if recorder is not None:
            return recorder.record(run, call)
        if operation.alias_of is None:
            return run
        is_of_result = operation.alias_of == operation.results[0]
        return symbolic.partial(_with_alias, run, None if is_of_result else call._fields.index(operation.alias_of))


def planner_options(operation: Operation, call: Call) -> Options:
    """The call's options, with NumPy's types in place of PyTorch's."""
    return tuple(map(_with_numpy_types, call[len(operation.signature.operands) :]))


def _with_numpy_types(option: Any) -> Any:
    if isinstance(option, tuple) and hasattr(option, "_fields"):
        return type(option)(*map(_with_numpy_types, option))
    return NUMPY_TYPES[option] if isinstance(option, torch.dtype) else option


def _run_composed(function: Composed, options: Options, *operands: Any) -> Any:
    return function(*operands[: len(function.names)], *options)


def _with_alias(run: Run, position: int | None, *operands: Any) -> Any:
    """Where autograd does not record, a tensor serves as its own alias."""
    first = run(*operands)[0]
    return first, first if position is None else operands[position]


def _generated(operation: Operation, planner: Planned, call: Call) -> Run | None:
    """The planned call as a function of its operands. There is none if they overlap, or are checked at each call."""
    operands, options = call[: len(planner.names)], planner_options(operation, call)
    checked = operands if operation.checked is None else operation.checked(call)
    if any(each is not other for each, other in zip(operands, checked, strict=False)):
        return None
    is_symbolic = type(call[0]) is SymbolicTensor
    prepare = planner.prepare_apart if is_symbolic else planner.prepare
    program, arrays, addresses, hazards = prepare((*operands, *options))
    slots = ["None" if each is None else name for name, each in zip(planner.names, operands, strict=True)]
    given = [name for name in slots if name in operation.signature.arrays]
    between = tuple((given.index(slots[first]), given.index(slots[second]), *gap) for first, second, *gap in hazards)
    overlap = symbolic.partial(_overlap, between)
    if not is_symbolic:
        overlap = lru_cache(_MOST_PLACEMENTS)(overlap)  # Each step of a model brings the same addresses.
        if overlap(*[addresses[slots.index(name)] for name in given]):
            return None
    lead = arrays[0]
    namespace = {
        "is_freed": is_freed,
        "general": planner,
        "may_have_written": [program.may_have_written(count) for count in range(len(program.launches) + 1)],
        "device_index": lead.get_device(),
        "current_device": current_device,
        "current_stream": current_stream,
        "cpu_threads": cpu_threads,
        "LaunchRefused": LaunchRefused,
        "increment_versions": storage.increment_versions,
        "listeners": listeners,
        "announce": partial(announce, [] if is_symbolic else program.launches),
    }
    run = define(operation.name, _source(operation, program, slots, given, bool(between), lead.is_cuda), namespace)
    allocators = [KIND.maker(lead, view) for view in program.allocations]
    return symbolic.partial(run, options, overlap, program.launch, *allocators)


def _overlap(hazards: tuple[tuple[int, int, int, int], ...], *addresses: int) -> bool:
    """`hazards` has the fields of `Hazard`. A trace builds them for each call, and named tuples are slow to make."""
    return any(low < addresses[second] - addresses[first] < high for first, second, low, high in hazards)


def _are_usual(tensors: list[Any]) -> bool:
    """Whether those that are given are aligned tensors, and none comes twice."""
    given = [tensor for tensor in tensors if tensor is not None]
    are_aligned = all(type(tensor) in ORDINARY and tensor.data_ptr() % ALIGNMENT == 0 for tensor in given)
    return are_aligned and len({*map(id, given)}) == len(given)


def _source(
    operation: Operation, program: Program, slots: list[str], given: list[str], may_overlap: bool, is_cuda: bool
) -> str:
    """`Program.run` for one program, without a loop. `slots` names its operands, and `given` the tensors.

    All that depends on sizes is in the parameters before the tensors.
    """
    allocators = [f"allocate{index}" for index in range(len(program.allocations))]
    new = [f"new{index}" for index in range(len(program.allocations))]
    addresses = [f"{name}_address" if name in given else "0" if name == "None" else name for name in slots]
    addresses += [f"{name}.data_ptr()" for name in new]
    obstacles = [
        f"({' | '.join(f'{name}_address' for name in given)}) % {ALIGNMENT}",
        *(f"{name}_address < {LOW_ADDRESS} and is_freed({name}, {name}_address)" for name in given),
        *([f"overlap({', '.join(f'{name}_address' for name in given)})"] if may_overlap else []),
        *(["current_device() != device_index"] if is_cuda else []),
    ]
    written = [slots[slot] for slot in program.versioned]
    results = [[*slots, *new, "None"][slot] for slot in program.results]
    lines = [
        f"def {operation.name}(options, overlap, launch, {', '.join([*allocators, *operation.signature.operands])}):",
        *(f"{name}_address = {name}.data_ptr()" for name in given),
        f"if {' or '.join(obstacles)}:",
        f"    return general({', '.join(slots)}, *options)",
        *(f"{name} = {allocate}()" for name, allocate in zip(new, allocators, strict=True)),
        "try:",
        f"    launch(({', '.join(addresses)},), {'current_stream(device_index)' if is_cuda else 'cpu_threads()'})",
        "except LaunchRefused as refusal:",
        "    if may_have_written[refusal.launched]:",
        "        raise",
        f"    return general({', '.join(slots)}, *options)",
        *([f"increment_versions([{', '.join(written)}])"] if written else []),
        "if listeners:",
        "    announce()",
        f"return {', '.join(results)}",
    ]
    return "\n    ".join(lines)
