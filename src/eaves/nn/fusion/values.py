"""The values that a forward handles while it is traced. Each reports to the trace, and refuses what it cannot."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, fx, nn

from eaves.nn.fusion.vetting import Unfusable, is_constant

if TYPE_CHECKING:
    from eaves.nn.fusion.tracing import Trace

_TENSOR_PROPERTIES = ("shape", "ndim", "dtype", "device", "data", "T", "mT")  # None of them is ever None.
_IN_PLACE_OPERATORS = "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"


@dataclass(frozen=True)
class Place:
    """Where a module lies in the block, and the variable that holds it in the generated forward."""

    module: nn.Module
    path: tuple[str, ...]
    variable: str

    @property
    def name(self) -> str:
        return ".".join(self.path)


def _refuse_text(self: object, *_: Any) -> NoReturn:
    raise Unfusable("it puts a traced value into a string")


class Symbol(fx.Proxy):
    """A value known only at run time. Unlike torch.fx's own, it records `+=` as the in-place operation it is."""

    __format__ = __str__ = __repr__ = _refuse_text

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_PROPERTIES:
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        if not callable(getattr(Tensor, name, None)):
            raise Unfusable(f"it reads .{name} of a traced value")
        return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise Unfusable("it branches on a value known only at run time")

    def __hash__(self) -> NoReturn:
        raise Unfusable("it looks a traced value up in a set or dict")

    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in _IN_PLACE_OPERATORS.split():
    setattr(Symbol, f"__{_name}__", functools.partialmethod(Symbol._update, getattr(operator, _name)))


class StandIn:
    """Takes the place of an object that the trace must neither run nor change."""

    __format__ = __str__ = __repr__ = _refuse_text

    def __init__(self, read: Callable[[str], Any] | None = None, call: Callable[..., Any] | None = None) -> None:
        # The names are mangled, so that they hide none of the real object's.
        self.__read = read
        self.__call = call

    def __getattr__(self, name: str) -> Any:
        if self.__read is None:
            raise Unfusable(f"it reads .{name} of a class or function")
        return self.__read(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.__call is None:
            raise Unfusable("it calls something that is not callable")
        return self.__call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        if not is_constant(other):
            raise Unfusable("it compares modules or functions")
        return False

    def __fx_create_arg__(self, tracer: Trace) -> NoReturn:
        raise Unfusable("it passes on a module, class or function")


class ModuleStandIn(StandIn):
    """Takes the place of a module, so that tracing fires no hook and moves no statistic."""

    def __init__(self, trace: Trace, place: Place) -> None:
        super().__init__(functools.partial(trace.read, place), functools.partial(trace.call_module, place))
        self.__trace = trace
        self.__place = place

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__trace.items(self.__place))

    def __len__(self) -> int:
        return len(self.__trace.items(self.__place))

    def __getitem__(self, index: int) -> Any:
        return self.__trace.items(self.__place)[operator.index(index)]

    def __bool__(self) -> bool:
        sized = any(hasattr(type(self.__place.module), name) for name in ("__len__", "__bool__"))
        return not sized or len(self) > 0


class Globals(dict[str, Any]):
    """Takes the place of a function's globals and builtins."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read

    def __missing__(self, name: str) -> Any:
        return self.read(name)
