"""Runs a program's operations, at warm-up and at capture."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from eaves.nn.replay.program import CHECKPOINT, Program

original_code = nullcontext


def run(program: Program, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _Interpreter(program.graph, program).run(*inputs)


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, program: Program) -> None:
        super().__init__(graph)
        self.program, self.extra_traceback = program, False

    def run_node(self, node: fx.Node) -> Any:
        if node in self.program.constants:
            return self.program.constants[node].clone()
        if str(node.target) == CHECKPOINT:
            return self._checkpoint(node)
        return super().run_node(node)

    def _checkpoint(self, node: Any) -> Any:
        """As in the model's own code, the activations are the checkpoint's arguments, and the weights are not."""
        body, *operands = node.args
        graph, program = self.env[body], self.program
        weights = {each: self.env[each] for each in operands if each.op == "placeholder"}
        computed = [each for each in operands if each not in weights]

        def run_body(*activations: Tensor) -> Any:
            values = weights | dict(zip(computed, activations, strict=True))
            return _Interpreter(graph, program).run(*(values[each] for each in operands))

        return checkpoint(
            run_body, *(self.env[each] for each in computed), use_reentrant=False, preserve_rng_state=False
        )
