"""What the next call of a model would fuse, found by a dry run: the deferral's own decisions, with nothing computed."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch import nn

from eaves.nn.fusion import interpreter
from eaves.nn.fusion.deferral import SKIPPED, Deferral, is_standard_container
from eaves.nn.fusion.deferred import Deferred
from eaves.nn.fusion.forks import Parts
from eaves.nn.fusion.interpreter import UNKNOWN, Interpreter, compute
from eaves.nn.fusion.methods import METHODS, Method, find_method
from eaves.nn.fusion.operations import LAYERS, Norm, Role

Methods = dict[str, Method]
Supposition = Callable[[nn.Module], Methods]
"""The methods that a module would have if it were given a derived class."""

NOTHING_FOLLOWS = "no add or activation follows it directly"
_NO_ACTIVATION = "no activation follows it directly"
_SHARED = "its result has another consumer"
_IN_PLACE = "it is added in place to a tensor that may be in use elsewhere"
_NO_RESIDUAL = "what is added to it is no other tensor of its shape"


@dataclass
class Outcome:
    """What happens to one norm."""

    fused: tuple[str, ...] = ()
    reason: str | None = None
    """Why nothing is fused."""
    blocks: set[nn.Module] = field(default_factory=set)
    """The modules whose rewritten methods the fusion needs."""


def predict(model: nn.Module, roots: list[nn.Module], supposition: Supposition | None = None) -> dict[Any, Outcome]:
    """The outcome for each norm that rewritten code calls. Those under other keys only list blocks.

    Args:
        model: It gives the modules their names.
        roots: The modules that hold or are norms, parents first. Each that no other enters is followed on its own.
        supposition: With this, the prediction is for a model in which every module is converted and none has a hook.
    """
    names = {module: name or "the model" for name, module in model.named_modules()}
    outcomes: dict[Any, Outcome] = {}
    entered: set[nn.Module] = set()
    for root in roots:
        if root not in entered and "forward" not in vars(root):
            run = _DryRun(names, supposition)
            run.start(root)
            outcomes, entered = run.outcomes | outcomes, entered | run.entered
    return outcomes


class _DryRun(Deferral):
    def __init__(self, names: dict[nn.Module, str], supposition: Supposition | None) -> None:
        super().__init__()
        self.outcomes: dict[Any, Outcome] = {}
        self.entered: set[nn.Module] = set()
        self._names, self._supposition = names, supposition
        self._stack: list[tuple[Method, nn.Module]] = []
        self._blocks: dict[Deferred, set[nn.Module]] = defaultdict(set)
        self._obstacles: dict[Deferred, str] = {}
        self._read: set[Deferred] = set()
        self._forkable: set[Deferred] = set()
        """The inputs of norms, and the results of batch norms."""

    def start(self, module: nn.Module) -> None:
        methods = self._methods(module)
        if self._supposition is None:
            methods = {name: each for name, each in methods.items() if getattr(type(module), name, None) is each.entry}
        # Where `forward` itself could not be rewritten, it may still call the others.
        for method in [methods["forward"]] if "forward" in methods else methods.values():
            if method.is_current():
                self.value(self._enter(method, module, UNKNOWN, (), {}))

    def run(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, nn.Module):
            name, layer = self._names.get(callee, type(callee).__name__), LAYERS.get(type(callee))
            obstacle = None if self._may_bypass(callee) else f"{name} {self._why_called(callee)}"
            if layer is not None and layer.role == Role.NORM:
                self._record(callee, Outcome(reason=obstacle or "it is called with options of its own"))
            if self.pending is not None and args and args[0] is self.pending:
                is_shared = layer is not None and layer.role == Role.ACTIVATION and self.pending.is_shared
                consumer = f"{name} follows it, and this {type(callee).__name__} cannot be fused"
                self._obstacles[self.pending] = obstacle or (_SHARED if is_shared else consumer)
        for argument in (None, *args):
            self.value(argument)
        return UNKNOWN

    def defer(self, norm: Norm, module: nn.Module, x: Any) -> Deferred | None:
        if self.pending is not None and x is not self.pending:
            self._obstacles[self.pending] = "another norm runs before its result is used"
        deferred = super().defer(norm, module, x)
        if norm.run_and_fork is not None:
            if isinstance(x, Deferred) and x.parts is not None:
                self._needs(self._stack)  # The list of tensors may be kept by any of the callers.
            self._forkable.update(
                each for each in (x, None if norm.has_choice else deferred) if isinstance(each, Deferred)
            )
        self._involve(deferred)
        return deferred

    def multiply(self, left: Any, right: Any) -> Any:
        return self.private(compute(operator.mul, left, right))

    def mean(self, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(axes, tuple) and len(axes) == 2 for axes in (*args, *kwargs.values())):
            self._needs(self._stack[-1:])
        return self.value(UNKNOWN)

    def read(self, value: Any) -> Any:
        return value if value is UNKNOWN else super().read(value)

    def iterate(self, container: Any, view: str | None = None) -> Any:
        return list(super().iterate(container, view)) if is_standard_container(container, view) else self.read(UNKNOWN)

    def owner(self, value: Any, attribute: str) -> Any:
        return value if value is UNKNOWN and attribute == "append" else super().owner(value, attribute)

    def method(self, value: Any, attribute: str) -> Any:
        return interpreter.attribute(self.owner(value, attribute), attribute)

    def child(self, module: Any, name: str, default: Any = None) -> Any:
        return interpreter.attribute(module, name)

    def reflect(self, function: Any, value: Any, attribute: str, *default: Any) -> Any:
        if not isinstance(value, nn.Module) or not isinstance(attribute, str):
            return self.value(UNKNOWN)
        exists = hasattr(type(self.owner(value, attribute)), attribute) or hasattr(value, attribute)
        if function is hasattr:
            return exists
        return default[0] if default and not exists else interpreter.attribute(value, attribute)

    def _fused_add(self, left: Any, right: Any, in_place: bool) -> Deferred | None:
        fused, pending = super()._fused_add(left, right, in_place), self.pending
        if fused is not None:
            self._blocks[fused].update(*(self._blocks[each] for each in (left, right) if isinstance(each, Deferred)))
        elif pending is not None and pending.norm.is_linear:
            self._obstacles[pending] = _NO_ACTIVATION
        elif pending is not None and (left is pending or right is pending):
            is_overwriting = in_place and right is pending and not pending.is_shared
            self._obstacles[pending] = _SHARED if pending.is_shared else _IN_PLACE if is_overwriting else _NO_RESIDUAL
        return fused

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Deferred):
            self._involve(value)
            if value in self._read and value in self._forkable:
                self._needs([], self._blocks[value])
            self._read.add(value)
        return super()._operand(value)

    def _pool(self, faster: Callable[..., Any], x: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        self._needs(self._stack[-1:], self._blocks[x] if isinstance(x, Deferred) and x in self._forkable else ())
        return None

    def _concatenate(self, tensors: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.flush()
        result = self.private(UNKNOWN)
        result.parts = Parts([])
        return result

    def _is_read_again(self, value: Deferred) -> bool:
        return False

    def _is_tensor(self, value: Any) -> bool:
        return value is UNKNOWN or isinstance(value, Deferred)

    def _needs(self, frames: list[tuple[Method, nn.Module]], blocks: Collection[nn.Module] = ()) -> None:
        """Note modules whose rewritten methods gain something that belongs to no one norm."""
        self.outcomes.setdefault(self, Outcome()).blocks.update(blocks, [module for _, module in frames])

    def _methods(self, module: nn.Module) -> Methods:
        return getattr(type(module), METHODS, {}) if self._supposition is None else self._supposition(module)

    def _may_bypass(self, module: nn.Module) -> bool:
        if self._supposition is None:
            return super()._may_bypass(module)
        return SKIPPED not in vars(module) and type(module).__call__ is nn.Module.__call__

    def _why_called(self, module: nn.Module) -> str:
        if SKIPPED in vars(module):
            return "was skipped"
        has_own_call = type(module).__call__ is not nn.Module.__call__ or "forward" in vars(module)
        return "has a call of its own" if has_own_call else "has a hook"

    def _forward_of(self, module: nn.Module) -> Method | None:
        return super()._forward_of(module) if self._supposition is None else self._methods(module).get("forward")

    def _method_of(self, bound: MethodType) -> Method | None:
        assert isinstance(bound.__self__, nn.Module)
        return find_method(self._methods(bound.__self__), bound)

    def _enter(self, method: Method, module: Any, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (method, module) in self._stack:
            return self.run(None, x)
        self.entered.add(module)
        self._stack.append((method, module))
        self._involve(x)
        try:
            result = self._follow(method, module, x if method.first else self.unwrap(x), *args, **kwargs)
            self._involve(result)
        finally:
            self._stack.pop()
        self._involve(result)
        return result

    def _follow(self, method: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if method.tree is None:
            return method.deferring(module, self, *args, **kwargs)
        signature = inspect.signature(method.deferring)
        try:
            bound = signature.bind_partial(module, self, *args, **kwargs)
        except TypeError:  # The method takes no positional input, or the real call fails too.
            bound = signature.bind_partial(module, self)
        bound.apply_defaults()
        function: Any = method.deferring
        return Interpreter(function, dict(bound.arguments)).result(method.tree)

    def _involve(self, value: Any) -> None:
        """Note that a deferred value, and the pending norm, pass through the module that is being followed."""
        for each in (value, self.pending):
            if isinstance(each, Deferred) and self._stack:
                _, module = self._stack[-1]
                self._blocks[each].add(module)

    def _prepare(self, norm: Norm, module: nn.Module, x: Any) -> Any:
        return UNKNOWN

    def _normalize(self, pending: Deferred, consumer: nn.Module | None) -> Any:
        fused = tuple(filter(None, ("add" if pending.residual is not None else None, pending.activation.name)))
        default = _SHARED if pending.is_shared else _NO_ACTIVATION if pending.norm.is_linear else NOTHING_FOLLOWS
        reason = None if fused else self._obstacles.get(pending, default)
        gains = fused or (consumer is not None and pending.norm.has_choice and not pending.is_shared)
        self._record(pending.module, Outcome(fused, reason, set(self._blocks[pending]) if gains else set()))
        return UNKNOWN

    def _record(self, module: nn.Module, outcome: Outcome) -> None:
        """A norm that is called several times keeps its best outcome, and needs the blocks of all."""
        earlier = self.outcomes.setdefault(module, outcome)
        self.outcomes[module] = best = max(earlier, outcome, key=lambda each: len(each.fused))
        best.blocks = earlier.blocks | outcome.blocks

    def _fits(self, pending: Deferred, residual: Any, is_first: bool) -> bool:
        return residual is UNKNOWN

    def _sum(self, left: Any, right: Any, in_place: bool) -> Any:
        total = compute(operator.add, left, right)
        if total is not UNKNOWN:
            return total
        self.flush()
        return total if in_place else self.private(total)

    def _sum_of_residuals(self, first: Any, second: Any) -> Any:
        return UNKNOWN

    def _run_linear(self, module: nn.Module, x: Any) -> Any:
        if LAYERS[type(module)].role == Role.NORM:
            self._record(module, Outcome(reason="it runs while a norm waits for what follows"))
        return self.private(UNKNOWN)

    def private(self, result: Any) -> Any:
        if result is UNKNOWN:
            self._involve(result := Deferred(UNKNOWN))
        return result

    def _may_overtake(self, module: Any, x: Any, pending: Deferred) -> bool:
        return True
