"""The eager call on tensors. One that repeats an earlier call, as nearly all in a model do, skips checks and planning.

On small tensors those cost more than the launch. The first call of its kind generates a function that only reads
addresses, allocates and launches, and a call cache finds that function again.
"""

from collections.abc import Callable, Collection, Hashable
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from eaves.runtime.arrays.tensor import KIND, LOW_ADDRESS, cpu_threads, is_freed
from eaves.runtime.cache import remember
from eaves.runtime.explain import announce, listeners
from eaves.runtime.plan import LaunchRefused
from eaves.runtime.program import Hazard, Planned, Program
from eaves.runtime.pytorch import compat
from eaves.runtime.pytorch.codegen import define
from eaves.runtime.pytorch.compat import has_dispatch_mode, has_forward_ad
from eaves.runtime.pytorch.gradient import Gradient, Recorder
from eaves.runtime.pytorch.routing import KERNELS, ORDINARY, is_recording, refuse_mixed_dtensors, route
from eaves.runtime.pytorch.signature import Call, Options, Signature, Tensors
from eaves.runtime.pytorch.tensors import floats
from eaves.runtime.view import ALIGNMENT

Run = Callable[..., Any]
"""A function of a call's tensors."""

Kernels = Callable[[Call], "partial[Any]"]
"""From a call to `partial(planner, *its arguments)`. Any other function than a planner is run, but never cached."""

Wrapper = Callable[[Run, Call], Run]
"""From the function that runs the kernels for calls like this one, to one that does more. It must hold no tensor."""

_MOST_OF_ONE_SIZE = 16
_MOST_PLACEMENTS = 256
"""The layers of one shape share a fast path, and each has its own parameters."""


class CallCache:
    """Finds what was made for an earlier call that differs from this one only in the addresses and values of tensors.

    PyTorch's guards compare the tensors natively, with the dispatch keys that autocast and transforms switch.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[tuple[Callable[..., bool], Run], ...]] = {}

    def find(self, tensors: Tensors, options: Hashable) -> Run | None:
        x = tensors[0]
        if is_dynamo_compiling() or has_dispatch_mode() or has_forward_ad() or type(x) not in ORDINARY:
            return None
        for matches, run in self._known.get((options, x.numel(), is_grad_enabled()), ()):
            if matches(*tensors):
                return run
        return None

    def add(self, tensors: Tensors, options: Hashable, run: Run) -> None:
        names = [f"tensor{position}" for position in range(len(tensors))]
        given = {name: tensor for name, tensor in zip(names, tensors, strict=True) if isinstance(tensor, Tensor)}
        matches = compat.tensor_guard(*given.values())
        if len(given) < len(names):
            absent = [name for name, tensor in zip(names, tensors, strict=True) if tensor is None]
            tests = [*(f"{name} is None" for name in absent), f"guard({', '.join(given)})"]
            source = f"def matches({', '.join(names)}):\n    return {' and '.join(tests)}"
            matches = define("matches", source, {"guard": matches})
        key = options, tensors[0].numel(), is_grad_enabled()
        remember(self._known, key, ((matches, run), *self._known.get(key, ()))[:_MOST_OF_ONE_SIZE])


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
        self.signature, self.cache = Signature(schema), CallCache()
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
        if run is None:
            call, results = self.signature.call_type(*tensors, *options), len(self.signature.results)
            general = self._kernels(call)
            specialized = _specialize(self.signature, general, tensors)
            run = self._check_values(specialized or (lambda *_: _leading(general(), results)), call)
            run = run if recorder is None else recorder.record(run, call)
            if specialized is not None:
                cache.add(tensors, options, run)
        return run(*tensors)


def _leading(results: Any, count: int) -> Any:
    return results if type(results) is not tuple else results[:count] if count > 1 else results[0]


def _specialize(signature: Signature, general: "partial[Any]", tensors: Tensors) -> Run | None:
    """`general` as a function of the tensors, good for any others that a call cache takes to be like them.

    There is none unless the tensors are aligned and distinct, do not overlap, and are all the arrays that it takes.
    """
    planner, arguments = general.func, general.args
    tensors = tensors[: len(signature.tensors)]
    if not (isinstance(planner, Planned) and compat.HAS_TENSOR_GUARDS and _are_usual(tensors)) or has_dispatch_mode():
        return None
    names = {id(tensor): name for name, tensor in zip(signature.tensors, tensors, strict=True)} | {id(None): "None"}
    operands = dict(zip(planner.names, arguments, strict=False))
    scalars = {name: operands.pop(name) for name in planner.roles.scalars}
    if any(id(array) not in names for array in operands.values()):
        return None
    program, arrays, addresses, hazards = planner.prepare(arguments)
    slots = [name if name in scalars else names[id(array)] for name, array in zip(planner.names, arrays, strict=True)]
    given = [name for name in dict.fromkeys(slots) if name in signature.tensors]
    # One tensor in two roles, as in a call in place, always meets itself in the same way.
    between = [
        Hazard(given.index(slots[first]), given.index(slots[second]), low, high)
        for first, second, low, high in hazards
        if slots[first] != slots[second]
    ]
    overlap = _overlap_test(between)
    if overlap(*[addresses[slots.index(name)] for name in given]):
        return None
    lead, options = arrays[0], arguments[len(planner.names) :]
    namespace = {
        **scalars,  # Where the signature has a scalar of the same name, that hides this value.
        **{f"allocate{index}": KIND.maker(lead, view) for index, view in enumerate(program.allocations)},
        "overlap": overlap,
        "is_freed": is_freed,
        "general": lambda *arrays: _leading(planner(*arrays, *options), len(signature.results)),
        "device_index": lead.get_device(),
        "current_device": compat.current_device,
        "current_stream": compat.current_stream,
        "cpu_threads": cpu_threads,
        "launch": program.launch,
        "LaunchRefused": LaunchRefused,
        "increment_versions": compat.increment_versions,
        "listeners": listeners,
        "announce": partial(announce, program.launches),
    }
    return define(signature.name, _source(signature, program, slots, given, bool(between), lead.is_cuda), namespace)


def _overlap_test(hazards: list[Hazard]) -> Callable[..., bool]:
    """A function of the tensors' addresses. Each step of a model brings the same ones, so it remembers its answers."""

    @lru_cache(_MOST_PLACEMENTS)
    def overlap(*addresses: int) -> bool:
        return any(low < addresses[second] - addresses[first] < high for first, second, low, high in hazards)

    return overlap


def _are_usual(tensors: Tensors) -> bool:
    """Whether those that are given are aligned tensors, and none comes twice."""
    given = [tensor for tensor in tensors if tensor is not None]
    are_aligned = all(type(tensor) in ORDINARY and tensor.data_ptr() % ALIGNMENT == 0 for tensor in given)
    return are_aligned and len({*map(id, given)}) == len(given)


def _source(
    signature: Signature, program: Program, slots: list[str], given: list[str], may_overlap: bool, is_cuda: bool
) -> str:
    """`Program.run` for one program, without a loop. `slots` names its operands, and `given` the distinct tensors."""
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
        f"def {signature.name}({', '.join(signature.operands)}):",
        *(f"{name}_address = {name}.data_ptr()" for name in given),
        f"if {' or '.join(obstacles)}:",
        f"    return general({', '.join(slots)})",
        *(f"{name} = allocate{index}()" for index, name in enumerate(new)),
        "try:",
        f"    launch(({', '.join(addresses)},), {'current_stream(device_index)' if is_cuda else 'cpu_threads()'})",
        "except LaunchRefused:",
        f"    return general({', '.join(slots)})",
        *([f"increment_versions([{', '.join(written)}])"] if written else []),
        "if listeners:",
        "    announce()",
        f"return {', '.join(results)}",
    ]
    return "\n    ".join(lines)
