"""Checks that a CUDA graph can stand for a traced graph of operations, and notes what a capture must know of it."""

import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from eaves.nn.fusion.layer_drop import is_draw
from eaves.nn.replay import internals
from eaves.nn.replay.attention import drop_needless_masks
from eaves.nn.replay.autocast import half_types
from eaves.nn.replay.errors import NotWhole
from eaves.nn.replay.nodes import CHECKPOINT, example_of
from eaves.nn.replay.simplify import simplify

_PURE_PACKAGES = ("torch.", "_operator.", "builtins.", "math.", "einops.")
"""The functions of these packages read nothing but their arguments and PyTorch's own modes."""
_STATEFUL_PACKAGES = (
    *("torch.distributed.", "torch.cuda.", "torch.accelerator.", "torch._dynamo."),
    *("torch.autograd.", "torch._C._autograd.", "torch._functorch.", "torch._C._functorch."),
)
_PURE_OPERATORS = (
    *("aten.", "prims.", "eaves.", "torchvision."),
    *(CHECKPOINT, "autograd_function_apply"),
)
_STATEFUL_METHODS = frozenset(
    ("set_", "resize_", "resize_as_", "detach_", "requires_grad_", "retain_grad", "register_hook", "record_stream")
)
"""Each changes something other than a tensor's values, which no replay would change again."""
_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Program:
    """A graph of operations on one device, none of which waits for that device or has an effect in Python."""

    def __init__(self, graph: fx.GraphModule, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.constants: dict[fx.Node, Tensor] = {}
        """What `torch.tensor` would upload. A capture cannot upload, so these are made beforehand."""
        self.has_checkpoint = False
        self._host_draws = _drop_unused_draws(graph.graph)
        for each in graph.modules():
            if isinstance(each, fx.GraphModule):
                for node in each.graph.nodes:
                    self._admit(node)
                simplify(each.graph)
        drop_needless_masks(graph)
        self.inputs: list[Tensor] = [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
        """Dynamo's stand-ins, which have shapes and types but no data."""
        returned: Any = graph.graph.output_node().args[0]
        self.outputs: list[Tensor] = [example_of(node) for node in returned]
        if not self.outputs or not all(isinstance(each, Tensor) for each in (*self.inputs, *self.outputs)):
            raise NotWhole("its graph does not go from tensors to tensors")
        self.written = [index for index, example in enumerate(self.inputs) if internals.version_of(example)]
        """The inputs that it changes in place. PyTorch does not count the updates of running statistics as changes."""
        self.half_types = half_types(graph.graph)
        """For each weight that autocast would cast before every use, the type that it would get."""
        self.is_differentiable = any(output.requires_grad for output in self.outputs)

    def draw_on_host(self) -> None:
        """Advance the host's generator as the model's own code would, since a data loader shuffles with it."""
        for _ in range(self._host_draws):
            torch.rand([])

    def _admit(self, node: fx.Node) -> None:
        example = example_of(node)
        if node.target is torch.empty and example.is_meta and not node.users:
            return
        if problem := _problem_of_step(node) or _problem_of_value(example, self.device):
            places = re.findall(
                r'File "(.*)", line (\d+)', node.stack_trace or next(iter(node.users), node).stack_trace or ""
            )
            raise NotWhole(f"{problem}{where(places)}")
        self.has_checkpoint |= str(node.target) == CHECKPOINT
        if node.target in (torch.tensor, torch.as_tensor, "new_tensor") and not example.requires_grad:
            data = node.args[1:2] if node.op == "call_method" else node.args[:1]
            nodes: list[fx.Node] = []
            fx.map_arg(data, nodes.append)
            if data and not nodes:
                with torch.inference_mode(False):
                    self.constants[node] = torch.tensor(data[0], dtype=example.dtype, device=self.device)


def _drop_unused_draws(graph: fx.Graph) -> int:
    """LayerDrop leaves such steps behind where it is switched off. The result is their number."""
    draws = [node for node in graph.nodes if not node.users and is_draw(node.target, node.args, node.kwargs)]
    for node in draws:
        graph.erase_node(node)
    return len(draws)


def where(stack: Sequence[tuple[str, Any]]) -> str:
    """The innermost of these files and lines that is the model's own code."""
    own = [f" at {file}:{line}" for file, line in stack if not file.startswith(_LIBRARY_FOLDERS)]
    return own[-1] if own else ""


def _problem_of_step(node: fx.Node) -> str | None:
    target: Any = node.target
    if node.op == "call_module":
        return "it calls a module that Dynamo does not look into"
    if node.op == "call_method":
        return f"it calls `{target}`" if target in _STATEFUL_METHODS else None
    if node.op != "call_function":
        return None
    if is_draw(target, node.args, node.kwargs):
        return "it draws a number on the host"
    if str(target) == CHECKPOINT:
        body = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))
        is_plain = node.kwargs.get("use_reentrant") is False and "_checkpoint_context_fn" not in body.meta
        return None if is_plain else "it has a checkpoint that is reentrant or has a `context_fn`"
    if target in (operator.getitem, operator.setitem) and isinstance(example_of(node.args[0]), Tensor):
        indices = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:2]
        if any(isinstance(each, tuple | list | range) for each in indices):
            return "it uploads a list of indices"
    if internals.is_operator(target):
        return None if str(target).startswith(_PURE_OPERATORS) else f"it calls the operator `{target}`"
    name = getattr(target, "__name__", type(target).__name__)
    package = f"{getattr(getattr(target, '__objclass__', target), '__module__', None)}."
    is_pure = package.startswith(_PURE_PACKAGES) and not package.startswith(_STATEFUL_PACKAGES)
    if is_pure and name not in _STATEFUL_METHODS:
        return None
    return "it uses a tensor's `.data`" if name == "_get_data_attr" else f"it calls `{name}`"


def _problem_of_value(example: Any, device: torch.device) -> str | None:
    if isinstance(example, tuple | list):
        return next(filter(None, (_problem_of_value(each, device) for each in example)), None)
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        return "it waits for the GPU to read a value"
    if not isinstance(example, Tensor):
        return None
    if not internals.is_plain_example(example) or example.layout != torch.strided or example.is_quantized:
        return "it has a tensor that is sparse, quantized or of a subclass"
    if example.device != device:
        return f"it has a tensor on {example.device}"
    if not all(isinstance(size, int) for size in example.shape):
        return "it waits for the GPU to learn a size"
    return None
