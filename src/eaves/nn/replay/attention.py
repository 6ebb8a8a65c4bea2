"""Drops the attention masks that a model makes only because it is being traced.

`transformers` looks at its masks, and leaves out one that hides nothing or is plainly causal. It cannot look while it
is traced, so a trace has them all, and attention then takes two to three times as long.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from eaves.nn.inputs import HALVES
from eaves.nn.replay import internals
from eaves.nn.replay.nodes import CHECKPOINT, example_of

_REPEATABLE = frozenset(
    (
        *("arange", "ones", "new_ones", "getitem", "unsqueeze", "expand", "to"),
        *("add", "sub", "diff", "cumsum", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "tril"),
        *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__and__", "__or__"),
    )
)
"""The steps from which masks are made. Each gives the same result at every call."""
_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))


def drop_needless_masks(module: fx.GraphModule, known: Mapping[fx.Node, Tensor | None] | None = None) -> None:
    """`known` has the inputs of a checkpoint's body that are constant."""
    constants = dict(known or {})
    for node in list(module.graph.nodes):
        if node.target is functional.scaled_dot_product_attention and len(node.args) == 3:
            mask = _constant(node.kwargs.get("attn_mask"), constants)
            if mask is not None and mask.dtype is torch.bool and not node.kwargs.get("is_causal"):
                _drop_mask(node, mask)
        elif str(node.target) == CHECKPOINT:
            body = getattr(module, node.args[0].target)
            operands = [_constant(each, constants) for each in node.args[1:]]
            drop_needless_masks(body, dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)))
    for node in sorted((each for each, value in constants.items() if value is not None), reverse=True):
        if not node.users and node.op != "placeholder":
            module.graph.erase_node(node)


def _constant(node: Any, constants: dict[fx.Node, Tensor | None]) -> Tensor | None:
    """The value of a node that depends on no input, and that nothing writes to."""
    if not isinstance(node, fx.Node):
        return None
    if node not in constants:
        constants[node], example = None, example_of(node)
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", None)
        is_steady = (
            isinstance(example, Tensor) and not example.is_floating_point() and not internals.version_of(example)
        )
        is_repeatable = is_steady and name in _REPEATABLE
        if is_repeatable and all(_constant(each, constants) is not None for each in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            function: Any = getattr(Tensor, str(name)) if node.op == "call_method" else node.target
            constants[node] = function(*args, **kwargs)
    return constants[node]


def _drop_mask(attention: fx.Node, mask: Tensor) -> None:
    queries, keys = (example_of(each).shape[-2] for each in attention.args[:2])
    if not mask.all():
        if not (mask == mask.new_ones(queries, keys).tril()).all():
            return
        attention.update_kwarg("is_causal", True)
    attention.update_kwarg("attn_mask", None)
    _share_heads(attention)


def _share_heads(attention: fx.Node) -> None:
    """Without a mask and in a half type, PyTorch's kernels need no copy of each key and value for each query head."""
    repeats = [_steps_of_repeat(each) for each in attention.args[1:]]
    if all(repeats) and example_of(attention).dtype in HALVES:
        heads = [steps[-1].args[0] for steps in repeats]
        if example_of(heads[0]).shape[:2] == example_of(heads[1]).shape[:2]:
            attention.args = (attention.args[0], *heads)
            attention.update_kwarg("enable_gqa", True)
            for step in dict.fromkeys(step for steps in repeats for step in steps):
                step.graph.erase_node(step)


def _steps_of_repeat(node: Any) -> list[fx.Node]:
    """The steps of `x[:, :, None].expand(...).reshape(...)`, last first, if all that they do is repeat each head."""
    steps = []
    for name in ("reshape", "expand", "getitem"):
        if getattr(node.target, "__name__", node.target) != name or node.op == "placeholder" or len(node.users) != 1:
            return []
        steps.append(node)
        node = node.args[0]
    repeated, expanded, indexed = steps
    if indexed.args[1] != _NEW_AXIS or example_of(expanded).ndim != 5 or example_of(node).ndim != 4:
        return []
    batch, heads, times, length, width = example_of(expanded).shape
    has_shapes = example_of(node).shape == (batch, heads, length, width)
    has_shapes &= example_of(repeated).shape == (batch, heads * times, length, width)
    is_written = any(internals.version_of(example_of(each)) for each in (node, repeated))
    return steps if has_shapes and not is_written else []
