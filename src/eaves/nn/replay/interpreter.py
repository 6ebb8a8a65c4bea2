"""Runs a program's operations through the evaluator, as rewritten code does, so that they get all of its fusions.

This runs only at warm-up and capture, where its cost on the host does not matter.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from eaves.nn.fusion import sizes
from eaves.nn.fusion.evaluator import Evaluator
from eaves.nn.fusion.graph import Value
from eaves.nn.replay import written_steps
from eaves.nn.replay.nodes import CHECKPOINT
from eaves.nn.replay.program import Program


def run(program: Program, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _run(program.graph, program, inputs)


def _run(module: fx.GraphModule, program: Program, inputs: Sequence[Tensor]) -> Any:
    with sizes.for_capture():
        return _Interpreter(module, program).run(inputs)


class _Interpreter:
    def __init__(self, module: fx.GraphModule, program: Program) -> None:
        self._module, self._program, self._evaluator = module, program, Evaluator()
        self._values: dict[fx.Node, Any] = {}
        uses: list[fx.Node] = []
        fx.map_arg([(node.args, node.kwargs) for node in module.graph.nodes], uses.append)
        self._uses_left = Counter(uses)

    def run(self, inputs: Sequence[Tensor]) -> Any:
        graph = self._module.graph
        self._values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                self._values[node] = self._step(node)
                if node.target is operator.add and type(self._values[node]) is Value:
                    self._values[node].is_hidden = written_steps.is_hidden(node)
                if not node.users:
                    del self._values[node]
        self._evaluator.flush()
        return self._real(graph.output_node().args[0])

    def _step(self, node: Any) -> Any:
        evaluator, target = self._evaluator, node.target
        if node.op == "get_attr":
            return operator.attrgetter(target)(self._module)
        if node in self._program.constants:
            return self._program.constants[node].clone()
        if str(target) == CHECKPOINT:
            return self._checkpoint(*node.args)
        args = [self._operand(each) for each in node.args]
        kwargs = {name: self._operand(each) for name, each in node.kwargs.items()}
        if node.op == "call_method":
            return evaluator.call(evaluator.method(args[0], target), *args[1:], **kwargs)
        name = getattr(target, "__name__", "")
        if len(args) == 2 and getattr(operator, name, None) is target:
            return evaluator.operate(name, *args)
        return evaluator.call(target, *args, **kwargs)

    def _operand(self, argument: Any) -> Any:
        """An argument for the evaluator. Its operation may still be pending, unless it lies in a container."""
        if not isinstance(argument, fx.Node):
            return self._real(argument)
        self._uses_left[argument] -= 1
        if self._uses_left[argument]:
            return self._evaluator.share(self._values[argument])
        return self._values.pop(argument)

    def _real(self, argument: Any) -> Any:
        real = fx.map_arg(argument, lambda node: self._evaluator.unwrap(self._operand(node)))
        return list(real) if isinstance(real, list) else real  # The lists of fx are a subclass.

    def _checkpoint(self, body: fx.Node, *operands: fx.Node) -> Any:
        """As in the model's own code, the activations are the checkpoint's arguments, and the weights are not."""
        self._evaluator.flush()
        module, program = self._real(body), self._program
        weights = {each: self._real(each) for each in operands if each.op == "placeholder"}
        computed = [each for each in operands if each not in weights]

        def run_body(*activations: Tensor) -> Any:
            values = weights | dict(zip(computed, activations, strict=True))
            return _run(module, program, [values[each] for each in operands])

        return checkpoint(run_body, *self._real(computed), use_reentrant=False, preserve_rng_state=False)
