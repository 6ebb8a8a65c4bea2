"""The names of a function's arguments and results, read from a schema in PyTorch's notation."""

import re
from collections import namedtuple
from collections.abc import Callable
from typing import Any

Tensors = tuple[Any, ...]
"""A function's tensors and then its scalars, in the order of its schema. All tensors but the first may be None."""

Options = tuple[Any, ...]
"""Its other arguments. They are hashable, so a list of the schema comes as a tuple."""

Call = Any
"""All of its arguments, as a named tuple with the schema's names."""

Run = Callable[..., Any]
"""A function of a call's tensors."""


class Signature:
    """For example `softmax(Tensor x, int[]? axes) -> (Tensor y)`: the tensors come first, and results have names.

    Any `Scalar` follows the tensors. It is a float that may change between calls at no cost, as their values do.
    """

    def __init__(self, schema: str) -> None:
        parts = re.fullmatch(r"(\w+)\((.*)\) -> \((.*)\)", schema)
        assert parts, schema
        self.name, arguments, results = parts.groups()
        self.tensors = tuple(re.findall(r"Tensor\S* (\w+)", arguments))
        self.scalars = tuple(re.findall(r"Scalar (\w+)", arguments))
        self.operands = self.tensors + self.scalars
        self.results = tuple(re.findall(r"Tensor\S* (\w+)", results))
        self.call_type: Any = namedtuple("Call", [each.split()[-1] for each in arguments.split(",")])  # type: ignore[misc]

    def bind(self, arguments: tuple[Any, ...]) -> Call:
        """The arguments that PyTorch's dispatcher hands on, in which sequences have become lists."""
        return self.call_type(*[tuple(each) if isinstance(each, list) else each for each in arguments])


def fields_of(call: Call, record: Any) -> Any:
    """The named tuple of type `record` that holds the call's arguments of the same names."""
    return record(*[getattr(call, name) for name in record._fields])


def replaced(record: Any, **changes: Any) -> Any:
    """A named tuple's `_replace`, in a form that the compiler of PyTorch 2.8 can trace."""
    kind = type(record)
    return kind(*[changes[name] if name in changes else getattr(record, name) for name in kind._fields])
