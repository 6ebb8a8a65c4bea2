"""What every reader of a traced graph needs to know of its nodes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from eaves.nn.inputs import HALVES
from eaves.nn.replay import internals

CHECKPOINT = "tag_activation_checkpoint"
"""The name of the operator that calls a checkpointed part of the graph."""
_FLOATS = (*HALVES, torch.float32, torch.float64)
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode")


def example_of(node: object) -> Any:
    """Dynamo's stand-in for a node's result, which has a shape and a type but no data."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_steady(node: Any) -> bool:
    """Whether a node is a tensor of floats that nothing in the graph writes to."""
    example = example_of(node)
    return isinstance(example, Tensor) and example.dtype in _FLOATS and internals.version_of(example) == 0


def arguments(node: Any, name: str, *keywords: str) -> list[Any] | None:
    """Those of a call of PyTorch's function, method or operator of this name, with these keywords in this order."""
    if not is_steady(node):
        return None
    functions = [getattr(home, name, None) for home in (torch, functional, internals.FUNCTIONAL, operator)]
    is_call = (
        node.target == name if node.op == "call_method" else node.op == "call_function" and node.target in functions
    )
    if not (is_call and node.kwargs.keys() <= set(keywords)):
        return None
    return [*node.args, *[node.kwargs[keyword] for keyword in keywords if keyword in node.kwargs]]


def either_way(node: Any, name: str) -> list[list[Any]]:
    """The two operands of a commutative operation, in both orders."""
    operands = arguments(node, name)
    return [operands, operands[::-1]] if operands is not None and len(operands) == 2 else []


def only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def convolution_after(node: fx.Node, *steps: str) -> fx.Node | None:
    """The convolution of images that is the only consumer of a result, at once or after some of these steps."""
    user = only_user(node)
    if not is_steady(node) or user is None:
        return None
    if any(arguments(user, name, *user.kwargs) for name in steps):
        return convolution_after(user, *steps)
    return user if user.target is torch.conv2d and user.args[:1] == (node,) and node not in user.args[1:] else None


def has_one_mode(first: fx.Node, last: fx.Node) -> bool:
    """Whether autograd and autocast stay as they are from one node to a later one."""
    while first is not last and getattr(first.target, "__name__", None) not in _SWITCHES:
        first = first.next
    return first is last


def apply_edits(graph: fx.Graph, *edits: Callable[[fx.Node], None]) -> None:
    """Offer each edit in turn every result that is used, steady and not empty."""
    for edit in edits:
        for node in list(graph.nodes):
            if node.users and is_steady(node) and example_of(node).numel():
                edit(node)


def replace_with(node: fx.Node, function: Any, *args: Any, **kwargs: Any) -> None:
    """Put a call in a node's place. It inherits the node's example."""
    with node.graph.inserting_before(node):
        call = node.graph.call_function(function, args, kwargs)
    call.meta.update(node.meta)
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)
