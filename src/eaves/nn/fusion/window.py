"""The operations that are pending, and when they must run. The window knows no pattern: the rules bring those.

An operation that `waits` stays pending until its result is needed, or until code that the window cannot see is about to
run. Pending operations run in the order of their calls, so running statistics are updated in that order too.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from eaves.nn.fusion import context
from eaves.nn.fusion.graph import Operation, Rule, Value


class Window:
    """The state of one call from ordinary code into rewritten code.

    Attributes:
        pending: The values whose operations have not run, oldest first.
        notes: What rules remember from one call to the next. Code that is not seen might make it false, and clears it.
    """

    def __init__(self) -> None:
        self.pending: list[Value] = []
        self.notes: dict[str, Any] = {}
        self._count = 0
        self._is_active: bool | None = None
        self._decisions: context.Decisions | None = None

    def is_active(self) -> bool:
        """Whether calls may become operations. The answer holds until code runs that the window cannot see."""
        if self._is_active is None:
            self._decisions = context.checkpoint_decisions()
            self._is_active = self.decide(None, context.may_fuse())
        return self._is_active

    def decide(self, question: Hashable, answer: bool) -> bool:
        """The answer, unless a checkpoint is being recomputed whose forward had another."""
        return answer if self._decisions is None else self._decisions.settle(question, answer)

    # Values.

    def flush(self) -> None:
        """Prepare for code that the window cannot see: run all that is pending, and forget what it may change."""
        while self.pending:
            self._run_oldest()
        if self.notes:
            self.notes = {}
        self._is_active = None

    def force(self, operand: Any) -> None:
        """Run the operation of a pending value, and those before it."""
        if type(operand) is Value:
            while operand.pending is not None:
                self._run_oldest()

    def share(self, operand: Any) -> Any:
        """Mark a use of a variable that is not its last."""
        if type(operand) is Value:
            operand.is_shared = True
        return operand

    def unwrap(self, operand: Any) -> Any:
        """A real value, for any code to keep. Operations that it does not depend on may stay pending."""
        if type(operand) is not Value:
            return operand
        self.force(operand)
        operand.is_shared = operand.is_exposed = True
        if operand.alias is not None:
            operand.alias.expose()
        return operand.tensor

    def value(self, operand: Any) -> Any:
        """A real value, after a `flush`."""
        self.flush()
        return self.unwrap(operand)

    def tensor_for_operation(self, operand: Any) -> Any:
        """`unwrap` for an operation, which only reads the tensor and so may get an alias of it."""
        if type(operand) is not Value:
            return operand
        if operand.pending is not None:
            self.force(operand)
        operand.is_shared = True  # Autograd may keep the tensor.
        return operand.tensor if operand.alias is None else operand.alias.read(operand.tensor)

    # Operations.

    def offer(self, operation: Operation) -> Any:
        """The result of an operation, or None if the original call must be made."""
        x, other = operation.x, operation.other
        for operand in (x, other) if self.pending else ():
            if type(operand) is Value and operand.pending is not None:
                for rule in operation.fusions:
                    if self._matches(rule, operand, other if operand is x else x) and self._accepts(
                        rule, operand, operation
                    ):
                        result = self._apply(rule, operand, operation)
                        if result is not None:
                            return result
        if self.pending:
            self.force(x)
            self.force(other)
        for rule in operation.rules:
            if self._accepts(rule, x, operation):
                result = self._apply(rule, x, operation)
                if result is not None:
                    return result
        if not self._can_run(operation, x.tensor if type(x) is Value else x):
            return None
        if operation.waits and not (operation.overtakes and self.pending):
            return self.hold(operation)
        return self.compute(operation)

    def hold(self, operation: Operation) -> Value:
        """Make an operation pending."""
        self._take_operands(operation)
        value = Value()
        self._count += 1
        value.pending, value.position = operation, self._count
        self.pending.append(value)
        return value

    def withdraw(self, value: Value) -> Any:
        """Take a private value's operation out of the window, for a rule that runs it as part of another."""
        operation, value.pending = value.pending, None
        self.pending = [each for each in self.pending if each is not value]
        return operation

    def compute(self, operation: Operation) -> Any:
        """Run an operation now. The result is None if Eaves refuses it, so that PyTorch can word the error."""
        self._take_operands(operation)
        if self.pending and not (operation.overtakes and self._may_overtake(operation)):
            while self.pending:
                self._run_oldest()
        try:
            result = self._execute(operation)
        except (TypeError, ValueError):
            return None
        return self._new_value(result)

    def _matches(self, rule: Rule, operand: Value, second: Any) -> bool:
        """Whether a rule's pattern holds. An earlier operation that is no part of the pattern is computed first."""
        if not isinstance(operand.pending, rule.producer or Operation):
            return False
        is_earlier = type(second) is Value and second.pending is not None and second.position < operand.position
        if rule.earlier_producer is not None:
            return is_earlier and isinstance(second.pending, rule.earlier_producer)
        if is_earlier:
            self.force(second)
        return True

    def _take_operands(self, operation: Operation) -> None:
        x = operation.x
        if type(x) is Value:
            operation.owns_x = not x.is_shared
            operation.x = self.tensor_for_operation(x)
        if operation.other is not None:
            operation.other = self.tensor_for_operation(operation.other)

    def _run_oldest(self) -> None:
        value = self.pending.pop(0)
        operation, value.pending = value.pending, None
        value.tensor = self._execute(operation)

    # A dry run replaces the rest, which touches tensors.

    def _accepts(self, rule: Rule, operand: Any, operation: Operation) -> bool:
        answer = rule.obstacle(operand, operation) is None and rule.fits(operand, operation)
        return answer if self._decisions is None else self._decisions.settle(rule, answer)

    def _apply(self, rule: Rule, operand: Any, operation: Operation) -> Any:
        return rule.apply(self, operand, operation)

    def _can_run(self, operation: Operation, x: Any) -> bool:
        return operation.fits(x) and operation.obstacle() is None

    def _may_overtake(self, operation: Operation) -> bool:
        reads = operation.reads()
        return all(value.pending.lets_pass(reads) for value in self.pending)

    def _execute(self, operation: Operation) -> Any:
        return operation.run()

    def _new_value(self, result: Any) -> Any:
        return Value(result) if type(result) is Tensor else result
