"""Leaves out the steps that only copy a tensor. A trace shows that nothing writes to the tensor or to the copy."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from eaves.nn.replay.nodes import arguments, convolution_after, example_of, is_steady, only_user


def drop_needless_steps(graph: fx.Graph) -> None:
    # The caller would notice a result that shares memory, and an input may change without a count, as statistics do.
    outside = [*graph.output_node().all_input_nodes, *graph.find_nodes(op="placeholder")]
    seen = {example.untyped_storage() for example in map(example_of, outside) if isinstance(example, Tensor)}
    for node in reversed(list(graph.nodes)):
        x: Any = node.args[0] if node.args else None
        if not (is_steady(node) and is_steady(x) and example_of(node).requires_grad == example_of(x).requires_grad):
            continue
        is_private = seen.isdisjoint(example_of(each).untyped_storage() for each in (node, x))
        if is_private and (_is_clone(node, x) or _is_undone(node, x) or _is_for_attention(node, x)):
            node.replace_all_uses_with(x)
            graph.erase_node(node)


def _is_clone(node: fx.Node, x: fx.Node) -> bool:
    """Options that are switched off leave such steps behind: a scale of 1, a padding of 0, or the same shape."""
    result, given = example_of(node), example_of(x)
    if (result.dtype, result.shape, result.stride()) != (given.dtype, given.shape, given.stride()):
        return False
    match arguments(node, "truediv") or arguments(node, "mul"), arguments(node, "pad", "mode", "value"):
        case [_, int() | float() as scale], _:
            return scale == 1
        case _, [_, [*sides], *_]:
            return all(side == 0 for side in sides)
    return arguments(node, "reshape") is not None


def _is_undone(node: fx.Node, x: fx.Node) -> bool:
    """Whether channels-last images are made contiguous for a convolution that makes them channels-last again."""
    layer = convolution_after(node, "interpolate", "cat") if arguments(node, "contiguous") else None
    return layer is not None and all(
        example_of(each).is_contiguous(memory_format=torch.channels_last) and not example_of(each).is_contiguous()
        for each in (x, layer)
    )


def _is_for_attention(node: fx.Node, x: fx.Node) -> bool:
    """Whether heads are made contiguous for attention, whose kernels also take them interleaved.

    Attention's result may then have interleaved heads too, so the model must be about to give it that layout anyway.
    """
    attention, heads = only_user(node), example_of(x)
    if arguments(node, "contiguous") != [x] or attention is None or node not in attention.args[:3]:
        return False
    if attention.target is not functional.scaled_dot_product_attention or heads.ndim != 4 or heads.storage_offset():
        return False
    swapped = only_user(attention)
    if arguments(swapped, "transpose") not in ([attention, 1, 2], [attention, 2, 1]):
        return False
    joined = only_user(swapped)
    is_joined = (
        any(arguments(joined, name) for name in ("contiguous", "reshape")) and example_of(joined).is_contiguous()
    )
    return is_joined and heads.transpose(1, 2).is_contiguous()
