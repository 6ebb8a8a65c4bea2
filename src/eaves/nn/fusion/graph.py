"""What the window and the rules work on: values, the operations that make them, and the form of a rule."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

if TYPE_CHECKING:
    from eaves.nn.fusion.window import Window

SHARED = "its result has another consumer"
"""The commonest obstacle to a fusion."""
MAY_DEFER = "_eaves_may_defer"
"""`keep_logits=False` sets this attribute on a model and on its head, whose operation then `defers`."""


class Value:
    """A tensor inside rewritten code: the result of an operation, which may not have run yet."""

    # Every convolution's result is a value, so making one runs no Python code.
    tensor: Any = None
    pending: Any = None
    """The operation that will make the tensor, until it has run."""
    position = 0
    """A pending operation with a higher position was called later."""
    is_shared = False
    """Whether another variable or operation sees it too. Only a step in place can then be fused with its operation."""
    is_exposed = False
    """Whether code that is not rewritten has been given the tensor."""
    is_hidden = False
    """Whether it is known that only sums and norms will ever read the tensor. Only replay can know that."""
    alias: Any = None
    """What hands a second consumer another tensor of the same memory. It has `read(tensor)` and `expose()`."""


def tensor_of(operand: Any) -> Any:
    """The tensor of a computed value, for a look at its shape and type. Anything else is returned as it is."""
    return operand.tensor if type(operand) is Value else operand


def is_private(operand: Any) -> bool:
    """Whether only the present call sees an operand, so that it may be overwritten or never be made."""
    return type(operand) is Value and not operand.is_shared


def is_deferred(operand: Any) -> bool:
    return type(operand) is Value and operand.pending is not None and operand.pending.defers


def other_operand(value: Value, operation: "Operation") -> Any:
    return operation.other if value is operation.x else operation.x


def obstacle_to_operand(value: Value, operation: "Operation") -> str | None:
    """Why the pending operation of `value` cannot take in the other operand of a sum or a product."""
    other = other_operand(value, operation)
    if value.is_shared or getattr(operation, "in_place", False):
        return SHARED
    is_later = type(other) is Value and other.pending is not None
    return "its other operand is a number, or is not ready" if is_later or isinstance(other, (int, float)) else None


class Operation:
    """One call of a layer, function or operator of PyTorch that Eaves knows.

    Its operands `x` and `other` may be values. The window makes them tensors before it calls `run`, or holds it back.
    """

    x: Any = None
    other: Any = None
    owns_x = False
    """Whether x was private when the window took the operation."""

    name: ClassVar[str | None] = None
    """The function's name, if it runs on Eaves' kernels and so has a row in `summary`."""
    waits: ClassVar[bool] = False
    """Whether the window holds it back, so that rules can fuse later operations with it."""
    defers: ClassVar[bool] = False
    """Whether a rule holds it back until its result is needed, which may be never."""
    overtakes: ClassVar[bool] = False
    """Whether it should run before pending operations that let it, rather than force them."""
    is_pure: ClassVar[bool] = False
    """Whether its result has the shape of x and it changes nothing, so that it may wait while other code reads."""
    needs_large_input: ClassVar[bool] = False
    """Whether a block is worth rewriting for it only if the block's input is large: see `transformers.py`."""
    fusions: ClassVar[tuple["Rule", ...]] = ()
    """The rules for which it is the consumer of a pending operation."""
    rules: ClassVar[tuple["Rule", ...]] = ()
    """The rules that take it once its operands are computed."""
    rules_in_transformers: ClassVar[tuple["Rule", ...]] = ()
    """Those rules, and the ones that are `for_transformers`."""

    def obstacle(self) -> str | None:
        """Why its settings keep `run` from serving it, in words for the user. It must not look at the operands."""
        return None

    def fits(self, x: Any) -> bool:
        """Whether `run` serves this x. Otherwise the original call is made, unless a rule has taken it."""
        return False

    def run(self) -> Any:
        """Compute the result, which is a new tensor. Nothing else changes but a layer's own state."""
        raise NotImplementedError

    def reads(self) -> tuple[Any, ...]:
        """The tensors that an operation which `overtakes` reads. Some may be None."""
        return (self.x,)

    def lets_pass(self, reads: tuple[Tensor | None, ...]) -> bool:
        """Whether a pending operation should go on waiting while a later one reads these tensors."""
        return False

    def is_left_out_of(self, result_class: type, field: str) -> bool:
        """Whether this field of a new object gets None in the place of a deferred operation's result."""
        return False


class Substitute(Operation):
    """A function of one or two tensors, which a rule runs in the place of the operation that it has taken."""

    def __init__(self, function: Callable[..., Tensor], x: Any, other: Any = None) -> None:
        self.function, self.x, self.other = function, x, other

    def run(self) -> Any:
        return self.function(self.x) if self.other is None else self.function(self.x, self.other)


class Rule:
    """One fusion: a pattern of operations, a condition, and what then runs.

    The pattern is a call of one of the `consumers`, on the result of a `producer` that is still pending. A rule without
    a producer sees every such call, once its operands are computed. The two conditions have no side effects.
    """

    producer: ClassVar[type[Operation] | tuple[type[Operation], ...] | None] = None
    earlier_producer: ClassVar[type[Operation] | None] = None
    """The kind of an earlier operation, also pending, that must make the consumer's second operand."""
    consumers: ClassVar[tuple[type[Operation], ...]] = ()
    size: ClassVar[float] = 0
    """The matched operand needs this many times `sizes.fewest_elements()`. The window tests that first."""
    depends_on_size: ClassVar[bool] = False
    """Whether it pays only for some tensors. A dry run, which has none, then does not apply it."""
    for_transformers: ClassVar[bool] = False
    """Whether it is one of the rules that `transformers.py` describes. Other models' calls are not offered to those."""
    frames: ClassVar[int] = 1
    """How many modules, from the one that makes the call outwards, get rewritten methods for the sake of this rule."""

    def obstacle(self, value: Any, operation: Any) -> str | None:
        """Why the program's structure rules the fusion out, in words for the user. `value` is the matched operand."""
        return None

    def fits(self, value: Any, operation: Any) -> bool:
        """The rest of the condition, which looks at shapes, types and devices."""
        return True

    def apply(self, window: "Window", value: Any, operation: Any) -> Any:
        """Return the call's result. A rule that only prepares an operation returns None, and later rules see it too."""
        raise NotImplementedError

    def word(self, operation: Any) -> str | None:
        """What `summary` lists as fused with the producer."""
        return None
