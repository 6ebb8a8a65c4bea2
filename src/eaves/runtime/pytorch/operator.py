"""A declared operation on tensors. Each call takes one of three routes: the kernels, the dispatcher, or PyTorch's own
operations. Importing this module builds all that for every operation, and defines its operator in `torch.ops.eaves`.
"""

from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from eaves.runtime import checks
from eaves.runtime.operation import OPERATIONS, Operation, observers
from eaves.runtime.program import Planned
from eaves.runtime.pytorch.call_cache import CallCache
from eaves.runtime.pytorch.dispatched import LIBRARY, Dispatched, typed_results
from eaves.runtime.pytorch.fast_path import FastPath
from eaves.runtime.pytorch.gradient import Recorder
from eaves.runtime.pytorch.routing import DISPATCHER, KERNELS, has_kernels, is_recording, refuse_mixed_dtensors, route
from eaves.runtime.pytorch.schema import Schema
from eaves.runtime.pytorch.tensors import compute_type, floats, from_bits
from eaves.runtime.signature import Call, Operands, Options, replaced

OPERATORS: dict[str, "Operator"] = {}


class Operator:
    """One operation in all its forms."""

    def __init__(self, operation: Operation) -> None:
        OPERATORS[operation.name] = operation.on_tensors = self
        self.operation, self.signature = operation, operation.signature
        self._decomposition, self._native = _resolved(operation.decomposition), _resolved(operation.native)
        self._update = operation.updates and _resolved(operation.updates.function)
        self._recorder = None if operation.gradient is None else Recorder(operation, OPERATORS)
        self._cache, self._fast_path = CallCache(operation), FastPath(operation, self._without_kernels)
        self._call_type, self._outs = self.signature.call_type, tuple(operation.outs.items())
        self._exact_operands = tuple(name for name in operation.exact if name in self.signature.operands)

        self.dispatched: Dispatched | None = None
        has_outline = isinstance(operation.implementation, Planned) or operation.outline is not None
        self._has_own_operator = operation.base is None and has_outline
        if operation.base is not None:
            self.dispatched = OPERATORS[operation.base.name].dispatched
        elif self._has_own_operator:
            self.dispatched = Dispatched(operation, self._fast_path, self._recorder, _resolved(operation.outline))
        if self._recorder is not None and operation.is_traceable and not self._has_own_operator:
            self._define_composite()

    def call(self, operands: Operands, options: Options) -> Any:
        run = self._cache.find(operands, options)
        if run is not None:
            return run(*operands)

        operation, operands = self.operation, self.as_tensors(operands)
        if operation.is_constant:
            operands = tuple([each.detach() if isinstance(each, Tensor) else each for each in operands])
        call, records, way = self._call_type(*operands, *options), is_recording(operands), route(*operands)
        has_outs = getattr(call, "out_scale", 1) != 1
        for _, name in self._outs:
            has_outs = has_outs or getattr(call, name) is not None
        if records:
            self._refuse_gradients(call, has_outs)
        if way == KERNELS and (self._recorder is not None or not records):
            return self._launch(self._with_floats(call), records)
        refuse_mixed_dtensors(self.signature.operands, operands)
        if has_outs:
            return self._write_afterwards(call)
        is_traced = way == DISPATCHER and operation.is_traceable and (self._recorder is not None or not records)
        if not is_traced and self._decomposition is not None:
            return self._with_alias(call, self._decomposed(call))
        # A checkpoint stops recomputing at its last saved tensor, so an update must come before anything is saved.
        updates_first = self._update is not None and not is_dynamo_compiling()
        if records and self._recorder is not None and (updates_first or not self._has_own_operator):
            return self._record_traced(call, self._recorder)
        return self._with_alias(call, self._traced(_saving(call) if records else call))

    def as_tensors(self, operands: Operands) -> Operands:
        """The operands, with those that hold floats checked, and made from lists or NumPy arrays."""
        roles, converted = self.operation.implementation.roles, []
        for name, each in zip(self.signature.operands, operands, strict=True):
            is_foreign_out = name in roles.writes and not isinstance(each, Tensor)
            is_as_given = name in roles.integers or name in roles.scalars or name in self._exact_operands
            converted.append(each if is_as_given or is_foreign_out else floats(name, each, operands[0]))
        return tuple(converted)

    def _refuse_gradients(self, call: Call, has_outs: bool) -> None:
        if has_outs:
            raise ValueError(
                "out and out_scale cannot be used while autograd is recording: leave them out, or use torch.no_grad()"
            )
        for name in self.operation.constants:
            if is_recording((getattr(call, name),)):
                raise ValueError(f"{name} must not require a gradient, since it gets none: pass {name}.detach()")

    # The kernels.

    def _launch(self, call: Call, records: bool) -> Any:
        count = len(self.signature.operands)
        operands, options = call[:count], call[count:]
        run = self._cache.find(operands, options)
        if run is None:
            run = self._fast_path.make(self._cache, options, call, self._recorder if records else None)
        return run(*operands)

    def _without_kernels(self, call: Call) -> Any:
        return self._detached(self._decomposed(call))

    # Tracers and dispatch modes.

    def _traced(self, call: Call) -> Any:
        """The results, by way of operators."""
        if self.dispatched is None:
            return self.operation.implementation(*tuple(call))
        results = self.dispatched.call(call if self._update is None else _saving(call))
        if self._update is not None:
            self._update(call, results)
        return results

    def _record_traced(self, call: Call, recorder: Recorder) -> Any:
        """Record an operation as a whole, and not through the gradient of an operator of its own."""
        if is_dynamo_compiling():
            return self._composite(*self._composite_schema.arguments(call))
        count = len(self.signature.operands)
        return recorder.record(lambda *_: self._detached(self._traced(_saving(call))), call)(*call[:count])

    def _define_composite(self) -> None:
        """Dynamo sees one operator, and the tracer after it sees what is inside: our autograd function as it is.

        Traced by Dynamo, that function would get zeros as the gradient of a result that is not used.
        """
        operation, count = self.operation, len(self.signature.operands)
        schema = self._composite_schema = Schema(operation, operation.outs.values())

        def run(*arguments: Any) -> Any:
            call = schema.bind(arguments)
            return self.call(call[:count], call[count:])

        results = ["Tensor y", "Tensor alias"] if operation.alias_of else typed_results(operation)
        name = LIBRARY.define(schema.text(operation.name, results), tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, run, "CompositeImplicitAutograd")
        self._composite = getattr(torch.ops.eaves, name).default

    # PyTorch's own operations.

    def _decomposed(self, call: Call) -> Any:
        call = self._with_floats(call)
        may_be_native = self._native is not None and not getattr(call, "saves", False)
        if (
            may_be_native
            and not has_kernels(getattr(call, self.signature.operands[0]))
            and (results := self._native(call)) is not None
        ):
            return results
        results = self._decomposition(call)
        if self._update is not None:
            self._update(call, results)
        return results

    def _write_afterwards(self, call: Call) -> Any:
        """Serve `out` and its factors where the kernels cannot write it."""
        operation, first = self.operation, self.signature.operands[0]
        x, out_scale, accumulate = getattr(call, first), getattr(call, "out_scale", 1), getattr(call, "accumulate", 0)
        outs = {result: getattr(call, name) for result, name in self._outs}
        out = outs[operation.results[0]]
        changes: dict[str, Any] = {"out_scale": 1.0, "accumulate": 0.0, **{name: None for _, name in self._outs}}
        checks.shape("out", out, x.shape)
        dtype = getattr(call, "dtype", None) or (x if out is None else out).dtype
        if "dtype" in self.signature.options:
            checks.dtype("out", out, dtype)
            # The result keeps the compute type until it has been blended.
            changes["dtype"] = dtype if out_scale == 1 and accumulate == 0 else compute_type(dtype)
        elif operation.converts_outs:
            changes[first] = x.to(torch.promote_types(x.dtype, dtype))
        else:
            checks.dtype("out", out, x.dtype)
        count, plain = len(self.signature.operands), tuple(replaced(call, **changes))
        made = self.call(plain[:count], plain[count:])

        results = []
        for name, result in zip(operation.results, made if len(operation.results) > 1 else [made], strict=True):
            if name in outs and result is not None:
                result = result if out_scale == 1 else (out_scale * result)
                result = result.to(dtype) if out_scale != 1 and out is None else _blend(result, outs[name], accumulate)
            results.append(result)
        return tuple(results) if len(results) > 1 else results[0]

    # What the routes share.

    def _with_floats(self, call: Call) -> Call:
        if not self._exact_operands:
            return call
        return replaced(call, **{name: from_bits(getattr(call, name)) for name in self._exact_operands})

    def _with_alias(self, call: Call, results: Any) -> Any:
        """Outside the autograd function, a tensor serves as its own alias."""
        name = self.operation.alias_of
        if name is None:
            return results
        return results[0], results[0] if name == self.operation.results[0] else getattr(call, name)

    def _detached(self, results: Any) -> Any:
        """A view that an autograd function returns may not be changed in place, and `detach` hides that it is one."""
        first, *others = results if type(results) is tuple else (results,)
        if first is None or torch.is_grad_enabled():
            return results
        return (first.detach(), *others) if type(results) is tuple else first.detach()


def _resolved(function: Any) -> Any:
    return resolve_name(function) if isinstance(function, str) else function


def _saving(call: Call) -> Call:
    return replaced(call, saves=True)


def _blend(result: Tensor, out: Any, accumulate: float) -> Tensor:
    if out is None:
        return result
    if not isinstance(out, Tensor):
        raise TypeError(f"out is written to, so it must be a tensor, not a {type(out).__name__}")
    checks.shape("out", out, result.shape)
    return out.copy_(result if accumulate == 0 else result + accumulate * out.to(result.dtype))


for _declared in list(OPERATIONS.values()):
    Operator(_declared)
observers.append(Operator)
