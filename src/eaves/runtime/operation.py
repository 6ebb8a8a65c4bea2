"""The declaration of an operation. All its forms follow from it: see `pytorch/operator.py` for those on tensors.

Names connect the parts. The runtime gives a meaning to four options, wherever an operation has them:

- `dtype` is the type of the first result. None stands for that of `out`, or else of the first operand.
- `saves` asks for the results that only backward needs. The runtime sets it while autograd records.
- `out_scale` and `accumulate` are the factors of `out = out_scale * result + accumulate * out`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

from eaves.runtime.arrays import is_tensor
from eaves.runtime.operands import Roles
from eaves.runtime.program import Planned
from eaves.runtime.signature import Call, Operands, Options, Run, Signature

OnTensors = Callable[..., Any] | str
"""A function that needs PyTorch. As "module:function", it is imported only when the first tensor comes."""

OPERATIONS: dict[str, "Operation"] = {}
observers: list[Callable[["Operation"], Any]] = []
"""These are told of each operation that is declared from now on."""


class Backward(NamedTuple):
    """How one call is differentiated: by another operation, with these options. It serves later calls too.

    Each operand of that operation is the forward operand or result of the same name, or `d<result>`, which is that
    result's gradient. Any other operand is None. Its result `d<operand>` is the gradient of that forward operand.
    """

    operation: "Operation"
    options: Options
    reads: Mapping[str, str | None] = MappingProxyType({})
    """The operands that are found under another name. None marks one that this call neither needs nor keeps."""
    gives: Mapping[str, str] = MappingProxyType({})
    """The forward operands whose gradient has another name: that of a result of backward, or `d<result>` as it came."""
    is_collective: bool = False
    """Whether other ranks wait for backward, so that it must run with zeros even if no result was used."""
    is_final: bool = False
    """Whether backward cannot be differentiated again."""


class Updates(NamedTuple):
    """State that the kernels update as they go. An operator that autograd records may not, so it leaves that out."""

    operands: tuple[str, ...]
    """The state, and the scalars that only its update reads."""
    function: OnTensors
    """`(call, results)` makes the update after the decomposition, or after the operator with `saves` set."""


class Composed:
    """A function of tensors that calls other operations. It is called as a `Planned` is. See `composed`."""

    def __init__(self, function: Callable[..., Any], roles: Roles) -> None:
        self.function, self.roles, self.names = function, roles, list[str]()
        self._groups: list[Any] = []
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                fields = getattr(parameter.annotation, "_fields", None)
                self._groups.append(fields and parameter.annotation)
                self.names += [f"{name}_{each}" if each in self.names else each for each in fields or [name]]

    def __call__(self, *arguments: Any) -> Any:
        rest = iter(arguments)
        operands = [group(*islice(rest, len(group._fields))) if group else next(rest) for group in self._groups]
        return self.function(*operands, *rest)


def composed(
    *,
    writes: Collection[str] = (),
    integers: Collection[str] = (),
    in_place: Collection[tuple[str, str]] = (),
    scalars: Collection[str] = (),
) -> Callable[[Callable[..., Any]], Composed]:
    """As `planned`, for `function(*tensors, /, *options)`.

    Where two named tuples of tensors have a field in common, the later one gets its parameter's name as a prefix.
    A scalar may be any object that changes between calls, unless the operation `is_traceable`.
    """
    return lambda function: Composed(function, Roles(writes, integers, in_place, scalars))


@dataclass(eq=False)
class Operation:
    """One function of arrays. Its operands and options are the parameters of its implementation."""

    name: str
    implementation: Planned | Composed
    """A planner also gives the fake results, and becomes the operator `torch.ops.eaves.<name>`."""
    results: tuple[str, ...]
    """The names of what the implementation returns. A single result comes bare, and several as a tuple."""
    _: KW_ONLY
    decomposition: OnTensors | None = None
    """From a call to the same results in differentiable operations. It serves export, `torch.func`, tensor
    subclasses, other devices, and autograd where there is no `gradient`. Every planner needs one."""
    native: OnTensors | None = None
    """As the decomposition, but by PyTorch's own layer, for a device without kernels. It returns None if it cannot."""
    outline: OnTensors | None = None
    """From a call to empty tensors like its results. With it, a composed operation becomes one operator as a planner
    does, so that tracers do not unroll its loops over sizes."""
    gradient: Callable[[Call, frozenset[str]], Backward] | None = None
    """From a call, and the names of the operands that want a gradient."""
    constants: tuple[str, ...] = ()
    """The operands that get no gradient. One that asks for it is refused."""
    is_constant: bool = False
    """Whether no result has a gradient, so that autograd never records the operation."""
    is_traceable: bool = True
    """Whether tracers can follow a composed operation. If not, they get its decomposition."""
    second_order: tuple[str, ...] = ()
    """Further operands, after the implementation's own, which only the decomposition reads."""
    exact: tuple[str, ...] = ()
    """Small results or operands that `saved_tensors_hooks` must not round. Autograd holds them out of the hooks'
    reach. A compiled graph cannot, so an operator takes and returns their bits as integers: see `from_bits`."""
    alias_of: str | None = None
    """An operand or a result. The operation then returns its first result and an *alias*: a second tensor with this
    one's memory, for a second consumer. The gradient of the alias reaches backward apart, as `dalias`."""
    outs: Mapping[str, str] = field(default_factory=dict)
    """For each result that the caller may provide an array for, the operand that takes that array."""
    converts_outs: bool = False
    """Whether those arrays may have any float type, though the operation has no `dtype`."""
    updates: Updates | None = None
    checked: Callable[[Call], Call] | None = None
    """Checks the values of tensors that lie on the host, before each launch. It may replace them with copies."""
    checks_results: Callable[[Run, Call], Run] | None = None
    """Wraps the launch of tensors like the call's in a check of what it returns, as a `symbolic.partial`."""
    lacks_kernels: Callable[[Call], bool] | None = None
    """Whether tensors with this device and layout must take the decomposition."""
    parameter: str | None = None
    """An operand whose size tells a network's layers apart, so that their shapes are not taken for changing ones."""
    flops: Callable[[Call], int] | None = None
    """What PyTorch's `FlopCounterMode` counts for the same layer, if it counts any."""
    base: "Operation | None" = None
    """The operation of which this one is a `variant`."""

    def __post_init__(self) -> None:
        implementation = self.implementation
        function = implementation.planner if isinstance(implementation, Planned) else implementation.function
        self.signature = Signature(function, [*implementation.names, *self.second_order], implementation.roles.scalars)
        self.on_tensors: Any = self
        """Its `call` takes only tensors, and is cheaper than ours once PyTorch's front end has put itself here."""
        OPERATIONS[self.name] = self
        for observer in observers:
            observer(self)

    def variant(self, name: str, **changes: Any) -> "Operation":
        """The same computation and operator, with another gradient or an alias."""
        return replace(self, name=name, base=self, **changes)

    def call(self, operands: Operands, options: Options) -> Any:
        """Run the operation on any kind of array. A type among the options is PyTorch's for tensors, else NumPy's."""
        if is_tensor(operands[0]):
            import eaves.runtime.pytorch.operator as operators

            return operators.OPERATORS[self.name].call(operands, options)
        return self.implementation(*operands[: len(self.implementation.names)], *options)
