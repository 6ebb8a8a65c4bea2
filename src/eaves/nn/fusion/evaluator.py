"""What rewritten code calls for a call: see `rewrite/syntax.py`. It decides from the modules and tensors that it meets.

A call becomes an operation for the window, or enters the callee's rewritten code, or is made as it was written. So a
hook, a patch, a swapped child or another branch needs no new `convert`. A model comes here for every call of every
step, so the common paths pass through as few Python functions as they can.
"""

from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from eaves.nn import internals
from eaves.nn.fusion import callees, calls, context, layer_drop, transformers
from eaves.nn.fusion.callees import SKIPPED
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.constants import constant
from eaves.nn.fusion.constructs import BoundMethod, Constructs, Helper
from eaves.nn.fusion.graph import MAY_DEFER, Operation, Value, is_deferred
from eaves.nn.fusion.routes import route_of
from eaves.nn.internals import is_bare
from eaves.nn.rewrite import entries, functions
from eaves.nn.rewrite.source import NotRewritable

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_READERS = frozenset({"view", "reshape", "transpose", "permute", "unsqueeze", "chunk", "size"})
"""These methods of a tensor write nothing. The class `Tensor` inherits them, so it holds one only after a patch."""


def start(function: Any, args: Arguments, kwargs: Keywords) -> Any:
    """What an entry does: call a function in rewritten form, under a new evaluator."""
    if is_dynamo_compiling() and context.is_under_original_code():
        if not ReplayEvaluator.is_needed(function, args):
            return function(*args, **kwargs)
        return _evaluate(ReplayEvaluator(), function, args, kwargs)
    is_of_transformer = len(args) > 0 and hasattr(type(args[0]), transformers.NEEDS_LARGE_INPUT)
    if is_of_transformer and transformers.is_better_left_alone(args[1:], kwargs):
        return function(*args, **kwargs)
    if kwargs and transformers.is_small_step_of_generate(args, kwargs):
        return entries.call_without_entries(function, args, kwargs)
    if is_dynamo_compiling():
        evaluator: Evaluator = CompiledEvaluator()
    elif internals.compiler_callback():
        # The compiler has met a graph break in the rewritten code. It copes with one far better in the original.
        return function(*args, **kwargs)
    else:
        evaluator = Evaluator()
        evaluator.in_transformer = is_of_transformer
    return _evaluate(evaluator, function, args, kwargs) if evaluator.is_active() else function(*args, **kwargs)


def _evaluate(evaluator: "Evaluator", function: Any, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return evaluator.value(evaluator.enter(function, args, kwargs))
    finally:
        evaluator.flush()  # A layer that was called before an exception has still updated its statistics.


def redecorated(function: Any) -> Any:
    """A decorated function with an entry under copies of its decorators, or else the function as it is."""
    try:
        return entries.redecorated(function, start) if callees.is_decorated(function) else function
    except NotRewritable:
        return function


class Evaluator(Constructs):
    # The compiler and the dry run replace these look-ups.
    _layer_of = staticmethod(calls.LAYERS.get)
    _adapted_layer_of = staticmethod(callees.layer_of)
    _function_call = staticmethod(callees.function_call)
    _only_forward = staticmethod(internals.only_forward)
    _is_wanted = staticmethod(callees.is_wanted)
    _may_rewrite = staticmethod(callees.may_rewrite)
    _target_of = staticmethod(entries.target_of)
    _rewritten = staticmethod(functions.rewritten_function)
    _redecorated = staticmethod(redecorated)
    _is_better_left_alone = staticmethod(transformers.is_better_left_alone)
    _ignores_patches = False

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        route: Any = self.routes.get(type(callee))
        if route is None:
            if not isinstance(callee, nn.Module):
                return self._call_function(callee, args, kwargs)
            # Under a checkpoint there are no routes, because each call's decision must be noted.
            if (self._is_active or self.is_active()) and self._decisions is None:
                route = self.routes[type(callee)] = route_of(type(callee))
        if not (route and is_bare(callee, SKIPPED)):
            return self._call_module(callee, args, kwargs)
        if type(route) is FunctionType:
            return route(callee, *args, **kwargs, _eaves=self)
        if kwargs:
            return self._call_module(callee, args, kwargs)
        try:
            (x,) = args
            result = route.describe(callee, x)
        except (TypeError, ValueError):  # PyTorch may take other arguments, or it words the error.
            return self._call_module(callee, args, kwargs)
        if isinstance(result, Operation):
            result = self.offer(result)
        if result is not None:
            return self._call_children(callee, route.children, result) if route.children else result
        if not route.is_of_pytorch:
            return self.run(callee, args, kwargs)
        self.run_pending()
        x = self.unwrap(x)
        return callee.forward(self.written(x) if callee.__dict__.get("inplace") else x)

    def _call_module(self, callee: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        """A call that has no route. This looks at the module itself, and at its arguments."""
        if not (self._is_active or self.is_active()):
            return self.run(callee, args, kwargs)
        module_class: Any = type(callee)
        layer, forward = self._layer_of(module_class), self._only_forward(callee, SKIPPED)
        if layer is None:
            is_entered = forward is not None and (
                self._is_wanted(forward) or self._is_small(callee, forward, args, kwargs)
            )
            if is_entered if self._decisions is None else self._decisions.settle(module_class, is_entered):
                if hasattr(module_class, transformers.NEEDS_LARGE_INPUT):
                    if self._is_better_left_alone(args, kwargs):
                        return self.run(callee, args, kwargs)
                    self.in_transformer = True
                return self.enter(forward or module_class.forward, (callee, *args), kwargs)
            layer = self._adapted_layer_of(module_class)
            if layer is None:
                return self.run(callee, args, kwargs)
        is_plain = forward is module_class.forward and (self._ignores_patches or layer.originals.are_intact())
        if is_plain if self._decisions is None else self._decisions.settle(layer.describe, is_plain):
            result = self._offer_call(layer, (callee,), args, kwargs)
            if result is not None:
                return self._call_children(callee, layer.children, result) if layer.children else result
        return self.run(callee, args, kwargs)

    def _is_small(self, module: nn.Module, forward: Any, args: Arguments, kwargs: Keywords) -> bool:
        """Whether a module gets a pending value, and may well be an activation, since it holds nothing else."""
        if not self.pending or not (isinstance(module, nn.Sequential) or not internals.children_of(module)):
            return False
        gets_pending = any(type(each) is Value and each.pending is not None for each in (*args, *kwargs.values()))
        return gets_pending and self._adapted_layer_of(type(module)) is None and self._may_rewrite(forward)

    def _call_children(self, layer: nn.Module, names: tuple[str, ...], result: Any) -> Any:
        for name in names:
            child = self._plain_child(layer, name)
            child = self.reflect(getattr, layer, name, None) if child is None else child
            result = result if child is None else self.call(child, result)
        return result

    def _call_function(self, callee: Any, args: Arguments, kwargs: Keywords) -> Any:
        if type(callee) is BoundMethod:
            return self._call_bound_method(callee.receiver, callee.name, args, kwargs)
        is_helper = type(callee) is Helper
        callee = callee.function if is_helper else callee
        if not (self._is_active or self.is_active()):
            return self.run(callee, args, kwargs)
        if isinstance(callee, MethodType):
            owner, function = callee.__self__, callee.__func__
            is_of_block = isinstance(owner, nn.Module) and SKIPPED not in owner.__dict__
            if (is_of_block and self._is_wanted(function)) or self._gets_a_module(function, args):
                return self.enter(function, (owner, *args), kwargs)
        elif isinstance(callee, (FunctionType, BuiltinFunctionType)):
            known = self._function_call(callee)
            if known is None:
                if is_helper and (self._wants_helper(callee) or self._gets_a_module(callee, args)):
                    return self.enter(callee, args, kwargs)
            elif self.decide(known.describe, self._ignores_patches or known.originals.are_intact()):
                result = self._offer_call(known, (), args, kwargs)
                if result is not None:
                    return result
        elif args and isinstance(args[0], nn.Module) and self._gets_a_module(type(callee).__call__, args):
            return self.enter(type(callee).__call__, (callee, *args), kwargs)
        elif kwargs and isinstance(callee, type):
            kwargs = {
                field: None if is_deferred(each) and each.pending.is_left_out_of(callee, field) else each
                for field, each in kwargs.items()
            }
        return self.run(callee, args, kwargs)

    def _wants_helper(self, function: Any) -> bool:
        return self._is_wanted(function)

    def _gets_a_module(self, function: Any, args: Arguments) -> bool:
        """Whether Python code is handed a module, and so may call its layers, as a processor of `diffusers` does."""
        is_handed = any(isinstance(each, nn.Module) and SKIPPED not in each.__dict__ for each in args)
        return is_handed and isinstance(function, FunctionType) and self._may_rewrite(function)

    def _call_bound_method(self, receiver: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
        if type(receiver) is list and name == "append":  # This runs no code, so operations and notes may stay.
            return self._call_unseen(receiver.append, self.unwrap_all(args), kwargs)
        known = calls.TENSOR_METHODS.get(name) if isinstance(receiver, (Value, Tensor)) else None
        if known is not None and self.is_active() and known.originals.are_intact():
            result = self._offer_call(known, (), (receiver, *args), kwargs)
            if result is not None:
                return result
        if self.in_transformer and name in _READERS and name not in vars(Tensor):
            receiver = self.unwrap(receiver)
            if type(receiver) is Tensor and self.may_read():
                return _shared(getattr(receiver, name)(*self.unwrap_all(args), **self.unwrap_all(kwargs)))
        if type(receiver) is Value or type(receiver) is Tensor:
            self.run_pending()
        else:
            self.flush()
        receiver = self.unwrap(receiver)
        method = self.attribute(self.written(receiver) if name[-1] == "_" else receiver, name)
        return self._call_unseen(method, self.unwrap_all(args), self.unwrap_all(kwargs))

    def _offer_call(self, known: Call, own: Arguments, args: Arguments, kwargs: Keywords) -> Any:
        """The result of a known call, or None if it must be made as it was written."""
        if len(args) > known.operands:
            args = (*args[: known.operands], *self.unwrap_all(args[known.operands :]))
        if kwargs:
            kwargs = {name: each if name == known.keyword else self.unwrap(each) for name, each in kwargs.items()}
        try:
            operation = known.describe(*own, *args, **kwargs)
        except TypeError:  # PyTorch may take arguments that Eaves does not know, or it words the error.
            return None
        return self.offer(operation) if isinstance(operation, Operation) else operation

    def enter(self, function: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Call a function in its rewritten form, if it has one."""
        target = self._target_of(function)
        if target is not None:
            function = getattr(target.owner, target.name)
        rewritten = self._rewritten(function)
        if rewritten is not None:
            return rewritten(*args, **kwargs, _eaves=self)
        # A decorator may set a mode or look at the arguments, so the code under it gets an evaluator of its own.
        return self.run(self._redecorated(function), args, kwargs)

    def run(self, callee: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Make a call as it was written."""
        self.flush()
        args, kwargs = self.unwrap_all(args), self.unwrap_all(kwargs) if kwargs else kwargs
        if self._minds_writes():
            for target in callees.written_by(callee, args, kwargs):
                self.written(target)
        return self._call_unseen(callee, args, kwargs)

    def _call_unseen(self, callee: Any, args: Arguments, kwargs: Keywords) -> Any:
        return callee(*args, **kwargs)


def _shared(result: Any) -> Any:
    """A view as a value, so that a rule can give its second consumer an alias."""
    if type(result) is not Tensor:
        return result
    value = Value()
    value.tensor, value.is_shared = result, True
    return value


class _BuiltLayer:
    """A layer that compiled code has built, as the function that it calls and the keywords that it was given."""

    def __init__(self, function: Any, kwargs: Keywords) -> None:
        self.function, self.kwargs = function, kwargs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs, **self.kwargs)


class CompiledEvaluator(Evaluator):
    """The evaluator that torch.compile traces. It makes each look-up once, and traces only what it must guard."""

    _layer_of = _adapted_layer_of = staticmethod(lambda module_class: constant(callees.layer_of, module_class))  # type: ignore[assignment]
    _is_wanted = staticmethod(lambda function: constant(callees.is_wanted, function))
    _may_rewrite = staticmethod(lambda function: constant(callees.may_rewrite, function))
    _target_of = staticmethod(lambda function: constant(entries.target_of, function))
    _rewritten = staticmethod(lambda function: constant(functions.rewritten_function, function))
    _redecorated = staticmethod(lambda function: constant(redecorated, function))
    _plain_child = staticmethod(lambda module, name: None)
    _minds_writes = staticmethod(lambda: False)  # The compiler turns writes into copies by itself.

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (self._call_module if isinstance(callee, nn.Module) else self._call_function)(callee, args, kwargs)

    @staticmethod
    def _function_call(callee: Any) -> Call | None:
        """The compiler can compare any function with others, but cannot ask each for its name."""
        found = [known for known in constant(callees.known_functions, None) if known.function is callee]
        return found[0] if found else None

    def _call_function(self, callee: Any, args: Arguments, kwargs: Keywords) -> Any:
        if type(callee) is _BuiltLayer:
            return super()._call_function(callee.function, args, {**kwargs, **callee.kwargs})
        for layer_class, function in calls.LAYERS_AS_FUNCTIONS if not args else ():
            if callee is layer_class:
                return _BuiltLayer(function, self.unwrap_all(kwargs))
        return super()._call_function(callee, args, kwargs)


class ReplayEvaluator(CompiledEvaluator):
    """Replay traces the original code, but for two kinds of block, which it traces under this evaluator.

    In a model with `MAY_DEFER`, a result that nobody needs, such as logits, would be an output of the trace. In one
    with LayerDrop, the trace would fail. This evaluator takes only the draws, a deferred operation and the steps on its
    result, and it enters no block.
    """

    _is_wanted = staticmethod(lambda function: False)

    @staticmethod
    def is_needed(function: Any, args: Arguments) -> bool:
        if not (args and isinstance(args[0], nn.Module)):
            return False
        may_drop = args[0].training and isinstance(function, FunctionType) and constant(layer_drop.is_in, function)
        return may_drop or MAY_DEFER in args[0].__dict__

    def is_active(self) -> bool:
        return True

    def _call_function(self, callee: Any, args: Arguments, kwargs: Keywords) -> Any:
        is_draw = layer_drop.is_draw(callee, args, kwargs)
        return layer_drop.Draw() if is_draw else super()._call_function(callee, args, kwargs)

    def offer(self, operation: Operation) -> Any:
        is_taken = operation.defers or is_deferred(operation.x) or is_deferred(operation.other)
        return super().offer(operation) if is_taken else None
