"""The evaluator of a dry run. It has the real one's window and rules, and notes what they decide."""

import ast
import inspect
import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from eaves.nn import internals
from eaves.nn.adapters import accelerate
from eaves.nn.fusion import callees, calls, obstacles
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.constructs import BoundMethod, is_plain_attribute, is_standard_container
from eaves.nn.fusion.dry_run import unknown
from eaves.nn.fusion.dry_run.interpreter import Interpreter
from eaves.nn.fusion.dry_run.unknown import UNKNOWN, OptionalArgument, Unknown
from eaves.nn.fusion.evaluator import Evaluator, redecorated
from eaves.nn.fusion.graph import SHARED, Operation, Rule, Value, is_private
from eaves.nn.fusion.helpers import Helpers
from eaves.nn.rewrite import entries, functions, wrappers
from eaves.nn.rewrite.methods import forward_of


class Site(NamedTuple):
    """What has a row in `summary`: a layer, or the calls of one function that a module makes."""

    module: nn.Module
    function: str | None = None


class Outcome(NamedTuple):
    converted: bool
    fused: tuple[str, ...] = ()
    reason: str | None = None
    condition: str | None = None


class Frame(NamedTuple):
    """A rewritten function that is being followed."""

    module: nn.Module
    """The module of the model whose method it is, or which has called it."""
    function: Any
    method: str | None
    """Its name, if it is a method of that module."""
    needs_entry: bool
    """A module that is entered because it is small and gets a pending value needs none."""


@dataclass
class Findings:
    outcomes: dict[Site, Outcome] = field(default_factory=dict)
    followed: set[tuple[nn.Module, FunctionType]] = field(default_factory=set)
    needed: dict[nn.Module, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The modules whose rewritten code something gains from, with the methods in which it does."""
    callers: dict[nn.Module, nn.Module] = field(default_factory=dict)
    writers: list[Frame] = field(default_factory=list)
    """Where the model may write to a tensor that it has not just made."""
    keeps_inputs: bool = False
    """Whether a layer may keep an input for backward that the model is free to overwrite."""


class _AnySize:
    """A rule as the window sees it in a dry run: `holds` stands for its two conditions."""

    size = 0
    holds: Any = None

    def __init__(self, rule: Rule) -> None:
        self.rule, self.producer, self.earlier_producer, self.apply = (
            rule,
            rule.producer,
            rule.earlier_producer,
            rule.apply,
        )

    def obstacle(self, value: Any, operation: Operation) -> None:
        return None

    def fits(self, value: Any, operation: Operation) -> bool:
        return self.holds()


class DryEvaluator(Evaluator):
    """With `as_if_converted`, it follows a model in which all code is rewritten and nothing is hooked or patched."""

    def __init__(
        self, names: dict[nn.Module, str], findings: Findings, helpers: Helpers, as_if_converted: bool
    ) -> None:
        super().__init__()
        self.conditions: tuple[str, ...] = ()
        self._names, self._findings, self._helpers, self._as_if_converted = names, findings, helpers, as_if_converted
        self._stack: list[Frame] = []
        self._passed: dict[Value, set[Frame]] = defaultdict(set)
        self._layer: nn.Module | None = None
        self._ignores_patches = as_if_converted

    def begin(self, module: nn.Module, name: str) -> None:
        """Follow a call of one of a module's methods, of whose arguments nothing is known."""
        title = self._names[module] or "the model"
        method = accelerate.forward_called(module) if name == "forward" else getattr(module, name)
        function = self._reached_by(getattr(type(module), name, None) if self._as_if_converted else method)
        if function is not None and self.is_active():
            self.conditions = () if name == "forward" else (f"when {name} is called",)
            self.value(self._follow(function, (module,), {}, title))

    # Python's own constructs.

    def read(self, value: Any) -> Any:
        return value if isinstance(value, Unknown) else super().read(value)

    def attribute(self, owner: Any, name: str) -> Any:
        if not is_plain_attribute(owner, name) and not (isinstance(owner, Unknown) and name in ("shape", "dtype")):
            self.flush()
        return unknown.attribute(owner, name)

    def reflect(self, function: Any, owner: Any, name: Any, *default: Any) -> Any:
        if not isinstance(owner, nn.Module) or not isinstance(name, str):
            return self.value(UNKNOWN)
        exists = hasattr(type(owner), name) or hasattr(owner, name)
        if function is hasattr:
            return exists
        return default[0] if default and not exists else self.attribute(owner, name)

    def method(self, owner: Any, name: str) -> Any:
        """A property that gives a callee is followed too, since it may well give a layer."""
        if isinstance(owner, Unknown):
            return BoundMethod(self.share(self._unknown_value()), name)
        found = inspect.getattr_static(type(owner), name, None) if isinstance(owner, nn.Module) else None
        if isinstance(found, property) and callees.may_rewrite(found.fget) and self._stack:
            self.flush()
            return self.value(self._interpret(wrappers.innermost(found.fget), (owner,), {}, None))
        return super().method(owner, name)

    def iterate(self, container: Any, view: str | None = None) -> Any:
        return list(super().iterate(container, view)) if is_standard_container(container, view) else self.read(UNKNOWN)

    def unwrap_all(self, arguments: Any) -> Any:
        return arguments if isinstance(arguments, Unknown) else super().unwrap_all(arguments)

    def written(self, target: Any) -> Any:
        if isinstance(target, (Unknown, Tensor)):
            self._findings.writers.append(self._stack[-1])
        return target

    def operate(self, name: str, left: Any, right: Any) -> Any:
        if unknown.is_plain(left) and unknown.is_plain(right):
            return unknown.compute(getattr(operator, name.removeprefix("i"), None), left, right)  # type: ignore[arg-type]
        describe = calls.OPERATORS.get(name)
        result = None if describe is None else self.offer(describe(left, right))
        if result is None:
            self.value(right)
            is_seen = name.startswith("i") and not is_private(left)
            self.written(self.unwrap(left) if is_seen else None)
        return UNKNOWN if result is None else result

    # Calls.

    def call(self, callee: Any = UNKNOWN, /, *args: Any, **kwargs: Any) -> Any:
        return super().call(callee, *args, **kwargs)

    def _call_bound_method(self, receiver: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "append":
            return self._call_unseen(None, self.unwrap_all(args), kwargs)
        return super()._call_bound_method(receiver, name, args, kwargs)

    def _offer_call(self, known: Call, own: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._layer = next((module for module in own if module in self._names), None)
        return super()._offer_call(known, own, args, kwargs)

    def run(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(callee, nn.Module):
            return super().run(callee, args, kwargs)
        name, why = self._names.get(callee) or type(callee).__name__, obstacles.why_called_as_it_is(callee)
        for value in (*args, *kwargs.values()):
            if type(value) is Value and value.pending is not None:
                value.pending.reason = (
                    f"{name} {why}" if why else f"{name} follows it, and this {type(callee).__name__} cannot be fused"
                )
        if callee in self._names and callees.is_layer(callee):
            self._record(Site(callee), Outcome(False))
        super().run(callee, args, kwargs)
        function = None if self._as_if_converted else self._reached_by(accelerate.forward_called(callee))
        if function is None or not self.is_active():
            return UNKNOWN
        return self.value(self._follow(function, (callee, *self.unwrap_all(args)), self.unwrap_all(kwargs)))

    def result_of_unseen(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A layer without parameters, such as a criterion, may be built on the spot. Any other result is unknown."""
        is_layer = isinstance(callee, type) and callee in calls.LAYERS and callee.__module__.startswith("torch.")
        if not is_layer or hasattr(callee, "reset_parameters"):
            return UNKNOWN
        known = {name: value for name, value in kwargs.items() if unknown.is_plain(value)}
        return unknown.compute(lambda: callee(*(args if all(map(unknown.is_plain, args)) else ()), **known))

    _call_unseen = result_of_unseen

    def _minds_writes(self) -> bool:
        return True

    def _only_forward(self, module: nn.Module, mark: str) -> Any:  # type: ignore[override]
        if not self._as_if_converted:
            return internals.only_forward(module, mark)
        return None if mark in vars(module) or not internals.has_usual_call(type(module)) else forward_of(type(module))

    def is_active(self) -> bool:
        return self._as_if_converted or super().is_active()

    def decide(self, question: Hashable, answer: bool) -> bool:
        return answer

    def _layer_of(self, module_class: type) -> Call | None:  # type: ignore[override]
        return callees.layer_of(module_class)

    def _is_wanted(self, function: Any) -> bool:  # type: ignore[override]
        return callees.may_rewrite(function) if self._as_if_converted else callees.is_wanted(function)

    def _wants_helper(self, function: Any) -> bool:
        if not self._as_if_converted:
            return callees.is_wanted(function)
        return wrappers.innermost(function) in self._helpers.on_paths_from(self._stack[-1].function)

    def enter(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner, is_decorated = self._rewritten_under(function)
        if inner is None:
            return super().run(function, args, kwargs)
        if not is_decorated:
            return self._follow(inner, args, kwargs)
        self.flush()
        return self.value(self._follow(inner, self.unwrap_all(args), self.unwrap_all(kwargs)))

    def _reached_by(self, callee: Any) -> FunctionType | None:
        """The function whose rewritten form runs when ordinary code calls this."""
        if not self._as_if_converted:
            callee = next(filter(entries.target_of, wrappers.chain(callee)), None)
        inner, _ = self._rewritten_under(callee)
        return inner

    def _rewritten_under(self, function: Any) -> tuple[FunctionType | None, bool]:
        """The function that runs in rewritten form when this one is entered, and whether decorators lie between."""
        chain = list(wrappers.chain(function))
        entry = next(filter(entries.target_of, chain), None)
        if target := entries.target_of(entry):
            inner, is_decorated = self._rewritten_under(getattr(target.owner, target.name))
            return inner, is_decorated or entry is not function
        is_reached = callees.may_rewrite(function) and (len(chain) == 1 or redecorated(function) is not function)
        return chain[-1] if is_reached else None, len(chain) > 1

    def _follow(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], title: str | None = None
    ) -> Any:
        """`title` names the module at which the run starts. The arguments that it was not given are then unknown."""
        own = args[0] if args and isinstance(args[0], nn.Module) and args[0] in self._names else None
        is_method = own is not None and any(
            function is wrappers.innermost(vars(base).get(function.__name__))
            for base in type(own).__mro__
            if function.__name__ in vars(base)
        )
        values = [each for each in (*args, *kwargs.values()) if type(each) is Value]
        if own is not None and (
            is_method or title is not None or function is wrappers.innermost(forward_of(type(own)))
        ):
            is_small = isinstance(own, nn.Sequential) or not internals.children_of(own)
            needs_entry = not (is_small and any(value.pending is not None for value in values))
            frame = Frame(own, function, function.__name__ if is_method else "forward", needs_entry)
        else:
            frame = Frame(self._stack[-1].module, function, None, False)
        if any(each.module is frame.module and each.function is function for each in self._stack):
            return super().run(None, args, kwargs)
        if self._stack and self._stack[-1].module is not frame.module:
            self._findings.callers.setdefault(frame.module, self._stack[-1].module)
        self._findings.followed.add((frame.module, function))
        self._note_passage(*values)
        self._stack.append(frame)
        try:
            self._note_passage(*values)
            self._note_passage(result := self._interpret(function, args, kwargs, title))
        finally:
            self._stack.pop()
        self._note_passage(result)
        return result

    def _interpret(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], title: str | None
    ) -> Any:
        tree, conditions = functions.rewritten(function).tree, self.conditions
        assert tree is not None
        try:
            return Interpreter(function, _bind(function, tree.args, args, kwargs, title), self).result(tree)
        finally:
            self.conditions = conditions

    # Operations.

    def offer(self, operation: Any) -> Any:
        """The operation's own methods and rules are replaced by ones that need no tensors."""
        if operation.name is not None:
            frame = self._stack[-1]
            is_own = self._layer is None and callees.is_layer(frame.module)
            operation.site = Site(self._layer or frame.module, None if self._layer or is_own else operation.name)
            operation.condition = next(reversed(self.conditions), getattr(operation, "condition", None))
        operation.fits, operation.run = partial(self._can_run, operation), partial(self._note_run, operation)
        operation.reads = tuple
        operation.fusions, operation.rules = (
            tuple(map(_AnySize, each)) for each in (operation.fusions, operation.rules)
        )
        return super().offer(operation)

    def _try(self, rule: Any, operand: Any, operation: Operation) -> Any:
        rule.holds = partial(self._holds, rule.rule, operand, operation)
        return super()._try(rule, operand, operation)

    def _holds(self, rule: Rule, operand: Any, operation: Operation) -> bool:
        obstacle = rule.obstacle(operand, operation)
        if obstacle is None and rule.frames:
            for value in (operation.x, operation.other):
                self._need(*self._passed.get(value, ()) if type(value) is Value else ())
            modules = list(dict.fromkeys(frame.module for frame in reversed(self._stack)))[: rule.frames]
            self._need(*(frame for frame in self._stack if frame.module in modules))
        if rule.depends_on_size or rule.producer is None:
            return obstacle is None and not rule.depends_on_size
        if obstacle is not None:
            operand.pending.reason = obstacle
        elif (word := rule.word(operation)) is not None:
            operand.pending.words = tuple(dict.fromkeys([*getattr(operand.pending, "words", ()), word]))
        return obstacle is None

    def _can_run(self, operation: Any, x: Any) -> bool:
        obstacle = operation.obstacle()
        if operation.name is not None and obstacle is not None:
            self._record(operation.site, Outcome(False, reason=obstacle, condition=operation.condition))
        elif operation.name is not None:
            own = (frame for frame in self._stack if frame.module is self._stack[-1].module)
            self._need(*(frame._replace(needs_entry=True) for frame in own))
            keeps_more = getattr(operation, "keeps_more_than_pytorch", False)
            self._findings.keeps_inputs |= keeps_more and not is_private(operation.x)
        return type(operation).run is not Operation.run

    def _note_run(self, operation: Any) -> Any:
        if operation.name is not None:
            fused, takes_add = getattr(operation, "words", ()), getattr(operation, "takes_residual", True)
            default = f"no {'add or ' if takes_add else ''}activation follows it directly"
            reason = getattr(operation, "reason", default) if operation.waits and not fused else None
            self._record(operation.site, Outcome(True, fused, reason, operation.condition))
        return UNKNOWN

    def hold(self, operation: Operation) -> Value:
        self._note_passage(value := super().hold(operation))
        return value

    def compute(self, operation: Operation) -> Value:
        super().compute(operation)
        return self._unknown_value()

    def _run_oldest(self) -> None:
        value, *_ = self.pending
        if value.is_shared:
            vars(value.pending).setdefault("reason", SHARED)
        super()._run_oldest()

    def _unknown_value(self) -> Value:
        value = Value()
        value.tensor = UNKNOWN
        self._note_passage(value)
        return value

    # Findings.

    def _note_passage(self, *values: Any) -> None:
        """Note that these values, and those that are pending, pass through the function that is being followed."""
        for value in (*values, *self.pending) if self._stack else ():
            if type(value) is Value:
                self._passed[value].add(self._stack[-1])

    def _need(self, *frames: Frame) -> None:
        for frame in frames:
            if frame.needs_entry:
                self._findings.needed[frame.module].update([frame.method] if frame.method else [])

    def _record(self, site: Site, outcome: Outcome) -> None:
        """A site that is reached several times keeps its best outcome."""
        earlier = self._findings.outcomes.setdefault(site, outcome)
        self._findings.outcomes[site] = max(
            earlier, outcome, key=lambda each: (each.converted, each.condition is None, len(each.fused))
        )


def _bind(
    function: FunctionType, parameters: ast.arguments, args: tuple[Any, ...], kwargs: dict[str, Any], title: str | None
) -> dict[str, Any]:
    """The variables at the start of a call. A parameter that has neither an argument nor a default is left out."""
    positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    named = [*positional, *(each.arg for each in parameters.kwonlyargs)]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    if title is not None:
        optional = [name for name, value in defaults.items() if value is None]
        defaults |= {name: OptionalArgument(f"when {title} is given {name}") for name in optional}
    variables = defaults | dict(zip(positional, args, strict=False))
    variables |= {name: value for name, value in kwargs.items() if name in named}
    if parameters.vararg is not None and title is None:
        variables[parameters.vararg.arg] = args[len(positional) :]
    if parameters.kwarg is not None and title is None:
        variables[parameters.kwarg.arg] = {name: value for name, value in kwargs.items() if name not in named}
    return variables
