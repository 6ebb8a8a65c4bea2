"""What every reader of a traced graph needs to know of its nodes."""

from typing import Any

from torch import fx

CHECKPOINT = "tag_activation_checkpoint"
"""The name of the operator that calls a checkpointed part of the graph."""


def example_of(node: object) -> Any:
    """Dynamo's stand-in for a node's result, which has a shape and a type but no data."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None
