"""The eager call on tensors. One that repeats an earlier call, as nearly all in a model do, skips checks and planning.

On small tensors those cost more than the launch. The first call of its kind generates a function that only reads
addresses, allocates and launches, and a call cache finds that function again.
"""

from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

from eaves.runtime import symbolic
from eaves.runtime.arrays.tensor import KIND, LOW_ADDRESS, cpu_threads, is_freed
from eaves.runtime.explain import announce, listeners
from eaves.runtime.plan import LaunchRefused
from eaves.runtime.program import Planned, Program
from eaves.runtime.pytorch.call_cache import CallCache
from eaves.runtime.pytorch.codegen import define
from eaves.runtime.pytorch.dynamic_sizes import SymbolicTensor
from eaves.runtime.pytorch.gradient import Gradient, Recorder
from eaves.runtime.pytorch.private import modes, storage
from eaves.runtime.pytorch.private.cuda import current_device, current_stream
from eaves.runtime.pytorch.routing import KERNELS, ORDINARY, is_recording, refuse_mixed_dtensors, route
from eaves.runtime.pytorch.signature import Call, Options, Run, Signature, Tensors
from eaves.runtime.pytorch.tensors import floats
from eaves.runtime.view import ALIGNMENT

Kernels = Callable[[Call], "partial[Any]"]
"""From a call to `partial(planner, *its arguments)`. Any other function than a planner is run, but never cached."""

Wrapper = Callable[[Run, Call], Run]
"""From the function that runs the kernels for calls like this one, to a `symbolic.partial` that does more."""

_MOST_PLACEMENTS = 256
"""The layers of one shape share a fast path, and each has its own parameters."""


class FastPath:
    """A function of tensors that goes straight to the kernels where it can. It may write to its arguments.

    Args:
        schema: Names its arguments and results: see `Signature`. The types of its options are not looked at.
        kernels: Gives the planner and its arguments. Results beyond the schema's are dropped.
        fallback: Serves the calls that the kernels cannot: under tracers and transforms, on other devices, and while
            autograd records if there is no `gradient`.
        gradient: Says how a call is differentiated: see gradient.py.
        as_given: The tensors that need not hold floats. The others are checked, and made from lists or NumPy arrays.
        check_values: Adds the checks that depend on the tensors' values, and so cannot be skipped in a repeated call.
    """

    def __init__(
        self,
        schema: str,
        *,
        kernels: Kernels,
        fallback: Callable[[Call], Any],
        gradient: Gradient | None = None,
        as_given: Collection[str] = (),
        check_values: Wrapper = lambda run, _: run,
    ) -> None:
        self.signature = Signature(schema)
        self.cache = CallCache(self.signature)
        self._kernels, self._fallback, self._as_given = kernels, fallback, (*as_given, *self.signature.scalars)
        self._check_values = check_values
        self._recorder = None if gradient is None else Recorder(self.signature, gradient)

    def call(self, tensors: Tensors, options: Options) -> Any:
        """Returns one tensor or a tuple, as the schema has it. Options that compare equal must mean the same."""
        run = self.cache.find(tensors, options)
        if run is not None:
            return run(*tensors)

        named = zip(self.signature.operands, tensors, strict=True)
        tensors = tuple([each if name in self._as_given else floats(name, each, tensors[0]) for name, each in named])
        records = is_recording(tensors)
        if route(*tensors) != KERNELS or (records and self._recorder is None):
            refuse_mixed_dtensors(self.signature.operands, tensors)
            return self._fallback(self.signature.call_type(*tensors, *options))
        return self._launch(self.cache, tensors, options, self._recorder if records else None)

    def _launch(self, cache: CallCache, tensors: Tensors, options: Options, recorder: Recorder | None) -> Any:
        run = cache.find(tensors, options)
        if run is not None:
            return run(*tensors)
        call = self.signature.call_type(*tensors, *options)
        general = self._kernels(call)
        is_usual = storage.HAS_TENSOR_GUARDS and _are_usual(tensors[: len(self.signature.tensors)])
        run = _specialize(self.signature, general, tensors) if is_usual and not modes.has_dispatch_mode() else None
        if run is None:
            return self._wrap(lambda *_: _leading(general(), len(self.signature.results)), call, recorder)(*tensors)
        run = self._wrap(run, call, recorder)
        cache.add(tensors, options, run, partial(self._trace, options, recorder))
        return run(*tensors)

    def _trace(self, options: Options, recorder: Recorder | None, tensors: Tensors) -> Run | None:
        """The fast path for tensors with symbolic sizes."""
        call = self.signature.call_type(*tensors, *options)
        run = _specialize(self.signature, self._kernels(call), tensors)
        return None if run is None else self._wrap(run, call, recorder)

    def _wrap(self, run: Run, call: Call, recorder: Recorder | None) -> Run:
        run = self._check_values(run, call)
        return run if recorder is None else recorder.record(run, call)


def _leading(results: Any, count: int) -> Any:
    return results if type(results) is not tuple else results[:count] if count > 1 else results[0]


def _specialize(signature: Signature, general: "partial[Any]", tensors: Tensors) -> Run | None:
    """`general` as a function of the tensors, good for any others that a call cache takes to be like them.

    There is none unless the tensors are all the arrays that it takes, and do not overlap.
    """
    planner, arguments = general.func, general.args
    if not isinstance(planner, Planned):
        return None
    names = {id(tensor): name for name, tensor in zip(signature.tensors, tensors, strict=False)} | {id(None): "None"}
    operands = dict(zip(planner.names, arguments, strict=False))
    scalars = {name: operands.pop(name) for name in planner.roles.scalars}
    if any(id(array) not in names for array in operands.values()):
        return None
    is_symbolic = type(tensors[0]) is SymbolicTensor
    program, arrays, addresses, hazards = (
        planner.prepare_apart(arguments) if is_symbolic else planner.prepare(arguments)
    )
    slots = [name if name in scalars else names[id(array)] for name, array in zip(planner.names, arrays, strict=True)]
    given = [name for name in dict.fromkeys(slots) if name in signature.tensors]
    # One tensor in two roles, as in a call in place, always meets itself in the same way.
    between = tuple(
        (given.index(slots[first]), given.index(slots[second]), low, high)
        for first, second, low, high in hazards
        if slots[first] != slots[second]
    )
    overlap = symbolic.partial(_overlap, between)
    if not is_symbolic:
        overlap = lru_cache(_MOST_PLACEMENTS)(overlap)  # Each step of a model brings the same addresses.
        if overlap(*[addresses[slots.index(name)] for name in given]):
            return None
    lead, options = arrays[0], arguments[len(planner.names) :]
    namespace = {
        **scalars,  # Where the signature has a scalar of the same name, that hides this value.
        "is_freed": is_freed,
        "general": partial(_run_generally, planner, len(signature.results)),
        "device_index": lead.get_device(),
        "current_device": current_device,
        "current_stream": current_stream,
        "cpu_threads": cpu_threads,
        "LaunchRefused": LaunchRefused,
        "increment_versions": storage.increment_versions,
        "listeners": listeners,
        "announce": partial(announce, [] if is_symbolic else program.launches),
    }
    run = define(signature.name, _source(signature, program, slots, given, bool(between), lead.is_cuda), namespace)
    allocators = [KIND.maker(lead, view) for view in program.allocations]
    return symbolic.partial(run, options, overlap, program.launch, *allocators)


def _run_generally(planner: Planned, results: int, *arguments: Any) -> Any:
    return _leading(planner(*arguments), results)


def _overlap(hazards: tuple[tuple[int, int, int, int], ...], *addresses: int) -> bool:
    """`hazards` has the fields of `Hazard`. A trace builds them for each call, and named tuples are slow to make."""
    return any(low < addresses[second] - addresses[first] < high for first, second, low, high in hazards)


def _are_usual(tensors: Tensors) -> bool:
    """Whether those that are given are aligned tensors, and none comes twice."""
    given = [tensor for tensor in tensors if tensor is not None]
    are_aligned = all(type(tensor) in ORDINARY and tensor.data_ptr() % ALIGNMENT == 0 for tensor in given)
    return are_aligned and len({*map(id, given)}) == len(given)


def _source(
    signature: Signature, program: Program, slots: list[str], given: list[str], may_overlap: bool, is_cuda: bool
) -> str:
    """`Program.run` for one program, without a loop. `slots` names its operands, and `given` the distinct tensors.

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
    written = [slots[slot] for slot in program.writes]
    results = [[*slots, *new, "None"][slot] for slot in program.results][: len(signature.results)]
    lines = [
        f"def {signature.name}(options, overlap, launch, {', '.join([*allocators, *signature.operands])}):",
        *(f"{name}_address = {name}.data_ptr()" for name in given),
        f"if {' or '.join(obstacles)}:",
        f"    return general({', '.join(slots)}, *options)",
        *(f"{name} = {allocate}()" for name, allocate in zip(new, allocators, strict=True)),
        "try:",
        f"    launch(({', '.join(addresses)},), {'current_stream(device_index)' if is_cuda else 'cpu_threads()'})",
        "except LaunchRefused:",
        f"    return general({', '.join(slots)}, *options)",
        *([f"increment_versions([{', '.join(written)}])"] if written else []),
        "if listeners:",
        "    announce()",
        f"return {', '.join(results)}",
    ]
    return "\n    ".join(lines)
