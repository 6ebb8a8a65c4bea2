"""Eager calls that repeat an earlier one, as nearly all in a model do, skip its checks and look-ups.

On small tensors those cost more than the launch. Python runs at half speed between the driver's calls, and slower
still on autograd's thread, so every step counts here.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any, Generic, TypeVar

import torch
from torch import is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from eaves.runtime.arrays.tensor import KIND, LOW_ADDRESS, team
from eaves.runtime.cache import remember
from eaves.runtime.explain import announce, listeners
from eaves.runtime.program import Hazards, Planned, Program
from eaves.runtime.pytorch.routing import ORDINARY
from eaves.runtime.view import ALIGNMENT

Decision = TypeVar("Decision")

_MOST_ALIKE = 16


class Memo(Generic[Decision]):
    """What was decided for calls that went straight to the kernels.

    A decision may depend on the options, on whether gradients are on, and on all but the addresses and values of the
    tensors. PyTorch's guards compare those natively, with the dispatch keys that autocast and transforms switch.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[tuple[Callable[..., bool], Decision], ...]] = {}

    def find(self, arrays: Sequence[Any], options: Hashable = None) -> Decision | None:
        x = arrays[0]
        if is_dynamo_compiling() or _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
            return None
        if type(x) in ORDINARY:
            for matches, decision in self._known.get((options, x.numel(), is_grad_enabled()), ()):
                if matches(*arrays):
                    return decision
        return None

    def add(self, arrays: Sequence[Any], options: Hashable, decision: Decision) -> None:
        """For arrays that have a `shortcut`."""
        names = [f"array{place}" for place in range(len(arrays))]
        given = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
        matches = TensorGuards(*given.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if len(given) < len(names):
            tests = [*(f"{name} is None" for name in names if name not in given), f"guard({', '.join(given)})"]
            matches = _define(f"def function({', '.join(names)}): return {' and '.join(tests)}", {"guard": matches})
        key = options, arrays[0].numel(), is_grad_enabled()
        remember(self._known, key, ((matches, decision), *self._known.get(key, ()))[:_MOST_ALIKE])


def shortcut(planner: Planned, arguments: Sequence[Any], tensors: Sequence[Any]) -> Callable[..., Any] | None:
    """`planner(*arguments)` as a function of the tensors, good for any others that a `Memo` takes to be like them.

    There is none unless the tensors are usual, do not overlap, and are all the arrays among the arguments.
    """
    count, places = len(planner.names), {id(tensor): place for place, tensor in enumerate(tensors)}
    if not _are_usual(tensors) or any(array is not None and id(array) not in places for array in arguments[:count]):
        return None
    program, arrays, addresses, hazards = planner.prepare(arguments)
    if hazards.overlaps(addresses):
        return None
    lead, slots = arrays[0], ["None" if array is None else f"tensor{places[id(array)]}" for array in arrays]
    namespace = {
        **{f"make{index}": KIND.maker(lead, view) for index, view in enumerate(program.allocations)},
        "bounds": [bound for hazard in hazards for bound in hazard[2:]],
        "lowest": LOW_ADDRESS if all(address >= LOW_ADDRESS for address in addresses if address) else 1,
        "general": planner,
        "options": arguments[count:],
        "index": lead.get_device(),
        "current_device": torch._C._cuda_getDevice if lead.is_cuda else None,
        "stream": torch._C._cuda_getCurrentRawStream if lead.is_cuda else team,
        "launch": program.launch,
        "mark_written": torch._C._increment_version,
        "listeners": listeners,
        "announce": partial(announce, program.launches),
    }
    return _define(_source(program, hazards, slots, len(tensors), lead.is_cuda), namespace)


def _are_usual(arrays: Sequence[Any]) -> bool:
    """Whether those that are given are aligned tensors, and none comes twice."""
    given = [array for array in arrays if array is not None]
    are_aligned = all(type(array) in ORDINARY and array.data_ptr() % ALIGNMENT == 0 for array in given)
    return are_aligned and len({*map(id, given)}) == len(given)


def _source(program: Program, hazards: Hazards, slots: list[str], tensors: int, is_cuda: bool) -> str:
    """`Program.run` for one program, without a loop or a call of Python's."""
    given = [slot for slot, name in enumerate(slots) if name != "None"]
    news = [f"new{index}" for index in range(len(program.allocations))]
    addresses = [f"address{slot}" if slot in given else "0" for slot in range(len(slots))]
    addresses += [f"{new}.data_ptr()" for new in news]
    obstacles = [
        f"({' | '.join(addresses[slot] for slot in given)}) % {ALIGNMENT}",
        *(f"address{slot} < lowest" for slot in given),  # Its storage may have been freed.
        *(f"bounds[{2 * n}] < address{b} - address{a} < bounds[{2 * n + 1}]" for n, (a, b, _, _) in enumerate(hazards)),
        *(["current_device() != index"] if is_cuda else []),
    ]
    results = [[*slots, *news, "None"][slot] for slot in program.results]
    lines = [
        f"def function({', '.join(f'tensor{place}' for place in range(tensors))}):",
        *(f"address{slot} = {slots[slot]}.data_ptr()" for slot in given),
        f"if {' or '.join(obstacles)}: return general({', '.join(slots)}, *options)",
        *(f"{new} = make{index}()" for index, new in enumerate(news)),
        f"launch(({', '.join(addresses)},), stream({'index' if is_cuda else ''}))",
        *([f"mark_written([{', '.join(slots[slot] for slot in program.writes)}])"] if program.writes else []),
        "if listeners: announce()",
        f"return {', '.join(results)}{',' if program.returns_tuple else ''}",
    ]
    return "\n    ".join(lines)


def _define(source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    exec(_compiled(source), namespace)
    return namespace.pop("function")


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<eaves shortcut>", "exec")
