"""The path of every call: arrays -> one cache look-up -> allocate -> launch. A planner runs only on a miss."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from itertools import combinations
from typing import Any

from eaves.runtime import operands
from eaves.runtime.arrays import HOST, kinds
from eaves.runtime.arrays.kind import Device, Operand
from eaves.runtime.cache import build_lock, remember
from eaves.runtime.dtypes import uint8
from eaves.runtime.explain import announce, listeners
from eaves.runtime.plan import Launch, Plan
from eaves.runtime.view import View, ceil_div

Results = View | tuple[View | None, ...] | None
Planner = Callable[..., Results]

_SCRATCH_ALIGNMENT = 256


class Hazards(list[tuple[int, int, int, int]]):
    """Items `(a, b, low, high)`: slots a and b meet when the distance between their addresses lies in (low, high)."""

    def __init__(self, described: dict[int, Operand], writes: Collection[int]) -> None:
        spans = {slot: operands.extent(operand) for slot, operand in described.items()}
        pairs = (pair for pair in combinations(spans, 2) if pair[0] in writes or pair[1] in writes)
        super().__init__((a, b, spans[a][0] - spans[b][1], spans[a][1] - spans[b][0]) for a, b in pairs)

    def overlaps(self, addresses: list[int]) -> tuple[int, ...]:
        found: tuple[int, ...] = ()
        for a, b, low, high in self:
            if low < addresses[b] - addresses[a] < high:
                found += (a, b, addresses[b] - addresses[a])
        return found


class Program:
    """A plan made ready to run: kernels compiled, arguments packed but for the addresses."""

    def __init__(self, plan: Plan, results: Results, lead: Any, device: Device, writes: list[int]) -> None:
        returned = results if isinstance(results, tuple) else (results,)
        fresh = {view.slot: view for view in returned if view is not None and view.slot >= plan.operands}
        # Each new result is an array of its own. All scratch space shares one more.
        homes = {slot: (slot, 0) for slot in range(plan.operands)}
        homes |= {slot: (plan.operands + index, 0) for index, slot in enumerate(fresh)}
        scratch_bytes = 0
        for buffer in plan.buffers:
            if buffer.slot not in fresh:
                homes[buffer.slot] = (plan.operands + len(fresh), scratch_bytes)
                scratch_bytes += ceil_div(buffer.nbytes or 1, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

        self.allocations = [*fresh.values(), *([View(-1, uint8, (scratch_bytes,), (1,))] if scratch_bytes else [])]
        self.launches = [_rehoused(launch, homes) for launch in plan.launches]
        self.launch = device.bind(self.launches)
        self.writes = writes
        self.results = [-1 if view is None else homes[view.slot][0] for view in returned]
        """Slots. The last one holds None."""
        self.returns_tuple = isinstance(results, tuple)
        self._kind = kinds[type(lead)]
        self._allocators = [self._kind.allocator(lead, view) for view in self.allocations]
        self._changed = [*writes, *range(plan.operands, plan.operands + len(self.allocations))]

    def run(self, arrays: list[Any], addresses: list[int]) -> Any:
        """This uses up both lists."""
        for allocate in self._allocators:
            array, address = allocate(arrays[0])
            arrays.append(array)
            addresses.append(address)
        self.launch(addresses, self._kind.stream(arrays, self._changed))
        for slot in self.writes:
            kinds[type(arrays[slot])].mark_written(arrays[slot])
        if listeners:
            announce(self.launches)
        arrays.append(None)
        return tuple(map(arrays.__getitem__, self.results)) if self.returns_tuple else arrays[self.results[0]]


def _rehoused(launch: Launch, homes: dict[int, tuple[int, int]]) -> Launch:
    arguments = dict(launch.arguments)
    for name, view in arguments.items():
        if isinstance(view, View):
            slot, offset = homes[view.slot]
            arguments[name] = replace(view, slot=slot, offset=view.offset + offset)
    return replace(launch, arguments=arguments)


class Planned:
    """A planner, as a function of real arrays. See `planned`."""

    def __init__(self, planner: Planner, roles: operands.Roles) -> None:
        parameters = signature(planner).parameters.values()
        self.names = [parameter.name for parameter in parameters if parameter.kind is Parameter.POSITIONAL_ONLY][1:]
        self.planner, self.roles = planner, roles
        self._writes = [self.names.index(name) for name in roles.writes]
        # For each set of layouts and options, a program for each way in which the arrays overlap.
        self._known: dict[Hashable, tuple[Hazards, dict[Hashable, Program]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        program, arrays, addresses, _ = self.prepare(arguments)
        return program.run(arrays, addresses)

    def prepare(self, arguments: Sequence[Any]) -> tuple[Program, list[Any], list[int], Hazards]:
        """Check and compile. Nothing is written until the program runs on these arrays and addresses."""
        count = len(self.names)
        key = [*arguments]
        arrays, addresses = key[:count], [0] * count
        for slot, array in enumerate(arrays):
            if array is not None or not slot:
                kind = kinds[type(array)]
                if kind is HOST:
                    array = arrays[slot] = self._adopt(slot, array, arrays[0])
                    kind = kinds[type(array)]
                addresses[slot], key[slot] = kind.identify(array)

        hazards, programs = self._known.get(tuple(key)) or remember(
            self._known, tuple(key), (Hazards(self._describe(arrays), self._writes), {})
        )
        overlaps = hazards.overlaps(addresses)
        program = programs.get(overlaps) or remember(programs, overlaps, self._compile(arrays, arguments[count:]))
        return program, arrays, addresses, hazards

    def plan(self, target: Any, described: dict[int, Operand], options: Sequence[Any]) -> tuple[Plan, Results]:
        """Run the planner. This needs no device."""
        named = {self.names[slot]: operand for slot, operand in described.items()}
        operands.check(named, self.roles)
        plan = Plan(target, len(self.names))
        views = [
            operands.read(plan, slot, name, named, self.roles) if name in named else None
            for slot, name in enumerate(self.names)
        ]
        results = self.planner(plan, *views, *options)
        stand_ins: dict[View | None, View] = {}
        for slot in self._writes:
            if (view := views[slot]) is not None:
                operands.write_back(plan, slot, described[slot], view)
                stand_ins[view] = replace(view, slot=slot)
        if isinstance(results, tuple):
            return plan, tuple(stand_ins.get(view, view) for view in results)
        return plan, stand_ins.get(results, results)

    def _adopt(self, slot: int, array: Any, lead: Any) -> Any:
        name = self.names[slot]
        if slot in self._writes:
            return HOST.writable(name, array)
        array = HOST.convert(name, array, keep_integers=name in self.roles.integers)
        return array if slot == 0 else kinds[type(lead)].upload(name, array, lead)

    def _compile(self, arrays: list[Any], options: Sequence[Any]) -> Program:
        with build_lock:
            described = self._describe(arrays)
            device = described[0].device
            plan, results = self.plan(device.target, described, options)
            return Program(plan, results, arrays[0], device, [slot for slot in self._writes if slot in described])

    def _describe(self, arrays: list[Any]) -> dict[int, Operand]:
        given = [(slot, array) for slot, array in enumerate(arrays) if array is not None]
        with build_lock:  # The first array on a device sets that device up.
            return {slot: kinds[type(array)].describe(self.names[slot], array) for slot, array in given}


def planned(
    *, writes: Collection[str] = (), integers: Collection[str] = (), in_place: Collection[tuple[str, str]] = ()
) -> Callable[[Planner], Planned]:
    """Turn `planner(plan, *views, /, *options)` into a function of `(*arrays, *options)`, all by position.

    The first array decides the device and the kind of the results; the others may be None. Lists and NumPy arrays
    are uploaded to that device. The planner gets aligned views in native byte order, and no input that a written
    array overlaps. It returns a view, None, or a tuple of those: each either a written operand, or the whole of an
    array that it made. Options must be hashable and of a settled type, since 1, 1.0 and True are one key.
    """
    return lambda planner: Planned(planner, operands.Roles(writes, integers, in_place))
