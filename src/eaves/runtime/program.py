"""The path of every call: arrays -> one cache look-up -> allocate -> launch. A planner runs only on a miss."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from operator import itemgetter
from typing import Any

from eaves.runtime import operands
from eaves.runtime.arrays import HOST, kinds
from eaves.runtime.arrays.kind import Kind, Operand
from eaves.runtime.cache import build_lock
from eaves.runtime.dtypes import uint8
from eaves.runtime.explain import listeners
from eaves.runtime.plan import Launch, Plan
from eaves.runtime.view import View, ceil_div

Results = View | tuple[View | None, ...] | None
Planner = Callable[..., Results]

_MOST_PROGRAMS = 512
_SCRATCH_ALIGNMENT = 256


class Program:
    """A plan made ready to run: kernels compiled, arguments packed but for the addresses."""

    def __init__(self, plan: Plan, results: Results, writes: list[int], kind: Kind, lead: Any, device: Any) -> None:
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
        allocations = [*fresh.values(), *([View(-1, uint8, (scratch_bytes,), (1,))] if scratch_bytes else [])]

        self.launches = [_rehoused(launch, homes) for launch in plan.launches]
        self.allocators = [kind.allocator(lead, view) for view in allocations]
        self.run = device.bind(self.launches)
        self.changed = [*writes, *range(plan.operands, plan.operands + len(allocations))]
        # The last slot holds None.
        slots = [-1 if view is None else homes[view.slot][0] for view in returned]
        is_one_tuple = isinstance(results, tuple) and len(slots) == 1
        self.pick_results = (lambda arrays: (arrays[slots[0]],)) if is_one_tuple else itemgetter(*slots)


def _rehoused(launch: Launch, homes: dict[int, tuple[int, int]]) -> Launch:
    arguments = dict(launch.arguments)
    for name, view in arguments.items():
        if isinstance(view, View):
            slot, offset = homes[view.slot]
            arguments[name] = replace(view, slot=slot, offset=view.offset + offset)
    return replace(launch, arguments=arguments)


class _Entry:
    """The programs for one set of layouts and options: one for each way in which the arrays overlap."""

    def __init__(self, described: dict[int, Operand], writes: Sequence[int]) -> None:
        spans = {slot: operands.extent(operand) for slot, operand in described.items()}
        self.writes = [slot for slot in writes if slot in described]
        # The spans of a and b meet when the distance between their addresses lies in (low, high).
        self.hazards = [
            (a, b, spans[a][0] - spans[b][1], spans[a][1] - spans[b][0]) for a in self.writes for b in spans if a != b
        ]
        self.programs: dict[Any, Program] = {}


class Planned:
    """A planner, as a function of real arrays. See `planned`."""

    def __init__(self, planner: Planner, roles: operands.Roles) -> None:
        parameters = signature(planner).parameters.values()
        self.planner = planner
        self.roles = roles
        self.names = [parameter.name for parameter in parameters if parameter.kind is Parameter.POSITIONAL_ONLY][1:]
        self._writes = [self.names.index(name) for name in roles.writes]
        self._count, self._slots = len(self.names), range(len(self.names))
        self._entries: dict[Any, _Entry] = {}

    def __call__(self, *arguments: Any) -> Any:
        count = self._count
        key = [*arguments]
        arrays, addresses = key[:count], [0] * count
        lead_kind = kinds[type(arrays[0])]
        for slot in self._slots:
            array = arrays[slot]
            if array is not None or not slot:
                kind = kinds[type(array)]
                if kind is HOST:
                    array = arrays[slot] = self._adopt(slot, array, lead_kind, arrays[0])
                    kind = kinds[type(array)]
                addresses[slot], key[slot] = kind.identify(array)

        entry = self._entries.get(tuple(key)) or self._add_entry(tuple(key), arrays)
        overlaps: tuple[Any, ...] = ()
        for a, b, low, high in entry.hazards:
            if low < addresses[b] - addresses[a] < high:
                overlaps += (a, b, addresses[b] - addresses[a])
        program = entry.programs.get(overlaps) or self._add_program(entry, overlaps, arrays, arguments[count:])

        lead = arrays[0]
        for allocate in program.allocators:
            array, address = allocate(lead)
            arrays.append(array)
            addresses.append(address)
        program.run(addresses, lead_kind.stream(arrays, program.changed))
        for slot in entry.writes:
            kinds[type(arrays[slot])].mark_written(arrays[slot])
        if listeners:
            for launches in list(listeners.values()):
                launches += program.launches
        arrays.append(None)
        return program.pick_results(arrays)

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

    def _adopt(self, slot: int, array: Any, lead_kind: Kind, lead: Any) -> Any:
        name = self.names[slot]
        if slot in self._writes:
            return HOST.writable(name, array)
        array = HOST.convert(name, array, keep_integers=name in self.roles.integers)
        return array if slot == 0 else lead_kind.upload(name, array, lead)

    def _add_entry(self, key: Any, arrays: list[Any]) -> _Entry:
        with build_lock:
            return _remember(self._entries, key, _Entry(_describe(arrays), self._writes))

    def _add_program(self, entry: _Entry, overlaps: Any, arrays: list[Any], options: Sequence[Any]) -> Program:
        with build_lock:
            described = _describe(arrays)
            device = described[0].device
            plan, results = self.plan(device.target, described, options)
            program = Program(plan, results, entry.writes, kinds[type(arrays[0])], arrays[0], device)
            return _remember(entry.programs, overlaps, program)


def _describe(arrays: list[Any]) -> dict[int, Operand]:
    return {slot: kinds[type(array)].describe(array) for slot, array in enumerate(arrays) if array is not None}


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MOST_PROGRAMS:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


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
