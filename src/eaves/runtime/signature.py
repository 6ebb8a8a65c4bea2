"""The operands and options of an operation, read from the parameters of the function that implements it."""

import inspect
import typing
from collections import namedtuple
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple

from eaves.runtime.dtypes import DType

Operands = tuple[Any, ...]
"""A call's arrays and scalars. The first is an array, and any other array may be None."""

Options = tuple[Any, ...]
"""A call's other arguments. They are hashable, and options that compare equal mean the same."""

Call = Any
"""The operands and then the options, as one named tuple."""

Run = Callable[..., Any]
"""A function of a call's operands."""

Sizes = Annotated[tuple[int, ...], "sizes"]
"""The type of an option that holds sizes. `torch.compile` keeps those symbolic, and fixes all other integers."""

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    DType: "ScalarType",
    Sizes: "SymInt[]",
    tuple[int, ...]: "int[]",
    tuple[int, int]: "int[]",
}


class Field(NamedTuple):
    """One plain value of a call's options, such as `options.activation.slope`."""

    name: str
    path: tuple[str, ...]
    """The attributes that lead from the call to the value."""
    schema_type: str
    """The type in PyTorch's notation."""
    is_presence: bool = False
    """Whether the value only says that the optional record at `path` is given."""

    def read(self, call: Call) -> Any:
        value = call
        for attribute in self.path:
            value = None if value is None else getattr(value, attribute)
        return value is not None if self.is_presence else value


class Signature:
    """The positional-only parameters of `function` are the operands, and the later ones are the options.

    An option is a plain value or a *record*: a class with annotated `_fields` and a `_make`, as a named tuple has.
    Records are taken apart into `fields` for PyTorch's dispatcher and for pickles.
    """

    def __init__(self, function: Callable[..., Any], operands: Sequence[str], scalars: Collection[str]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self.options = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        self.operands = tuple(operands)
        self.scalars = tuple(name for name in operands if name in scalars)
        self.arrays = tuple(name for name in operands if name not in scalars)

    @cached_property
    def call_type(self) -> Any:
        return namedtuple("Call", self.operands + self.options)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        hints = _hints(self._function)
        return tuple(field for name in self.options for field in _fields((name,), hints[name], False))

    def restored_options(self, values: Mapping[str, Any]) -> Options:
        """The options whose `fields` have these values."""
        hints = _hints(self._function)
        return tuple(_restored((name,), hints[name], values) for name in self.options)


def _hints(owner: Any) -> dict[str, Any]:
    return typing.get_type_hints(owner, include_extras=True)


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """The type, and whether None may stand for it."""
    if typing.get_origin(annotation) not in (UnionType, typing.Union):
        return annotation, False
    (kind,) = set(typing.get_args(annotation)) - {NoneType}
    return kind, True


def _name(path: tuple[str, ...]) -> str:
    return "_".join(path).removeprefix("options_")


def _fields(path: tuple[str, ...], annotation: Any, may_be_absent: bool) -> Iterator[Field]:
    kind, is_optional = _without_none(annotation)
    if not hasattr(kind, "_fields"):
        yield Field(_name(path), path, _SCHEMA_TYPES[kind] + "?" * (is_optional or may_be_absent))
        return
    if is_optional:
        yield Field(_name(path), path, "bool", is_presence=True)
    hints = _hints(kind)
    for name in kind._fields:
        yield from _fields((*path, name), hints[name], is_optional or may_be_absent)


def _restored(path: tuple[str, ...], annotation: Any, values: Mapping[str, Any]) -> Any:
    kind, is_optional = _without_none(annotation)
    if not hasattr(kind, "_fields"):
        value = values[_name(path)]
        return tuple(value) if isinstance(value, list) else value
    if is_optional and not values[_name(path)]:
        return None
    hints = _hints(kind)
    return kind._make([_restored((*path, name), hints[name], values) for name in kind._fields])


def fields_of(call: Call, record: Any) -> Any:
    """The named tuple of type `record` that holds the call's arguments of the same names."""
    return record(*[getattr(call, name) for name in record._fields])


def replaced(record: Any, **changes: Any) -> Any:
    """A named tuple's `_replace`, in a form that the compiler of PyTorch 2.8 can trace."""
    kind = type(record)
    return kind(*[changes[name] if name in changes else getattr(record, name) for name in kind._fields])
