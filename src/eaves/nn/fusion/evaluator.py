"""What rewritten code calls: see `rewrite/syntax.py`. It decides at each call, from the modules and tensors it meets.

A call becomes an operation for the window, or enters the callee's rewritten code, or is made as it was written. So a
hook, a patch, a swapped child or another branch needs no new `convert`.
"""

import operator
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from eaves.nn import internals
from eaves.nn.fusion import callees, calls, saved_inputs
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.constants import constant
from eaves.nn.fusion.graph import Value
from eaves.nn.fusion.window import Window
from eaves.nn.rewrite import entries, functions
from eaves.nn.rewrite.source import NotRewritable

_CONTAINERS = (list, tuple, dict, range)
_MODULE_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_INERT = (type(None), int, float, str, nn.Module, *_CONTAINERS)
"""Testing, comparing or indexing these computes nothing from a tensor."""
_HAVE_BUILT_IN_METHODS = (Value, Tensor, str, set, *_CONTAINERS)
_METADATA = ("shape", "ndim", "dtype", "device")
_NO_KEYWORDS: dict[str, Any] = {}


class BoundMethod:
    """A method of a tensor, a value or a container. The compiler cannot tell the type of the built-in object."""

    def __init__(self, receiver: Any, name: str) -> None:
        self.receiver, self.name = receiver, name


class Helper:
    """A global function. Unlike one that traced code has made, it is a constant to the compiler, and can be entered."""

    def __init__(self, function: Any) -> None:
        self.function = function


class Partial:
    """What stands for a layer that compiled code builds. The compiler would put a function of its own there."""

    def __init__(self, function: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.kwargs = function, kwargs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs, **self.kwargs)


def start(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What an entry does: call a function in rewritten form, under a new evaluator."""
    evaluator = Evaluator()
    if not evaluator.is_active():
        return function(*args, **kwargs)
    try:
        return evaluator.value(evaluator.enter(function, args, kwargs))
    finally:
        evaluator.flush()  # A layer that was called before an exception has still updated its statistics.


class Evaluator(Window):
    # Python's own constructs. Those that may run a user's code, or read a tensor, flush the window first.

    def read(self, value: Any) -> Any:
        if (self.pending or self.notes) and not isinstance(value, _INERT):
            self.flush()
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        if (self.pending or self.notes) and not is_plain_attribute(owner, name):
            self.flush()
        return getattr(owner, name)

    def reflect(self, function: Any, owner: Any, name: str, *default: Any) -> Any:
        """`getattr` or `hasattr`."""
        if (self.pending or self.notes) and not is_plain_attribute(owner, name):
            self.flush()
        return function(owner, name, *default)

    def method(self, owner: Any, name: str) -> Any:
        """An attribute that is about to be called."""
        if isinstance(owner, nn.Module):
            child = None if is_dynamo_compiling() else callees.plain_child(owner, name)
            if child is not None:
                return child
        elif isinstance(owner, _HAVE_BUILT_IN_METHODS):
            return BoundMethod(owner, name)
        return self.attribute(owner, name)

    def helper(self, callee: Any) -> Any:
        """A global that is about to be called."""
        return Helper(callee) if isinstance(callee, FunctionType) else callee

    def iterate(self, container: Any, view: str | None = None) -> Any:
        """The items of a container, or of one of its views such as `values`."""
        if is_standard_container(container, view):
            return container if view is None else getattr(container, view)()
        self.flush()
        return self._flushing(container if view is None else getattr(container, view)())

    def _flushing(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.flush()

    def unwrap_all(self, arguments: Any) -> Any:
        """`unwrap` for the tuple of `*args` or the dictionary of `**kwargs`."""
        if isinstance(arguments, tuple):
            return tuple([self.unwrap(each) for each in arguments])
        return {name: self.unwrap(each) for name, each in arguments.items()}

    def written(self, target: Any) -> Any:
        """An object that is about to be changed in place. Nothing is pending."""
        if saved_inputs.are_kept():
            saved_inputs.copy_before_write(target)
        return target

    def operate(self, name: str, left: Any, right: Any) -> Any:
        """A binary operator, by its name in the module `operator`."""
        if isinstance(left, (Value, Tensor)) or isinstance(right, (Value, Tensor)):
            describe = calls.OPERATORS.get(name)
            result = self.offer(describe(left, right)) if describe is not None and self.is_active() else None
            if result is not None:
                return result
        left, right = self.read(self.unwrap(left)), self.read(self.unwrap(right))
        return getattr(operator, name)(self.written(left) if name[0] == "i" else left, right)

    # Calls.

    def apply(self, callee: Any, x: Any) -> Any:
        """`call` with one argument. Nearly all calls are such, and packing arguments would slow them down."""
        if isinstance(callee, nn.Module):
            return self._call_module(callee, (x,), _NO_KEYWORDS)
        return self._call_function(callee, (x,), _NO_KEYWORDS)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, nn.Module):
            return self._call_module(callee, args, kwargs)
        return self._call_function(callee, args, kwargs)

    def _call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_active or self.is_active():
            module_class: Any = type(module)
            layer = constant(callees.layer_of, module_class)
            forward = self._only_forward(module)
            if layer is not None:
                is_plain = forward is module_class.forward and self._is_intact(layer)
                result = self._call_layer(layer, module, args, kwargs) if self.decide(module_class, is_plain) else None
                if result is not None:
                    return result
            elif self.decide(module_class, forward is not None and self._wants_method(module, forward, args, kwargs)):
                return self.enter(forward or module_class.forward, (module, *args), kwargs)
        return self.run(module, args, kwargs)

    def _call_layer(self, layer: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._offer_call(layer, (module,), args, kwargs)
        for name in layer.children if result is not None else ():
            child = None if is_dynamo_compiling() else callees.plain_child(module, name)
            child = self.reflect(getattr, module, name, None) if child is None else child
            result = result if child is None else self.apply(child, result)
        return result

    def _call_function(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(callee) is BoundMethod:
            return self._call_bound_method(callee.receiver, callee.name, args, kwargs)
        if type(callee) is Helper:
            callee = callee.function
            if self.is_active() and (self._wants_function(callee) or _gets_a_module(callee, args)):
                return self.enter(callee, args, kwargs)
        if type(callee) is Partial:
            return self._call_function(callee.function, args, {**kwargs, **callee.kwargs})
        if is_dynamo_compiling() and not args:
            for layer_class, function in calls.LAYERS_AS_FUNCTIONS:
                if callee is layer_class:
                    return Partial(function, self.unwrap_all(kwargs))
        if isinstance(callee, MethodType):
            module: Any = callee.__self__
            function = callee.__func__
            is_of_block = isinstance(module, nn.Module) and callees.SKIPPED not in module.__dict__
            is_wanted = is_of_block and self._wants_method(module, function, (), _NO_KEYWORDS)
            if (is_wanted or _gets_a_module(function, args)) and self.is_active():
                return self.enter(function, (module, *args), kwargs)
        elif isinstance(callee, (FunctionType, BuiltinFunctionType)) and self.is_active():
            known = callees.function_call(callee)
            if known is not None and self.decide(known.describe, known.originals.are_intact()):
                result = self._offer_call(known, (), args, kwargs)
                if result is not None:
                    return result
        elif (
            args and isinstance(args[0], nn.Module) and self.is_active() and _gets_a_module(type(callee).__call__, args)
        ):
            return self.enter(type(callee).__call__, (callee, *args), kwargs)
        return self.run(callee, args, kwargs)

    def _call_bound_method(self, receiver: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(receiver) is list and name == "append":  # This runs no code, so operations and notes may stay.
            return self._call_unseen(receiver.append, self.unwrap_all(args), kwargs)
        known = calls.TENSOR_METHODS.get(name) if isinstance(receiver, (Value, Tensor)) else None
        if known is not None and self.is_active() and known.originals.are_intact():
            result = self._offer_call(known, (), (receiver, *args), kwargs)
            if result is not None:
                return result
        receiver = self.value(receiver)
        method = self.attribute(self.written(receiver) if name[-1] == "_" else receiver, name)
        return self._call_unseen(method, self.unwrap_all(args), self.unwrap_all(kwargs))

    def _offer_call(self, known: Call, own: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a known call, or None if it must be made as it was written."""
        if len(args) > known.operands:
            args = (*args[: known.operands], *self.unwrap_all(args[known.operands :]))
        if kwargs:
            kwargs = {name: each if name == "input" else self.unwrap(each) for name, each in kwargs.items()}
        try:
            operation = known.describe(*own, *args, **kwargs)
        except TypeError:  # PyTorch may take arguments that Eaves does not know, or it words the error.
            return None
        return None if operation is None else self.offer(operation)

    def run(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call as it was written."""
        self.flush()
        args, kwargs = self.unwrap_all(args), self.unwrap_all(kwargs) if kwargs else kwargs
        if self._minds_writes():
            for target in callees.written_by(callee, args, kwargs):
                self.written(target)
        return self._call_unseen(callee, args, kwargs)

    # A dry run replaces the rest.

    _minds_writes = staticmethod(saved_inputs.are_kept)

    def _call_unseen(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return callee(*args, **kwargs)

    def _only_forward(self, module: nn.Module) -> Any:
        return callees.only_forward(module)

    def _is_intact(self, layer: Call) -> bool:
        return layer.originals.are_intact()

    def _wants_function(self, function: FunctionType) -> bool:
        return constant(callees.is_wanted, function)

    def _wants_method(self, module: nn.Module, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether to enter a method. A small module that gets a pending value may well be an activation."""
        if constant(callees.is_wanted, function):
            return True
        gets_pending = any(type(each) is Value and each.pending is not None for each in (*args, *kwargs.values()))
        is_small = isinstance(module, nn.Sequential) or not internals.children_of(module)
        return gets_pending and is_small and constant(callees.may_rewrite, function)

    def enter(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function in its rewritten form, if it has one."""
        target = constant(entries.target_of, function)
        if target is not None:
            function = getattr(target.owner, target.name)
        rewritten = constant(_undecorated, function)
        if rewritten is not None:
            return rewritten(*args, **kwargs, _eaves=self)
        # A decorator may set a mode or look at the arguments, so the code under it gets an evaluator of its own.
        return self.run(constant(redecorated, function), args, kwargs)


def _gets_a_module(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether Python code is handed a module, and so may call its layers, as a processor of `diffusers` does."""
    is_handed = any(isinstance(each, nn.Module) and callees.SKIPPED not in each.__dict__ for each in args)
    return is_handed and isinstance(function, FunctionType) and constant(callees.may_rewrite, function)


def _undecorated(function: Any) -> FunctionType | None:
    is_plain = type(function) is FunctionType and "__wrapped__" not in function.__dict__
    return functions.rewritten_function(function) if is_plain else None


def redecorated(function: Any) -> Any:
    try:
        return entries.redecorated(function, start) if callees.is_decorated(function) else function
    except NotRewritable:
        return function


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading an attribute runs no code of the user's, such as a property, and reads no tensor's values."""
    if isinstance(owner, nn.Module):
        found = getattr(type(owner), name, None)
        if not isinstance(found, FunctionType) and hasattr(type(found), "__get__"):
            return False
        if callees.has_usual_attributes(type(owner)):
            return True
        # A class's own `__getattr__`, as in `diffusers`, is taken to hand a child on as PyTorch's does.
        is_stored = hasattr(type(owner), name) or name in owner.__dict__ or name in internals.children_of(owner)
        return is_stored and callees.has_usual_look_up(type(owner))
    return isinstance(owner, ModuleType) or (type(owner) is Tensor and name in _METADATA)


def is_standard_container(container: Any, view: str | None) -> bool:
    """Whether iterating over a container, or over one of its views, runs no code of the user's."""
    name = view or "__iter__"
    for base in (*_MODULE_CONTAINERS, nn.Module, *_CONTAINERS):
        if isinstance(container, base):
            return getattr(type(container), name, None) is getattr(base, name, base)
    return False
