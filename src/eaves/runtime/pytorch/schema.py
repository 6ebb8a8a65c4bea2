"""An operation's arguments as PyTorch's dispatcher takes them: in one flat list of plain values."""

from collections.abc import Collection, Sequence
from typing import Any

from eaves.runtime.operation import Operation
from eaves.runtime.signature import Call, Operands


class Schema:
    """The operands but for the `absent` ones, and then the fields of the options."""

    def __init__(self, operation: Operation, absent: Collection[str]) -> None:
        self._operation, signature = operation, operation.signature
        self.operands = tuple(name for name in signature.operands if name not in absent)
        self.fields = signature.fields
        self.names = (*self.operands, *(each.name for each in self.fields))
        # An absent array is None and an absent scalar is 0, and `operands_of` appends those two.
        self._positions = [
            self.operands.index(name) if name in self.operands else -1 if name in signature.scalars else -2
            for name in signature.operands
        ]

    def text(self, name: str, results: Sequence[str]) -> str:
        """The schema in PyTorch's notation, with these typed results."""
        operands = [f"{self._operand_type(position)} {name}" for position, name in enumerate(self.operands)]
        options = [f"{each.schema_type} {each.name}" for each in self.fields]
        return f"{name}({', '.join(operands + options)}) -> ({', '.join(results)})"

    def _operand_type(self, position: int) -> str:
        name, roles = self.operands[position], self._operation.implementation.roles
        if name in roles.scalars:
            return "Scalar"
        return "Tensor" + f"(a{position}!)" * (name in roles.writes) + "?" * (position > 0)

    def arguments(self, call: Call) -> list[Any]:
        return [getattr(call, name) for name in self.operands] + [each.read(call) for each in self.fields]

    def operands_of(self, arguments: Sequence[Any]) -> Operands:
        return tuple(map((*arguments, None, 0.0).__getitem__, self._positions))

    def bind(self, arguments: Sequence[Any]) -> Call:
        """The reverse of `arguments`."""
        signature = self._operation.signature
        options = signature.restored_options(dict(zip(self.names, arguments, strict=True)))
        return signature.call_type(*self.operands_of(arguments), *options)
