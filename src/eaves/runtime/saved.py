"""What `return_saved=True` hands to a backward function. It holds what the declared gradient reads."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Self

from eaves.runtime import any_array, checks, dtypes
from eaves.runtime.arrays import as_array, check_kind_of_forward, is_tensor
from eaves.runtime.copy import copy_of
from eaves.runtime.operation import OPERATIONS, Operation
from eaves.runtime.plan import Plan
from eaves.runtime.program import planned
from eaves.runtime.signature import Call, Operands, Options, replaced
from eaves.runtime.view import Shape, View

VERSION = 1
"""The version of the pickled state. A change to it, or to the names of a backward operation's operands or options,
needs a new version here and a migration in `eaves.stored`."""


@dataclass(eq=False, repr=False)
class Saved:
    """All that backward needs beside forward's first operand and the gradients of its results."""

    _operation: str
    """The name of the backward operation."""
    _operands: dict[str, Any]
    _options: Options
    _shape: Shape
    """The shape of forward's first operand."""
    _given: tuple[str, ...]
    """The names of the arrays that forward was given."""
    _versions: dict[str, int]
    """For each operand that is the caller's own tensor and no copy, the version that it had in forward."""

    @classmethod
    def forward(cls, operation: Operation, operands: Operands, options: Options) -> tuple[Any, Self]:
        """Run an operation whose options ask for what backward needs. Returns its results, and what is saved."""
        call = operation.signature.call_type(*_as_arrays(operation, operands), *options)
        names, roles = operation.signature.operands, operation.implementation.roles
        given = tuple([name for name in operation.signature.arrays if getattr(call, name) is not None])
        assert operation.gradient is not None
        backward = operation.gradient(call, frozenset(given))
        first, *others = backward.operation.implementation.names
        sources = {name: backward.reads.get(name, name) for name in others}
        sources = {name: source for name, source in sources.items() if source not in operation.outs.values()}
        saved = cls(backward.operation.name, {}, backward.options, tuple(getattr(call, first).shape), given, {})

        # An operand that may share its memory with `out` must be kept before forward runs.
        exposed = [read for _, read in roles.in_place]
        has_out = any([name in given for name in operation.outs.values()])  # noqa: C419 (The compiler needs a list.)
        for name, source in sources.items():
            if source in given and source in exposed:
                saved._keep(name, getattr(call, source), must_copy=has_out)
        results = operation.call(tuple(call)[: len(names)], options)
        for name, source in sources.items():
            if source in operation.results:
                result = results[operation.results.index(source)]
                saved._operands[name] = _from_bits(result) if source in operation.exact else result
            elif source in operation.signature.scalars:
                saved._operands[name] = getattr(call, source)
            elif source in given and source not in exposed:
                saved._keep(name, getattr(call, source), must_copy=has_out or source in roles.integers)
        return results, saved

    def _keep(self, name: str, array: Any, *, must_copy: bool) -> None:
        """The caller may reuse the array's memory, so backward must get a copy or notice the change."""
        version = None if must_copy else _version_of(array)
        if version is None:
            self._operands[name] = array.clone() if is_tensor(array) else _copy(array)
        else:
            self._operands[name], self._versions[name] = array, version

    def _call(self, **operands: Any) -> Call:
        """The call of the backward operation, with these operands beside the saved ones."""
        signature, values = OPERATIONS[self._operation].signature, {**self._operands, **operands}
        return signature.call_type(*[values.get(name) for name in signature.operands], *self._options)

    def _backward(self, x: Any, **arguments: Any) -> Any:
        """Run backward on forward's first operand. The arguments are further operands, or replace saved options."""
        operation = OPERATIONS[self._operation]
        check_kind_of_forward(x, self._operands[operation.exact[0]])
        checks.shape("x", x := as_array("x", x), self._shape)
        self._check_versions()
        is_recording = any_array.is_recording([x, *arguments.values()])
        detached = {} if is_recording else {name: self._operands[name].detach() for name in self._versions}
        call, count = replaced(self._call(x=x, **detached), **arguments), len(operation.signature.operands)
        return operation.call(tuple(call)[:count], tuple(call)[count:])

    def _check_versions(self) -> None:
        for name, version in self._versions.items():
            if _version_of(self._operands[name]) not in (None, version):
                raise ValueError(f"{name} has been changed in place since forward, but backward needs its old values")

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_versions()
        call, fields = self._call(), OPERATIONS[self._operation].signature.fields
        values = {each.name: each.read(call) for each in fields}
        for each in fields:
            if "ScalarType" in each.schema_type and values[each.name] is not None:
                values[each.name] = dtypes.float_type(each.name, values[each.name]).name
        state = {"version": VERSION, "operation": self._operation, "operands": self._operands, "options": values}
        return resolve_name("eaves.stored:load_saved"), (state | {"shape": self._shape, "given": self._given},)

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """The reverse of `__reduce__`, for a state of this version."""
        operation, operands, values = OPERATIONS[state["operation"]], state["operands"], dict(state["options"])
        for each in operation.signature.fields:
            if "ScalarType" in each.schema_type:
                values[each.name] = any_array.float_type(each.name, values[each.name], operands[operation.exact[0]])
        options = operation.signature.restored_options(values)
        return cls(operation.name, dict(operands), options, tuple(state["shape"]), tuple(state["given"]), {})


def _as_arrays(operation: Operation, operands: Operands) -> Operands:
    """The operands, with an array in place of each list that the operation only reads."""
    if is_tensor(operands[0]):
        import eaves.runtime.pytorch.operator as operators

        return operators.OPERATORS[operation.name].as_tensors(operands)
    roles = operation.implementation.roles
    return tuple(
        each
        if each is None or name in roles.scalars or name in roles.writes
        else as_array(name, each, keep_integers=name in roles.integers)
        for name, each in zip(operation.signature.operands, operands, strict=True)
    )


def _version_of(array: Any) -> int | None:
    if not is_tensor(array):
        return None
    import eaves.runtime.pytorch.private.storage as storage

    return storage.version_of(array)


def _from_bits(array: Any) -> Any:
    if not is_tensor(array):
        return array
    import eaves.runtime.pytorch.tensors as tensors

    return tensors.from_bits(array)


@planned(integers=["array"])
def _copy(plan: Plan, array: View, /) -> View:
    return copy_of(plan, array)
