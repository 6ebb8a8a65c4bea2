"""The autograd graph that a capture keeps, from its results back to its inputs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from eaves.nn.replay import internals


class _Borrowed(torch.autograd.Function):
    """A result with its history, but without a hold on its memory."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return internals.borrow(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Derivative:
    """Results and inputs are named by their places in the capture's lists."""

    def __init__(self, results: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        edges = {
            index: GradientEdge(result.grad_fn, result.output_nr)
            for index, result in enumerate(results)
            if result.grad_fn is not None
        }
        with torch.enable_grad():
            self.roots: dict[int, Tensor] = {index: _Borrowed.apply(results[index]) for index in edges}
        reached = _edges_below([edge.node for edge in edges.values()])
        inner = [index for index, edge in edges.items() if (edge.node, edge.output_nr) in reached]
        self.inner = sorted(inner, key=lambda index: internals.creation_order(edges[index].node))
        """The results that others were computed from, as logits lead to a loss. The earliest comes first."""
        self.final = [index for index in edges if index not in inner]
        variables = {id(node.variable) for node, _ in reached if hasattr(node, "variable")}
        self.leaves = {index: tensor for index, tensor in enumerate(inputs) if id(tensor) in variables}
        """The inputs that some result depends on."""
        self._edges = edges

    def likely_results(self) -> frozenset[int]:
        """Which results the caller's loss will use, as a guess: a model that gives a scalar has computed the loss."""
        scalars = [index for index in self.final if self.roots[index].ndim == 0]
        return frozenset(scalars or self.final)

    def of_leaves(self, seeds: Mapping[int, Tensor], totals: Collection[int] = ()) -> dict[int, Tensor | None]:
        """Run backward from Python. It changes nothing that was saved, so it can be repeated.

        Args:
            seeds: The gradients of some of the results.
            totals: The inner results whose seeds already include what reaches them from later results.
        """
        return dict(zip(self.leaves, self._run(seeds, totals, list(self.leaves.values())), strict=True))

    def of_result(self, index: int, seeds: Mapping[int, Tensor], totals: Collection[int]) -> Tensor | None:
        """As `of_leaves`, for the gradient that reaches an inner result."""
        return self._run(seeds, totals, [self._edges[index]])[0]

    def _run(self, seeds: Mapping[int, Tensor], totals: Collection[int], targets: list[Any]) -> Sequence[Tensor | None]:
        if not seeds or not targets:
            return [None] * len(targets)
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for index in seeds.keys() & totals:
                edge = self._edges[index]
                stack.enter_context(edge.node.register_prehook(partial(_replace, edge.output_nr, seeds[index])))
            roots = [self.roots[index] for index in seeds]
            return torch.autograd.grad(roots, targets, list(seeds.values()), retain_graph=True, allow_unused=True)


def _replace(place: int, gradient: Tensor, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (*gradients[:place], gradient, *gradients[place + 1 :])


def _edges_below(nodes: list[Any]) -> set[tuple[Any, int]]:
    edges, seen = set(), set(nodes)
    while nodes:
        for node, place in nodes.pop().next_functions:
            if node is not None:
                edges.add((node, place))
                if node not in seen:
                    seen.add(node)
                    nodes.append(node)
    return edges
