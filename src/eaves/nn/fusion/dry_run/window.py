"""The window of a dry run. It is the real one, with the real rules, and notes what they decide."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import nn

from eaves.nn.fusion import callees
from eaves.nn.fusion.dry_run.findings import Findings, Frame, Outcome, Site
from eaves.nn.fusion.dry_run.unknown import UNKNOWN
from eaves.nn.fusion.graph import SHARED, Operation, Rule, Value, is_private
from eaves.nn.fusion.window import Window


class _WithoutData:
    """A rule as the window sees it in a dry run: `holds` stands for its size and its two conditions."""

    size = 0
    holds: Any = None

    def __init__(self, rule: Rule) -> None:
        self.rule, self.apply = rule, rule.apply
        self.producer, self.earlier_producer = rule.producer, rule.earlier_producer

    def obstacle(self, value: Any, operation: Operation) -> None:
        return None

    def fits(self, value: Any, operation: Operation) -> bool:
        return self.holds()


class DryWindow(Window):
    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self.conditions: tuple[str, ...] = ()
        """The words for each optional argument on which the present branch depends."""
        self._findings = findings
        self._stack: list[Frame] = []
        self._passed: dict[Value, set[Frame]] = defaultdict(set)
        self._layer: nn.Module | None = None
        """The module of the model that the next operation stands for, if it is no call of a function."""

    def decide(self, question: Hashable, answer: bool) -> bool:
        return answer

    def offer(self, operation: Any) -> Any:
        """The operation's own methods and rules are replaced by ones that need no tensors."""
        if operation.name is not None:
            frame = self._stack[-1]
            is_own = self._layer is None and callees.is_layer(frame.module)
            operation.site = Site(self._layer or frame.module, None if self._layer or is_own else operation.name)
            operation.condition = next(reversed(self.conditions), getattr(operation, "condition", None))
        operation.fits, operation.run = partial(self._can_run, operation), partial(self._note_run, operation)
        operation.reads = tuple
        operation.fusions = tuple(map(_WithoutData, operation.fusions))
        operation.rules = tuple(map(_WithoutData, operation.rules))
        operation.rules_in_transformers = tuple(map(_WithoutData, operation.rules_in_transformers))
        return super().offer(operation)

    def _try(self, rule: Any, operand: Any, operation: Operation) -> Any:
        rule.holds = partial(self._holds, rule.rule, operand, operation)
        return super()._try(rule, operand, operation)

    def _holds(self, rule: Rule, operand: Any, operation: Operation) -> bool:
        obstacle = rule.obstacle(operand, operation)
        if obstacle is None and rule.frames:
            if_large = rule.for_transformers or (rule.producer is not None and operand.pending.needs_large_input)
            for value in (operation.x, operation.other):
                self._findings.need(self._passed[value] if type(value) is Value else (), if_large)
            modules = list(dict.fromkeys(frame.module for frame in reversed(self._stack)))[: rule.frames]
            self._findings.need((frame for frame in self._stack if frame.module in modules), if_large)
        if rule.depends_on_size or rule.producer is None:
            return obstacle is None and not rule.depends_on_size
        if obstacle is not None:
            operand.pending.reason = obstacle
        elif (word := rule.word(operation)) is not None:
            layer: Any = operand.pending if operation.name is None else operation
            layer.words = tuple(dict.fromkeys([*getattr(layer, "words", ()), word]))
        return obstacle is None

    def _can_run(self, operation: Any, x: Any) -> bool:
        obstacle = operation.obstacle()
        if operation.name is not None and obstacle is not None:
            self._findings.record(operation.site, Outcome(False, reason=obstacle, condition=operation.condition))
        elif operation.name is not None or operation.needs_large_input:
            own = (frame for frame in self._stack if frame.module is self._stack[-1].module)
            self._findings.need((frame._replace(needs_entry=True) for frame in own), operation.needs_large_input)
            keeps_more = getattr(operation, "keeps_more_than_pytorch", False) and not is_private(operation.x)
            self._findings.keeps_inputs |= keeps_more and not operation.needs_large_input
            self._findings.keeps_large_inputs |= keeps_more and operation.needs_large_input
        return type(operation).run is not Operation.run

    def _note_run(self, operation: Any) -> Any:
        if operation.name is not None:
            fused, takes_add = getattr(operation, "words", ()), getattr(operation, "takes_residual", True)
            default = f"no {'add or ' if takes_add else ''}activation follows it directly"
            reason = getattr(operation, "reason", default) if operation.waits and not fused else None
            self._findings.record(operation.site, Outcome(True, fused, reason, operation.condition))
        return UNKNOWN

    def hold(self, operation: Any) -> Value:
        operation.run = partial(self._note_run, operation)  # A rule may have made this operation.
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

    def _note_passage(self, *values: Any) -> None:
        """Note that these values, and those that are pending, pass through the function that is being followed."""
        for value in (*values, *self.pending) if self._stack else ():
            if type(value) is Value:
                self._passed[value].add(self._stack[-1])
