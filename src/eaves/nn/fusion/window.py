"""The operations that are pending, and when they must run. The window knows no pattern: the rules bring those.

An operation that `waits` stays pending until its result is needed, or until code that the window cannot see is about to
run. Pending operations run in the order of their calls, so running statistics are updated in that order too.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from eaves.nn.fusion import context, sizes
from eaves.nn.fusion.graph import Operation, Rule, Value


class Window:
    """The state of one call from ordinary code into rewritten code.

    Attributes:
        pending: The values whose operations have not run, oldest first.
        notes: What rules remember from one call to the next. Code that is not seen might make it false, and clears it.
        routes: What the evaluator has found out about classes, which holds until the next `flush`.
        in_transformer: Whether the rules `for_transformers` are in force.
    """

    in_transformer = False

    def __init__(self) -> None:
        self.pending: list[Value] = []
        self.notes: dict[str, Any] = {}
        self.routes: dict[type, Any] = {}
        self._count, self._fewest_elements = 0, sizes.fewest_elements()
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
        if self.pending or self.notes:
            self.run_pending()
        if self._is_active is not None:
            self._is_active, self.routes = None, {}

    def run_pending(self) -> None:
        """Prepare for PyTorch's own code. That may read or change any tensor, but no class and no mode."""
        while self.pending:
            self._run_oldest()
        if self.notes:
            self.notes = {}

    def may_read(self) -> bool:
        """Whether a transformer's pending operations may go on waiting while a tensor is read, or a view is made."""
        return self.in_transformer and all(value.pending.is_pure for value in self.pending)

    def force(self, operand: Any) -> None:
        """Run the operation of a pending value, and those before it."""
        if type(operand) is Value:
            while operand.pending is not None:
                if not self.pending:  # The operation was deferred.
                    self.pending.append(operand)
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
        if operand.pending is not None:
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
        x = tensor = operation.x
        if type(x) is Value and x.pending is not None and (result := self._fuse(x, operation)) is not None:
            return result
        if operation.other is not None:
            other = operation.other
            if type(other) is Value and other.pending is not None:
                if (result := self._fuse(other, operation)) is not None:
                    return result
                self.force(other)
        if type(x) is Value:
            if x.pending is not None:
                self.force(x)
            tensor = x.tensor
        for rule in operation.rules_in_transformers if self.in_transformer else operation.rules:
            if not rule.size or (type(tensor) is Tensor and tensor.numel() >= rule.size * self._fewest_elements):
                result = self._try(rule, x, operation)
                if result is not None:
                    return result
        if not operation.fits(tensor) or operation.obstacle() is not None:
            return None
        if operation.waits and not (operation.overtakes and self.pending):
            return self.hold(operation)
        return self.compute(operation)

    def _fuse(self, operand: Value, operation: Operation) -> Any:
        """The result of the first rule that takes an operation together with the producer of this operand."""
        for rule in operation.fusions:
            if isinstance(operand.pending, rule.producer) and (  # type: ignore[arg-type]
                not rule.size or operand.pending.x.numel() >= rule.size * self._fewest_elements
            ):
                result = self._try(rule, operand, operation)
                if result is not None:
                    return result
        return None

    def _try(self, rule: Rule, operand: Any, operation: Operation) -> Any:
        """Apply a rule whose producer matches, if the rest of its pattern and its condition hold."""
        if operation.other is not None and rule.producer is not None:
            second = operation.other if operand is operation.x else operation.x
            is_earlier = type(second) is Value and second.pending is not None and second.position < operand.position
            if rule.earlier_producer is None:
                self.force(second if is_earlier else None)
            elif not (is_earlier and isinstance(second.pending, rule.earlier_producer)):
                return None
        holds = rule.obstacle(operand, operation) is None and rule.fits(operand, operation)
        holds = holds if self._decisions is None else self._decisions.settle(rule, holds)
        return rule.apply(self, operand, operation) if holds else None

    def hold(self, operation: Operation) -> Value:
        """Make an operation pending. Its operands must have been computed."""
        self._take_operands(operation)
        value = Value()
        value.pending, value.position = operation, self._count
        self._count += 1
        self.pending.append(value)
        return value

    def defer(self, operation: Operation) -> Value:
        """`hold` an operation that no `flush` runs. It runs when its result is needed, which may be never."""
        value = self.hold(operation)
        self.pending.pop()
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
            result = operation.run()
        except (TypeError, ValueError):
            return None
        if type(result) is not Tensor:
            return result
        value = Value()
        value.tensor = result
        return value

    def _take_operands(self, operation: Operation) -> None:
        x = operation.x
        if type(x) is Value:  # This is `tensor_for_operation`, without the call.
            operation.owns_x, x.is_shared = not x.is_shared, True
            operation.x = x.tensor if x.alias is None else x.alias.read(x.tensor)
        if operation.other is not None:
            operation.other = self.tensor_for_operation(operation.other)

    def _may_overtake(self, operation: Operation) -> bool:
        reads = operation.reads()
        return all(value.pending.lets_pass(reads) for value in self.pending)

    def _run_oldest(self) -> None:
        value = self.pending.pop(0)
        operation, value.pending = value.pending, None
        value.tensor = operation.run()
