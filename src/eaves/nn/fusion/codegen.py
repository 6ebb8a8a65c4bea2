"""Writing a block's fused forward: each graph behind its guards, and the original forward behind them all."""

import functools
import inspect
import math
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.module import _has_any_global_hook

PREFIX = "eaves_"  # Keeps generated names apart from the forward's own parameters.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Constants:
    """The globals of a generated forward. `constants[value]` is the source text for the value."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def __getitem__(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if type(value) is tuple:
            return f"({''.join(f'{self[item]}, ' for item in value)})"
        name = self._names.setdefault(id(value), f"{PREFIX}constant{len(self._names)}")
        self.namespace[name] = value
        return name


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def write_branch(guards: list[str], graph: fx.Graph, constants: Constants) -> str:
    """The `if` statement that runs one graph."""
    conditions = "\n        and ".join(dict.fromkeys(guards))
    statements = "".join(f"        {statement}\n" for statement in _statements(graph, constants))
    return f"    if (\n        {conditions}\n    ):\n{statements}"


def write_forward(block_class: type[nn.Module], branches: list[str], constants: Constants) -> str:
    """A forward with the original's parameters. The graphs hold for tensors, with every option at its default."""
    parameters = list(inspect.signature(block_class.forward, follow_wrapped=False).parameters.values())
    conditions = [f"not {constants[_has_any_global_hook]}()"]
    for p in parameters[1:]:
        if is_required(p):
            conditions.append(f"{constants[isinstance]}({p.name}, {constants[Tensor]})")
        elif p.default is p.empty:
            conditions.append(f"not {p.name}")
        elif p.default is None or isinstance(p.default, bool):
            conditions.append(f"{p.name} is {p.default}")
        else:
            same_type = f"{constants[type]}({p.name}) is {constants[type(p.default)]}"
            conditions.append(f"{same_type} and {p.name} == {constants[p.default]}")
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in parameters]
    arguments = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in bare)
    original = f"return {constants[block_class]}.forward({arguments})\n"
    return (
        f"def forward{inspect.Signature(bare)}:\n"
        f"    if not ({' and '.join(conditions)}):\n        {original}"
        f"{''.join(branches)}    {original}"
    )


def compile_forward(block_class: type[nn.Module], source: str, constants: Constants) -> types.FunctionType:
    namespace = dict(constants.namespace)
    exec(compile(source, f"<fused forward of {block_class.__qualname__}>", "exec"), namespace)
    forward, original = namespace["forward"], block_class.forward
    forward.__defaults__, forward.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    functools.update_wrapper(forward, original)
    return forward


def _statements(graph: fx.Graph, constants: Constants) -> Iterator[str]:
    # torch.fx's own generator finds functions again by name, and turns `b = iadd(a, 1)` into a rebinding of `a`.
    names = {
        node: str(node.target) if node.op == "placeholder" else f"{PREFIX}value{position}"
        for position, node in enumerate(graph.nodes)
    }

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, tuple):
            return f"({''.join(f'{text(item)}, ' for item in value)})"
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{text(key)}: {text(item)}' for key, item in value.items())}}}"
        if isinstance(value, slice):
            return f"{constants[slice]}{text((value.start, value.stop, value.step))}"
        return constants[value]

    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        arguments = [*map(text, node.args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        if node.op == "output":
            yield f"return {arguments[0]}"
            return
        if node.op == "get_attr":
            yield f"{names[node]} = {node.target}"
        elif node.op == "call_method":
            yield f"{names[node]} = {arguments[0]}.{node.target}({', '.join(arguments[1:])})"
        else:
            callee = node.target if node.op == "call_module" else constants[node.target]
            yield f"{names[node]} = {callee}({', '.join(arguments)})"
        # Free each tensor after its last use, as rebinding a variable did in the original.
        if dead := [value for value in (*node.all_input_nodes, node) if max(value.users, default=node) is node]:
            yield f"del {', '.join(names[value] for value in dead)}"
