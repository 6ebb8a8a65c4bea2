"""The path of every call: arrays -> one cache look-up -> allocate -> launch. A planner runs only on a miss.

A call's arrays are numbered by *slot*: first the planner's array parameters, then the new results, then the scratch.
A scalar has a slot too. Its array is None, and its value stands in the place of an address.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from itertools import combinations, islice
from typing import Any, NamedTuple

from eaves.runtime import operands
from eaves.runtime.arrays import HOST, kinds
from eaves.runtime.arrays.kind import SCRATCH_SLOT, Device, Operand
from eaves.runtime.cache import build_lock, remember
from eaves.runtime.dtypes import uint8
from eaves.runtime.explain import announce, listeners
from eaves.runtime.plan import NO_DEVICE, Launch, LaunchRefused, Plan, Scalar, Target
from eaves.runtime.view import View, ceil_div

Results = View | tuple[View | None, ...] | None
Planner = Callable[..., Results]

_SCRATCH_ALIGNMENT = 256
_FAR_APART = 1 << 56


class Hazard(NamedTuple):
    """Two slots, at least one of them written, that overlap if `low < address[second] - address[first] < high`."""

    first: int
    second: int
    low: int
    high: int


class Hazards(list[Hazard]):
    """The pairs of a call's arrays whose overlap would change its plan."""

    def __init__(self, described: dict[int, Operand], writes: Collection[int]) -> None:
        extents = {slot: operands.extent(operand) for slot, operand in described.items()}
        super().__init__(
            Hazard(first, second, a.start - b.stop, a.stop - b.start)
            for (first, a), (second, b) in combinations(extents.items(), 2)
            if first in writes or second in writes
        )

    def overlaps(self, addresses: list[int]) -> tuple[int, ...]:
        """A key that says which pairs overlap at these addresses, and how. It is empty if none does."""
        found: tuple[int, ...] = ()
        for first, second, low, high in self:
            if low < addresses[second] - addresses[first] < high:
                found += (first, second, addresses[second] - addresses[first])
        return found


class _Placement(NamedTuple):
    """Where one of a plan's arrays lies at run time."""

    slot: int
    offset: int = 0


class Program:
    """A plan that is ready to run: its kernels are compiled, and its arguments are packed but for the addresses.

    Attributes:
        allocations: The arrays that each run makes: every new result, and then one that holds all the scratch.
        launches: The plan's launches, with the slots that their views have at run time.
        launch: Runs those launches, given the address in each slot.
        target: The limits that it was planned for.
        writes: The slots of the caller's arrays that are written.
        versioned: Those of them whose library is told of the write.
        results: The slot of each result, or -1 where it is None.
        fallback: The program for the calls whose launch the device refuses, once there has been one.
    """

    def __init__(
        self,
        plan: Plan,
        results: Results,
        x: Any,
        device: Device,
        writes: list[int],
        versioned: list[int],
        scalars: Collection[int],
    ) -> None:
        returned = results if isinstance(results, tuple) else (results,)
        self.allocations, placements = _lay_out(plan, returned)
        self.launches = [_placed(launch, placements) for launch in plan.launches]
        slots = range(plan.operands + len(self.allocations))
        self.launch = device.bind(self.launches, "".join("d" if slot in scalars else "Q" for slot in slots))
        self.target, self.writes, self.versioned = plan.target, writes, versioned
        self.results = [-1 if view is None else placements[view.slot].slot for view in returned]
        self.returns_tuple = isinstance(results, tuple)
        self.fallback: Program | None = None
        self._kind = kinds[type(x)]
        self._allocators = [self._kind.allocator(x, view) for view in self.allocations]
        self._changed = [*writes, *slots[plan.operands :]]

    def run(self, arrays: list[Any], addresses: list[int]) -> Any:
        """Allocate, launch, and return the results. The new arrays are appended to both lists."""
        for allocate in self._allocators:
            array, address = allocate(arrays[0])
            arrays.append(array)
            addresses.append(address)
        self.launch(addresses, self._kind.stream(arrays, self._changed))
        for slot in self.versioned:
            kinds[type(arrays[slot])].mark_written(arrays[slot])
        if listeners:
            announce(self.launches)
        arrays.append(None)  # This is slot -1.
        return tuple(map(arrays.__getitem__, self.results)) if self.returns_tuple else arrays[self.results[0]]

    def may_have_written(self, launched: int) -> bool:
        """Whether the first so many launches touch one of the caller's written arrays, other than to copy it."""
        arguments = (item for launch in self.launches[:launched] for item in launch.arguments.items())
        return any(isinstance(view, View) and view.slot in self.writes and name != "source" for name, view in arguments)


def _lay_out(plan: Plan, returned: Sequence[View | None]) -> tuple[list[View], dict[int, _Placement]]:
    """The arrays to allocate, and the placement of each of the plan's slots."""
    new_results = {view.slot: view for view in returned if view is not None and view.slot >= plan.operands}
    placements = {slot: _Placement(index) for index, slot in enumerate([*range(plan.operands), *new_results])}
    scratch_slot, scratch_bytes = len(placements), 0
    for buffer in plan.buffers:
        if buffer.slot not in new_results:
            placements[buffer.slot] = _Placement(scratch_slot, scratch_bytes)
            scratch_bytes += ceil_div(buffer.nbytes or 1, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    scratch = [View(SCRATCH_SLOT, uint8, (scratch_bytes,), (1,))] if scratch_bytes else []
    return [*new_results.values(), *scratch], placements


def _placed(launch: Launch, placements: dict[int, _Placement]) -> Launch:
    arguments = dict(launch.arguments)
    for name, view in arguments.items():
        if isinstance(view, View):
            placement = placements[view.slot]
            arguments[name] = view if placement == (view.slot, 0) else view.moved(placement.slot, placement.offset)
    return replace(launch, arguments=arguments)


class Prepared(NamedTuple):
    """A call that is checked and compiled. Nothing is written until `program.run(arrays, addresses)`."""

    program: Program
    arrays: list[Any]
    addresses: list[int]
    hazards: Hazards


class Planned:
    """A planner, as a function of real arrays. See `planned`."""

    def __init__(self, planner: Planner, roles: operands.Roles) -> None:
        _, *parameters = signature(planner).parameters.values()
        self._arrays = [parameter for parameter in parameters if parameter.kind is Parameter.POSITIONAL_ONLY]
        self.names = [name for parameter in self._arrays for name in _fields(parameter) or [parameter.name]]
        self.planner, self.roles = planner, roles
        self._writes = [self.names.index(name) for name in roles.writes]
        self._scalars = [self.names.index(name) for name in roles.scalars]
        # Each set of layouts and options has a program for each way in which its arrays overlap.
        self._known: dict[Hashable, tuple[Hazards, dict[Hashable, Program]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        program, arrays, addresses, _ = self._look_up(arguments)
        while True:
            try:
                return program.run(arrays, addresses)
            except LaunchRefused as refusal:
                lowered = replace(program.target, **refusal.limits)
                if program.may_have_written(refusal.launched) or lowered == program.target:
                    raise
            count = len(self.names)
            del arrays[count:], addresses[count:]
            if program.fallback is None:
                program.fallback = self._compile(arrays[0], self._describe(arrays), arguments[count:], lowered)
            program = program.fallback

    def prepare(self, arguments: Sequence[Any]) -> Prepared:
        """Check and compile a call without running it."""
        return Prepared(*self._look_up(arguments))

    def prepare_apart(self, arguments: Sequence[Any]) -> Prepared:
        """`prepare` for any aligned arrays like these that do not overlap. Sizes may be symbols, so nothing is kept."""
        count = len(self.names)
        arrays = [None if slot in self._scalars else array for slot, array in enumerate(arguments[:count])]
        identities = list(map(id, arrays))
        addresses = [identities.index(identity) * _FAR_APART for identity in identities]
        described = {slot: replace(each, address=addresses[slot]) for slot, each in self._describe(arrays).items()}
        program = self._compile(arrays[0], described, arguments[count:])
        return Prepared(program, arrays, addresses, Hazards(described, self._writes))

    def plan(self, target: Target, described: dict[int, Operand], options: Sequence[Any]) -> tuple[Plan, Results]:
        """Run the planner on the operands in these slots, and return its plan and its results. This needs no device."""
        named = {self.names[slot]: operand for slot, operand in described.items()}
        operands.check(named, self.roles)
        plan = Plan(target, len(self.names))
        views = [
            operands.read(plan, slot, name, named, self.roles) if name in named else None
            for slot, name in enumerate(self.names)
        ]
        given = [Scalar(slot) if slot in self._scalars else view for slot, view in enumerate(views)]
        results = self.planner(plan, *self._grouped(given), *options)
        # Where the planner wrote and returned a copy of an operand, the caller gets the operand itself.
        originals: dict[int, View] = {}
        for slot in self._writes:
            if (view := views[slot]) is not None:
                operands.write_back(plan, slot, described[slot], view)
                originals[view.slot] = replace(view, slot=slot)
        if isinstance(results, tuple):
            return plan, tuple(view and originals.get(view.slot, view) for view in results)
        return plan, results and originals.get(results.slot, results)

    def outline(self, views: list[View | Scalar | None], options: Sequence[Any]) -> Results:
        """Check a call and lay out its results, without choosing kernels. See `Plan.is_outline`."""
        return self.planner(Plan(NO_DEVICE, len(self.names)), *self._grouped(views), *options)

    def _grouped(self, views: list[View | Scalar | None]) -> Iterator[Any]:
        """The views as the planner's parameters take them: singly, or in named tuples."""
        rest = iter(views)
        for parameter in self._arrays:
            fields = _fields(parameter)
            yield parameter.annotation(*islice(rest, len(fields))) if fields else next(rest)

    def _look_up(self, arguments: Sequence[Any]) -> tuple[Program, list[Any], list[int], Hazards]:
        """The fields of `Prepared`. This runs on every call, and a named tuple is slow to make."""
        count = len(self.names)
        key = [*arguments]
        arrays, addresses = key[:count], [0] * count
        for slot in self._scalars:
            addresses[slot], arrays[slot], key[slot] = arrays[slot], None, None
        for slot, array in enumerate(arrays):
            if array is not None or not slot:
                kind = kinds[type(array)]
                if kind is HOST:
                    array = arrays[slot] = self._from_host(slot, array, arrays[0])
                    kind = kinds[type(array)]
                addresses[slot], key[slot] = kind.identify(array)

        hazards, programs = self._known.get(tuple(key)) or remember(
            self._known, tuple(key), (Hazards(self._describe(arrays), self._writes), {})
        )
        overlaps = hazards.overlaps(addresses)
        program = programs.get(overlaps) or remember(
            programs, overlaps, self._compile(arrays[0], self._describe(arrays), arguments[count:])
        )
        return program, arrays, addresses, hazards

    def _from_host(self, slot: int, array: Any, x: Any) -> Any:
        """A list or a NumPy array, checked and on the device of `x`."""
        name = self.names[slot]
        if slot in self._writes:
            return HOST.writable(name, array)
        array = HOST.convert(name, array, keep_integers=name in self.roles.integers)
        return array if slot == 0 else kinds[type(x)].upload(name, array, x)

    def _compile(
        self, x: Any, described: dict[int, Operand], options: Sequence[Any], target: Target | None = None
    ) -> Program:
        """Plan for this target or the device's own, and for lower ones while the device refuses a compiled kernel."""
        with build_lock:
            device, writes = described[0].device, [slot for slot in self._writes if slot in described]
            versioned = [slot for slot in writes if self.names[slot] not in self.roles.unversioned]
            target = target or device.target
            while True:
                try:
                    return Program(*self.plan(target, described, options), x, device, writes, versioned, self._scalars)
                except LaunchRefused as refusal:
                    refused, target = target, replace(target, **refusal.limits)
                    if target == refused:
                        raise

    def _describe(self, arrays: list[Any]) -> dict[int, Operand]:
        given = [(slot, array) for slot, array in enumerate(arrays) if array is not None]
        with build_lock:  # The first array on a device sets that device up.
            return {slot: kinds[type(array)].describe(self.names[slot], array) for slot, array in given}


def _fields(parameter: Parameter) -> tuple[str, ...]:
    return getattr(parameter.annotation, "_fields", ())


def planned(
    *,
    writes: Collection[str] = (),
    integers: Collection[str] = (),
    in_place: Collection[tuple[str, str]] = (),
    scalars: Collection[str] = (),
    unversioned: Collection[str] = (),
) -> Callable[[Planner], Planned]:
    """Turn `planner(plan, *views, /, *options)` into a function of `(*arrays, *options)`, all by position.

    The first array decides the device and the kind of the results; the others may be None. Lists and NumPy arrays
    are uploaded to that device. The planner gets aligned views in native byte order, and no input that a written
    array overlaps. It returns a view, None, or a tuple of those: each either a written operand, or the whole of an
    array that it made. Options must be hashable and of one type each, since 1, 1.0 and True are the same key.

    An array parameter whose annotation is a named tuple stands for that tuple's fields, which callers pass one by one.

    Args:
        writes: The array parameters that the kernels write.
        integers: Those that may hold integers. The planner checks their type.
        in_place: Pairs (written, read) that the kernels get right when the two are the very same elements.
        scalars: Those that take a float in place of an array. The planner can only pass it on to kernels.
        unversioned: The written ones whose version PyTorch's own layer leaves alone, so that autograd does not mind.

    Returns:
        The decorator.
    """
    return lambda planner: Planned(planner, operands.Roles(writes, integers, in_place, scalars, unversioned))
