"""The evaluator of a dry run. It follows the calls that the real one would enter, and makes none."""

import ast
import inspect
import operator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from eaves.nn import internals
from eaves.nn.adapters import accelerate
from eaves.nn.fusion import callees, calls, obstacles
from eaves.nn.fusion.calls import Call
from eaves.nn.fusion.constructs import BoundMethod, is_plain_attribute, is_standard_container
from eaves.nn.fusion.dry_run import unknown
from eaves.nn.fusion.dry_run.findings import Findings, Frame, Outcome, Site
from eaves.nn.fusion.dry_run.interpreter import Interpreter
from eaves.nn.fusion.dry_run.unknown import UNKNOWN, OptionalArgument, Unknown
from eaves.nn.fusion.dry_run.window import DryWindow
from eaves.nn.fusion.evaluator import Evaluator, redecorated
from eaves.nn.fusion.graph import Value, is_private
from eaves.nn.fusion.helpers import Helpers
from eaves.nn.rewrite import entries, functions, wrappers
from eaves.nn.rewrite.methods import forward_of


class DryEvaluator(DryWindow, Evaluator):
    """With `as_if_converted`, it follows a model in which all code is rewritten and nothing is hooked or patched."""

    def __init__(
        self, names: dict[nn.Module, str], findings: Findings, helpers: Helpers, as_if_converted: bool
    ) -> None:
        super().__init__(findings)
        self._names, self._helpers = names, helpers
        self._as_if_converted = self._ignores_patches = as_if_converted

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
        return (self._call_module if isinstance(callee, nn.Module) else self._call_function)(callee, args, kwargs)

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
                    f"{name} {why or f'follows it, and this {type(callee).__name__} cannot be fused'}"
                )
        if callee in self._names and callees.is_layer(callee):
            self._findings.record(Site(callee), Outcome(False))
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

    def _is_better_left_alone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return False

    def _minds_writes(self) -> bool:
        return True

    def _only_forward(self, module: nn.Module, mark: str) -> Any:  # type: ignore[override]
        if not self._as_if_converted:
            return internals.only_forward(module, mark)
        return None if mark in vars(module) or not internals.has_usual_call(type(module)) else forward_of(type(module))

    def is_active(self) -> bool:
        return self._as_if_converted or super().is_active()

    def _layer_of(self, module_class: type) -> Call | None:  # type: ignore[override]
        return callees.layer_of(module_class)

    def _is_wanted(self, function: Any) -> bool:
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
        values = [each for each in (*args, *kwargs.values()) if type(each) is Value]
        frame = self._frame(function, args[0] if args else None, any(value.pending is not None for value in values))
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

    def _frame(self, function: FunctionType, first: Any, gets_pending: bool) -> Frame:
        """`first` is the function's first argument."""
        name = _method_name(type(first), function) if isinstance(first, nn.Module) and first in self._names else None
        if name is None and self._stack:
            return Frame(self._stack[-1].module, function, None, False)
        is_small = isinstance(first, nn.Sequential) or not internals.children_of(first)
        return Frame(first, function, name, not (is_small and gets_pending))

    def _interpret(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], title: str | None
    ) -> Any:
        tree, conditions = functions.rewritten(function).tree, self.conditions
        assert tree is not None
        try:
            return Interpreter(function, _bind(function, tree.args, args, kwargs, title), self).result(tree)
        finally:
            self.conditions = conditions


def _method_name(module_class: type, function: FunctionType) -> str | None:
    """The name under which a class or one of its bases has this function, be that under decorators."""
    attributes = (
        (name, vars(base).get(name)) for name in ("forward", function.__name__) for base in module_class.__mro__
    )
    return next((name for name, each in attributes if wrappers.innermost(each) is function), None)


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
