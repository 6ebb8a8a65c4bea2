"""Calls whose sizes keep changing, as in detection and speech. Planning each would cost ten times the call.

After a few sizes, the planner also runs on symbols: see symbolic.py. Its trace computes the launches of every size that
takes the same branches, so results have the bits that planning would have given them.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from torch import Tensor

from eaves.runtime.pytorch.private import storage
from eaves.runtime.signature import Operands, Run
from eaves.runtime.symbolic import SizeTrace, Symbol
from eaves.runtime.view import Shape

_STATIC_SIZES = 8
"""A network has fewer than this for one size of parameter, and their own fast paths cost less than a trace."""
_FREE_TRACES, _MOST_TRACES = 16, 128
_PLANS_PER_TRACE = 4
"""About what a trace costs. After the free ones, the others must have saved that many plans for each."""

Layout = tuple[int, ...]
"""The shape and then the strides of each tensor."""


class SymbolicTensor(Tensor):
    """An alias of a tensor, whose sizes may be symbols."""

    sizes: Shape
    strides: Shape

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.sizes

    def stride(self) -> Any:  # type: ignore[override]
        return self.strides

    def numel(self) -> int:
        return prod(self.sizes)


@dataclass
class _Branch:
    traced: Callable[..., Run | int]
    guards: list[str]
    exits: dict[int, "_Branch"] = field(default_factory=dict)
    """For each guard that has failed, the trace of the call that first failed it."""


class Family:
    """The calls that have the same options and the same size of `parameter`. Their traces make a decision tree."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, list[Layout]] = {}
        self._root = _Branch(lambda *_: 0, [])  # Every call fails it, so the first trace is an exit like any other.
        self._traces = self._served = 0

    def find(self, tensors: Operands) -> Run | None:
        branch = self._root.exits.get(0)
        while branch is not None:
            outcome = branch.traced(*tensors)
            if not isinstance(outcome, int):
                self._served += 1
                return outcome
            branch = branch.exits.get(outcome)
        return None

    def add(self, tensors: Operands, specialize: Callable[[Operands], Run | None]) -> None:
        """Note a call that was planned, and trace it if sizes keep changing. `specialize` makes its fast path."""
        given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        kind = tuple((each.dtype, each.ndim) if isinstance(each, Tensor) else None for each in tensors)
        earlier = self._layouts.setdefault(kind, [])
        layout = tuple(number for tensor in given for number in (*tensor.shape, *tensor.stride()))
        if len(earlier) < _STATIC_SIZES:
            earlier += [layout] if layout not in earlier else []
        elif self._traces < min(_FREE_TRACES + self._served // _PLANS_PER_TRACE, _MOST_TRACES):
            self._traces += 1
            trace = SizeTrace(names := [f"tensor{position}" for position in range(len(tensors))])
            run = specialize(_with_symbols(trace, dict(zip(names, tensors, strict=True)), [*earlier, layout]))
            if run is not None:
                self._insert(trace, run, tensors)

    def _insert(self, trace: SizeTrace, run: Run, tensors: Operands) -> None:
        branch, passed = self._root, set[str]()
        while isinstance(failed := branch.traced(*tensors), int):
            passed.update(branch.guards[:failed])
            if failed not in branch.exits:
                branch.exits[failed] = _Branch(trace.compile(run, passed), trace.guards)
                return
            branch = branch.exits[failed]


def _with_symbols(trace: SizeTrace, operands: dict[str, Any], layouts: Sequence[Layout]) -> Operands:
    """The operands, with a symbol for each size or stride that has changed. Those that changed alike share one."""
    tensors = {name: each for name, each in operands.items() if isinstance(each, Tensor)}
    histories = iter(zip(*layouts, strict=True))
    shapes_and_strides = [[[next(histories) for _ in range(each.ndim)] for _ in range(2)] for each in tensors.values()]
    static = [[[_if_constant(history) for history in part] for part in parts] for parts in shapes_and_strides]
    absent = "".join(f"{name} is None and " for name, each in operands.items() if each is None)
    guard = storage.tensor_guard(list(tensors.values()), *map(list, zip(*static, strict=True)))
    trace.guard(True, f"{absent}{{}}({', '.join(tensors)})", guard)

    symbols: dict[Layout, Symbol] = {}

    def numbers(expression: str, histories: Sequence[Layout]) -> tuple[Any, ...]:
        whole, found = trace.symbol(None, expression), []
        for axis, history in enumerate(histories):
            number: Any = _if_constant(history)
            if number is None:
                read = trace.symbol(history[-1], f"{{}}[{axis}]", whole)
                number = symbols.setdefault(history, read)
                if number is not read:
                    trace.guard(True, "{} == {}", number, read)
            found.append(number)
        return tuple(found)

    aliases = {}
    for (name, tensor), (shape, strides) in zip(tensors.items(), shapes_and_strides, strict=True):
        alias = aliases[name] = tensor.as_subclass(SymbolicTensor)
        alias.sizes, alias.strides = numbers(f"{name}.shape", shape), numbers(f"{name}.stride()", strides)
    return tuple((operands | aliases).values())


def _if_constant(history: Layout) -> int | None:
    return history[0] if len(set(history)) == 1 else None
