"""A planner, or a composed operation with an outline, as an operator in `torch.ops.eaves`, which tracers can see."""

from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from eaves.runtime.arrays.tensor import NUMPY_TYPES, TORCH_TYPES
from eaves.runtime.operation import Operation
from eaves.runtime.plan import Scalar
from eaves.runtime.program import Planned
from eaves.runtime.pytorch.call_cache import CallCache
from eaves.runtime.pytorch.fast_path import FastPath, planner_options
from eaves.runtime.pytorch.gradient import Recorder
from eaves.runtime.pytorch.private import modes
from eaves.runtime.pytorch.schema import Schema
from eaves.runtime.pytorch.tensors import from_bits, to_bits
from eaves.runtime.signature import Call
from eaves.runtime.view import View

LIBRARY = torch.library.Library("eaves", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


class Dispatched:
    """The operator leaves out the operands of `outs` and `updates`, since autograd cannot record one that writes."""

    def __init__(self, operation: Operation, fast_path: FastPath, recorder: Recorder | None, outline: Any) -> None:
        self._outline = outline or partial(_planned_outline, operation)
        self._operation, self._fast_path, self._cache = operation, fast_path, CallCache(operation)
        updated = operation.updates.operands if operation.updates else ()
        self.schema = Schema(operation, (*operation.outs.values(), *updated))
        self._exact_operands = tuple(
            self.schema.names.index(name) for name in operation.exact if name in self.schema.operands
        )
        self._exact_results = [position for position, name in enumerate(operation.results) if name in operation.exact]
        self._lists = [position for position, each in enumerate(self.schema.fields) if "[" in each.schema_type]

        name = LIBRARY.define(self.schema.text(operation.name, typed_results(operation)), tags=_TAGS)
        for key in ("CPU", "CUDA"):
            LIBRARY.impl(name, self._run, key)
        self.overload = getattr(torch.ops.eaves, name).default
        torch.library.register_fake(self.overload, self._fake, lib=LIBRARY)
        if recorder is not None and not operation.is_constant:
            recorder.register(self.overload, self.schema.names, self.schema.bind, LIBRARY)

    def call(self, call: Call) -> Any:
        arguments = self.schema.arguments(call)
        for position in self._exact_operands:
            arguments[position] = to_bits(arguments[position])
        if self._operation.flops is not None and not is_dynamo_compiling():
            modes.announce_flops(self.overload, partial(_count, self._operation.flops(call)))
        return self.overload(*arguments)

    def _run(self, *given: Any) -> Any:
        """A compiled model comes here at each step, so a repeated call is found without restoring its options."""
        arguments = self._with_floats(given)
        operands, values = self.schema.operands_of(arguments), arguments[len(self.schema.operands) :]
        for position in self._lists:
            if values[position] is not None:
                values[position] = tuple(values[position])
        key = tuple(values)
        run = self._cache.find(operands, key) or self._fast_path.make(
            self._cache, key, self.schema.bind(arguments), None
        )
        return self._with_bits(run(*operands))

    def _fake(self, *given: Any) -> Any:
        modes.announce_to_inductor(self.overload.name())
        return self._with_bits(self._outline(self.schema.bind(self._with_floats(given))))

    def _with_floats(self, given: tuple[Any, ...]) -> list[Any]:
        arguments = list(given)
        for position in self._exact_operands:
            arguments[position] = from_bits(arguments[position])
        return arguments

    def _with_bits(self, results: Any) -> Any:
        if not self._exact_results:
            return results
        if type(results) is not tuple:
            return to_bits(results)
        converted = list(results)
        for position in self._exact_results:
            converted[position] = to_bits(converted[position])
        return tuple(converted)


def typed_results(operation: Operation) -> list[str]:
    """A backward operation may leave out any of its results, and a forward one all but the first."""
    first, *others = operation.results
    is_optional = operation.gradient is None and others
    return [f"Tensor{'?' if is_optional else ''} {first}", *(f"Tensor? {name}" for name in others)]


def _planned_outline(operation: Operation, call: Call) -> Any:
    """The planner itself checks the call and lays out the results, on sizes that may be symbolic."""
    planner = operation.implementation
    assert isinstance(planner, Planned)
    views: list[Any] = []
    for slot, (name, tensor) in enumerate(zip(planner.names, call, strict=False)):
        if tensor is None or name in planner.roles.scalars:
            views.append(None if tensor is None else Scalar(slot))
        elif tensor.dtype in NUMPY_TYPES:
            views.append(View(slot, NUMPY_TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride()))
        else:
            raise TypeError(f"{name} cannot have dtype {tensor.dtype}")

    def empty(view: Any) -> Any:
        return view and call[0].new_empty_strided(view.shape, view.strides, dtype=TORCH_TYPES[view.dtype])

    results = planner.outline(views, planner_options(operation, call))
    return tuple(map(empty, results)) if isinstance(results, tuple) else empty(results)


def _count(flops: int, *_: Any, **__: Any) -> int:
    return flops
