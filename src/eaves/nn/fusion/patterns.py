"""Finding batch norm + add + activation in a trace, and putting one call in their place."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from eaves.nn.batch_norm import ACTIVATIONS, BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from eaves.nn.fusion.tracing import Path, Trace, is_standard
from eaves.nn.fusion.values import Place

_BATCH_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm)
_RETURN_NEW_TENSORS = (*_BATCH_NORMS, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)

# By a node's target: a function, or the name of a tensor method.
_ADDS: dict[Any, Callable[[Any, Any], Any]] = {
    operator.add: operator.add,
    operator.iadd: operator.iadd,
    torch.add: torch.add,
    "add": torch.add,
    "add_": operator.iadd,
}
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys([functional.relu, torch.relu, torch.relu_, "relu", "relu_"], "relu"),
    functional.silu: "silu",
}
_IN_PLACE = (operator.iadd, "add_", torch.relu_, "relu_")


@dataclass
class Pattern:
    """A batch norm, and what can be done in the same call."""

    norm: fx.Node
    add: fx.Node | None = None
    activation: fx.Node | None = None
    private: list[fx.Node] = field(default_factory=list)  # Layers whose results must be seen by nobody else.
    overtaken: list[fx.Node] = field(default_factory=list)  # What will now run before the batch norm.
    obstacle: str = "no add, ReLU or SiLU follows it"

    @property
    def place(self) -> Place:
        return self.norm.meta["place"]

    @property
    def nodes(self) -> list[fx.Node]:
        return [node for node in (self.norm, self.add, self.activation) if node is not None]

    @property
    def is_fusable(self) -> bool:
        return len(self.nodes) > 1

    @property
    def lies_in_one_child(self) -> bool:
        """If so, that child fuses it for itself."""
        outermost = {node.meta["scope"][:1] for node in self.nodes}
        return len(outermost) == 1 and outermost != {()}

    @property
    def children_to_inline(self) -> set[Path]:
        return {path for node in self.nodes + self.private + self.overtaken for path in node.meta["scope"]}

    def __str__(self) -> str:
        parts = [self.place.name, self.add and "add", self.activation and _ACTIVATIONS[self.activation.target]]
        return " + ".join(part for part in parts if isinstance(part, str))


def find_patterns(trace: Trace) -> list[Pattern]:
    """One pattern, fusable or not, for each call of a batch norm."""
    patterns = [Pattern(node) for node in trace.graph.nodes if _is_layer(node, _BATCH_NORMS)]
    for pattern in patterns:
        if len(pattern.norm.args) != 1 or pattern.norm.kwargs:
            pattern.obstacle = "it is already called with options"
            continue
        consumer = _sole_consumer(pattern.norm)
        if consumer is None:
            pattern.obstacle = "its result does not have exactly one consumer"
        elif consumer.target in _ADDS and _take_add(pattern, consumer, trace):
            consumer = _sole_consumer(consumer)
        if consumer is not None and _can_take_activation(pattern, consumer):
            pattern.activation = consumer
    return patterns


def rewrite(trace: Trace, pattern: Pattern) -> None:
    """Replace the pattern's nodes with one call, where its add or else its batch norm stood."""
    graph, norm, add = trace.graph, pattern.norm, pattern.add
    activation = None if pattern.activation is None else _ACTIVATIONS[pattern.activation.target]
    for node in (norm, *pattern.private):
        trace.bypass(node.meta["place"])
    with graph.inserting_before(add or norm):
        module = graph.create_node("get_attr", pattern.place.variable)
        if add is None:
            fused = graph.call_method("forward", (module, *norm.args), {"activation": activation})
        else:
            residual_first = add.args[1] is norm
            residual = add.args[0 if residual_first else 1]
            arguments: Any = (module, *norm.args, residual, _ADDS[add.target], residual_first, activation)
            fused = graph.call_function(normalize_and_add, arguments)
    pattern.nodes[-1].replace_all_uses_with(fused)
    for node in reversed(pattern.nodes):
        graph.erase_node(node)


def normalize_and_add(
    norm: nn.Module, x: Tensor, residual: Any, add: Callable[..., Tensor], residual_first: bool, activation: str | None
) -> Tensor:
    """Run fused, unless the add broadcasts, promotes the type or decides the memory order."""
    if (
        isinstance(residual, Tensor)
        and residual.layout is torch.strided
        and residual.dtype == x.dtype
        and residual.shape == x.shape
        and residual.device == x.device
        and type(residual) is type(x)
        and (not residual_first or residual.stride() == x.stride())
    ):
        return norm.forward(x, residual=residual, activation=activation)
    z = norm.forward(x)
    return ACTIVATIONS[activation](add(residual, z) if residual_first else add(z, residual))


def _sole_consumer(tensor: fx.Node) -> fx.Node | None:
    if not tensor.users:
        return None
    first, *later = sorted(tensor.users)
    if _overwrites(first, tensor):
        # After `y.relu_()`, whoever names `y` gets the result of that call.
        for user in later:
            user.replace_input_with(tensor, first)
    return first if len(tensor.users) == 1 else None


def _overwrites(node: fx.Node, tensor: fx.Node) -> bool:
    flagged = node.target in _ACTIVATIONS and (node.kwargs.get("inplace") is True or node.args[1:] == (True,))
    return (flagged or node.target in _IN_PLACE) and node.args[:1] == (tensor,)


def _take_add(pattern: Pattern, add: fx.Node, trace: Trace) -> bool:
    norm = pattern.norm
    others = [operand for operand in add.args if operand is not norm]
    if add.kwargs or len(add.args) != 2 or len(others) != 1 or not isinstance(residual := others[0], fx.Node):
        pattern.obstacle = "the add that follows is not a plain sum of two tensors"
        return False
    if pattern.place.module in trace.inspected:
        pattern.obstacle = "the forward also reads its tensors"
        return False
    private = []
    if _overwrites(add, residual):
        if not _is_private(residual):
            pattern.obstacle = "it is added in place to a tensor that may be in use elsewhere"
            return False
        private.append(residual)
    if overtaken := _between(norm, add):
        # Batch norms keep their order: they may share statistics, and ranks must agree on the order of collectives.
        if any(_is_any_batch_norm(node) for node in overtaken):
            pattern.obstacle = "another batch norm runs between it and the add"
            return False
        (x,) = norm.args
        if not (isinstance(x, fx.Node) and _is_private(x) and all(map(is_standard, overtaken))):
            pattern.obstacle = "what runs between it and the add might change its input"
            return False
        private.append(x)
    pattern.add, pattern.private, pattern.overtaken = add, private, overtaken
    return True


def _can_take_activation(pattern: Pattern, node: fx.Node) -> bool:
    last = pattern.nodes[-1]
    if node.target not in _ACTIVATIONS or node.args[:1] != (last,) or node.all_input_nodes != [last]:
        return False
    if any(other.op == "call_function" and not is_standard(other) for other in _between(last, node)):
        pattern.obstacle = "a function, which might switch gradients off, runs between it and the activation"
        return False
    if pattern.add is not None and _ACTIVATIONS[node.target] == "silu":
        # SiLU's backward reads the residual again, so nothing may overwrite that later.
        return not any(user > pattern.add for operand in pattern.add.all_input_nodes for user in operand.users)
    return True


def _is_layer(node: fx.Node, classes: tuple[type, ...]) -> bool:
    return node.op == "call_module" and type(node.meta["place"].module) in classes


def _is_any_batch_norm(node: fx.Node) -> bool:
    return node.op == "call_module" and isinstance(node.meta["place"].module, _BatchNorm)


def _is_private(node: fx.Node) -> bool:
    return _is_layer(node, _RETURN_NEW_TENSORS) and len(node.users) == 1


def _between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes
