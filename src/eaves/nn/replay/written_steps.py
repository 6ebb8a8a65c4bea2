"""Finds the norms, activations and other layers that a traced graph spells out, and makes each one call.

Rewritten code knows a norm by its module and a rotary embedding by its function. A trace has neither, but shows every
step with its shape and type, and every consumer of each result.
"""

import math
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from eaves.nn.fusion import sizes
from eaves.nn.fusion.operations.depthwise import padded_conv2d
from eaves.nn.fusion.operations.layer_norm import SMALLEST_EPS, written_rms_norm
from eaves.nn.fusion.operations.linear import transposed_linear
from eaves.nn.fusion.operations.written_activation import activation_of, written_activation
from eaves.nn.replay.nodes import (
    apply_edits,
    arguments,
    convolution_after,
    either_way,
    example_of,
    has_one_mode,
    is_steady,
    only_user,
    replace_with,
)
from eaves.ops import fused
from eaves.runtime.view import memory_order

_NORMALIZE_EPS = 1e-12
_SMOOTH_STEPS = ("add", "mul", "truediv", "pow", "tanh", "sigmoid", "erf")


def gather(graph: fx.Graph) -> None:
    apply_edits(
        graph, _rms_norm, _channel_norm, _rotary_embedding, _padded_convolution, _activation, _transposed_linear
    )


def is_hidden(node: fx.Node) -> bool:
    """Whether only sums and norms read a result. None of those writes to it or hands it on."""
    return all(
        user.target in (operator.add, functional.layer_norm, functional.rms_norm, written_rms_norm)
        for user in node.users
    )


# The patterns. Each is given any node, and replaces what it finds there.


def _rms_norm(product: fx.Node) -> None:
    """`x * rsqrt(mean(x ** 2) + eps)`, and the weight and the bias after it."""
    for x, root in either_way(product, "mul"):
        match arguments(root, "rsqrt"), arguments(root, "pow"):
            case ([total], _) | (_, [total, -0.5]):
                pass
            case _:
                continue
        for mean, eps in either_way(total, "add"):
            match arguments(mean, "mean", "dim", "keepdim"):
                case [squares, int(axis), True] if (
                    isinstance(eps, float) and example_of(squares).dtype is not torch.half
                ):
                    match arguments(squares, "pow"), arguments(squares, "square"):
                        case ([squared, 2], _) | (_, [squared]) if _narrowest(squared) is _narrowest(x):
                            return _replace_norm(_narrowest(x), product, axis, eps)
    return None


def _channel_norm(unit: fx.Node) -> None:
    """`normalize(x) * sqrt(channels)`, which is an RMS norm whose eps is next to nothing."""
    match arguments(unit, "normalize", "dim"):
        case [x, int(axis)] if "dim" in unit.kwargs and example_of(x).dtype is not torch.half:
            width, last = example_of(x).shape[axis], _after_casts(unit)
            for _, scale in either_way(only_user(last), "mul"):
                if isinstance(scale, float) and math.isclose(scale, width**0.5, rel_tol=1e-12):
                    return _replace_norm(_narrowest(x), only_user(last), axis, _NORMALIZE_EPS**2 / width)
    return None


def _replace_norm(x: fx.Node, last: fx.Node, axis: int, eps: float) -> None:
    example = example_of(x)
    axis, parameters = axis % example.ndim, []
    channels = [length if each == axis else 1 for each, length in enumerate(example.shape)]
    for name in ("mul", "add"):
        last, parameter = _after_casts(last), None
        for first, second in either_way(only_user(last), name):
            is_vector = is_steady(second) and _padded(example_of(second), example.ndim) == channels
            if first is last and (is_vector or (name == "add" and second == 0)):
                last, parameter = only_user(last), second if is_vector else None
                break
        parameters.append(parameter)
    last = _after_casts(last)
    if is_steady(x) and SMALLEST_EPS <= eps <= 1 and (axis or example.ndim == 1):
        kept_axis = None if axis == example.ndim - 1 else axis
        _replace(last, written_rms_norm, x, *parameters, eps, kept_axis, example.dtype, example_of(last).dtype)


def _rotary_embedding(total: fx.Node) -> None:
    """`x * cos + cat((-high, low), -1) * sin`, for the two halves of the last axis of x."""
    terms = [arguments(term, "mul") for term in arguments(total, "add") or ()]
    match terms:
        case [[x, cos], [turned, sin]] if all(map(is_steady, (x, cos, sin))):
            x = _narrowest(x)
            example, tables = example_of(x), [example_of(cos), example_of(sin)]
        case _:
            return
    match arguments(turned, "cat", "dim"):
        case [[negated, low], int(axis)] if axis in (-1, example.ndim - 1):
            half, (high,) = example.shape[-1] // 2, arguments(negated, "neg") or [None]
        case _:
            return
    match arguments(low, "getitem"), arguments(high, "getitem"):
        case [of_low, first], [of_high, second] if _narrowest(of_low) is x and _narrowest(of_high) is x:
            are_halves = (first, second) == ((..., slice(None, half)), (..., slice(half, None)))
        case _:
            return
    takes_tables = all(not table.requires_grad and fused.can_rotate(example, table.shape) for table in tables)
    if are_halves and takes_tables and example.device.type == sizes.DEVICE_TYPE:
        last = _after_casts(total)
        _replace(last, fused.rotate, x, cos, sin, example_of(last).dtype)


def _padded_convolution(padded: fx.Node) -> None:
    """`F.pad` with zeros, and a depthwise convolution directly after it."""
    layer = convolution_after(padded)
    match arguments(padded, "pad", "mode", "value"):
        case [x, [_, _, _, _] as sides, *fill] if layer is padded.next and len(layer.args) > 1:
            adds_zeros = all(each in ("constant", 0, None) for each in fill) and min(sides) >= 0
            if adds_zeros and example_of(layer.args[1]).shape[1] == 1:
                replace_with(layer, padded_conv2d, x, tuple(sides), *layer.args[1:], **layer.kwargs)
                padded.graph.erase_node(padded)


def _activation(x: fx.Node) -> None:
    """`x * gate(x)` in steps that read only x and numbers, if that gives the values of an activation."""
    steps = [x]
    for step in steps if len(x.users) > 1 else ():
        for user in step.users:
            is_smooth = any(arguments(user, name) for name in _SMOOTH_STEPS)
            if is_smooth and user not in steps and all(each in steps for each in user.all_input_nodes):
                steps.append(user)
    for count, last in enumerate(steps, 1):
        is_product = last is not x and arguments(last, "mul") and len(last.all_input_nodes) == 2
        if is_product and (activation := activation_of(partial(_result_of, steps[:count]))):
            widens = example_of(last).dtype is not example_of(x).dtype
            return _replace(last, written_activation, x, activation.name, widens)
    return None


def _transposed_linear(result: fx.Node) -> None:
    """`addmm(bias, x.view(-1, features), weight).view(*x.shape[:-1], -1)`."""
    product, *_ = arguments(result, "view") or [None]
    match arguments(product, "addmm"):
        case [bias, rows, weight] if only_user(product) is result and example_of(bias).ndim == 1:
            x, *_ = arguments(rows, "view") or [None]
        case _:
            return
    if not (all(map(is_steady, (x, weight, bias))) and example_of(x).ndim):
        return
    (*leading, features), width = example_of(x).shape, len(example_of(bias))
    if example_of(weight).shape == (features, width) and example_of(result).shape == (*leading, width):
        _replace(result, transposed_linear, x, weight, bias)


# Reading and editing the graph.


def _result_of(steps: list[Any], x: Tensor) -> Tensor:
    """The value of the last step, where the first one is x."""
    values = {steps[0]: x}
    for step in steps[1:]:
        function = getattr(Tensor, step.target) if step.op == "call_method" else step.target
        values[step] = function(*fx.map_arg(step.args, values.__getitem__))
    return values[steps[-1]]


def _source_of_cast(node: Any) -> Any:
    """The tensor of which a node is another type, or None."""
    if not (is_steady(node) and node.op == "call_method" and node.target in ("to", "float", "type_as")):
        return None
    source = node.args[0]
    is_cast = is_steady(source) and node.kwargs.keys() <= {"dtype"} and len(node.args) <= 2
    return source if is_cast else None


def _narrowest(node: Any) -> Any:
    """The tensor behind any casts that lose nothing."""
    source = _source_of_cast(node)
    is_exact = (
        source is not None
        and torch.promote_types(example_of(source).dtype, example_of(node).dtype) is example_of(node).dtype
    )
    return _narrowest(source) if is_exact else node


def _after_casts(node: fx.Node) -> fx.Node:
    user = only_user(node)
    return _after_casts(user) if _source_of_cast(user) is node else node


def _padded(example: Tensor, ndim: int) -> list[int]:
    return [*[1] * (ndim - example.ndim), *example.shape]


def _replace(last: fx.Node, function: Any, x: fx.Node, *others: Any) -> None:
    """Put a call in the place of the steps from x to `last`. Its result has the memory order of x."""
    inputs, steps = [x, *others], [last]
    for step in steps:
        # The other argument of `type_as` gives only its type.
        read: Any = [step.args[0]] if _source_of_cast(step) else step.all_input_nodes
        steps += [each for each in read if each not in inputs and each not in steps]
    orders = [memory_order(each.shape, each.stride()) for each in (example_of(x), example_of(last))]
    if orders[0] != orders[1] or not has_one_mode(min(step for step in steps if x in step.all_input_nodes), last):
        return
    replace_with(last, function, *inputs)
    for step in sorted(steps[1:], reverse=True):
        if not step.users:
            step.graph.erase_node(step)
