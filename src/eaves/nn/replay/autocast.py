"""Autocast casts each operand of a linear layer or a convolution by itself. A trace shows where one cast would do."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from eaves.nn.fusion import sizes
from eaves.nn.fusion.operations.elementwise import MOST_LAYERS_OF_A_CAST, to_autocast_type
from eaves.nn.fusion.operations.linear import transposed_linear
from eaves.nn.fusion.operations.resize import Interpolate
from eaves.nn.inputs import HALVES
from eaves.nn.replay.nodes import (
    apply_edits,
    arguments,
    convolution_after,
    example_of,
    has_one_mode,
    is_steady,
    only_user,
    replace_with,
)

_LAYERS = (functional.linear, transposed_linear, torch.conv1d, torch.conv2d, torch.conv3d)


def half_types(graph: fx.Graph) -> dict[int, torch.dtype]:
    """For each trained float32 weight that autocast would cast, its index among the inputs and the type of that cast.

    A weight with several consumers is left out, since its gradients may have to be added in float32.
    """
    found = {}
    for index, weight in enumerate(graph.find_nodes(op="placeholder")):
        layer = only_user(weight)
        if layer is not None and layer.target in _LAYERS and weight in layer.args[1:3] and is_steady(weight):
            given, wanted = example_of(weight), example_of(layer).dtype
            if given.dtype is torch.float32 and given.requires_grad and wanted in HALVES:
                found[index] = wanted
    return found


def cast_early(graph: fx.Graph) -> None:
    apply_edits(graph, _share_cast, _cast_before_joining, _resize_in_half)


def _share_cast(x: fx.Node) -> None:
    """Several linear layers under autocast are the only consumers of a float32 tensor."""
    layers = sorted(x.users)
    are_linear = all(
        each.target is functional.linear and each.args[:1] == (x,) and x not in each.args[1:] for each in layers
    )
    if len(layers) < 2 or not are_linear or example_of(x).dtype is not torch.float32:
        return
    if all(example_of(each).dtype in HALVES for each in layers) and has_one_mode(layers[0], layers[-1]):
        for position, layer in enumerate(layers):
            if position % MOST_LAYERS_OF_A_CAST == 0:
                with x.graph.inserting_before(layer):
                    cast = x.graph.call_function(to_autocast_type, (x,))
            layer.replace_input_with(x, cast)


def _half_type_after(node: fx.Node) -> Any:
    """The type to which a convolution will cast the result, if nothing else reads it."""
    layer = convolution_after(node)
    return example_of(layer).dtype if layer is not None and example_of(layer).dtype in HALVES else None


def _cast_before_joining(joined: fx.Node) -> None:
    """A cast of each part gives the values that a cast of the whole does, and the half parts are never widened."""
    match arguments(joined, "cat", "dim"), _half_type_after(joined):
        case [[*parts], *rest], torch.dtype() as dtype if example_of(joined).dtype is torch.float32:
            replace_with(joined, _join_as, dtype, parts, *rest)


def _join_as(dtype: torch.dtype, parts: list[Tensor], *dim: int) -> Tensor:
    return torch.cat([part.to(dtype) for part in parts], *dim)


def _resize_in_half(resized: fx.Node) -> None:
    """On a GPU, autocast makes a resized image float32. The kernel computes in that type, and rounds once."""
    if resized.target is not functional.interpolate or len(resized.all_input_nodes) != 1:
        return
    user = only_user(resized)
    is_joined = user is not None and user.target is _join_as
    dtype = user.args[0] if is_joined else _half_type_after(resized)
    if dtype is None:
        return
    (source,), operation = resized.all_input_nodes, Interpolate(*resized.args, **resized.kwargs)
    x = example_of(source)
    if is_joined and is_steady(source) and operation.is_copy_of(x):
        resized.replace_all_uses_with(source)
        resized.graph.erase_node(resized)
    elif x.device.type == sizes.DEVICE_TYPE and operation.result_size(x) is not None:
        replace_with(resized, _resize_as, dtype, *resized.args, **resized.kwargs)


def _resize_as(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    operation = Interpolate(*args, **kwargs)
    return operation.resize(operation.x, dtype)
