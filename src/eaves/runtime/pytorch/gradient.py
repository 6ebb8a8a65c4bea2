"""The gradient of an operator whose backward is another operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from eaves.runtime.pytorch.shortcuts import Memo

Tensors = tuple[Any, ...]
Options = tuple[Any, ...]


class Backward(Protocol):
    memo: Memo[Callable[..., Any]]

    def call(self, tensors: Tensors, options: Options) -> Any: ...


@dataclass(frozen=True)
class Gradient:
    """`operator` takes what forward kept, then dy. It gives x's gradient, or a list of those that are wanted."""

    operator: Backward
    options: Callable[..., Options]
    """Its options, from a flag for each tensor that wants a gradient, and then all of forward's arguments."""
    keeps_result: bool = False
    """In place of forward's tensors."""

    def register(self, overload: Any, tensors: int, library: Any) -> None:
        """For calls through the dispatcher."""

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.options = self.options(ctx.needs_input_grad[:tensors], *inputs)
            ctx.save_for_backward(*((output,) if self.keeps_result else inputs[:tensors]))

        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            return spread(self.operator.call((*ctx.saved_tensors, dy), ctx.options), ctx.needs_input_grad)

        torch.library.register_autograd(overload, backward, setup_context=setup, lib=library)

    def recorder(self, name: str) -> Callable[..., Callable[..., Any]]:
        """For eager calls: from `run`, a function of these tensors, to one that autograd records."""
        keeps_result, operator = self.keeps_result, self.operator

        def forward(ctx: Any, step: _Step, *tensors: Any) -> Tensor:
            ctx.step, result = step, step.run(*tensors)
            ctx.save_for_backward(*((result,) if keeps_result else tensors))
            return result

        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            step, tensors = ctx.step, (*ctx.saved_tensors, dy)
            repeat = operator.memo.find(tensors, step.options)
            gradients = operator.call(tensors, step.options) if repeat is None else repeat(*tensors)
            return spread(gradients, ctx.needs_input_grad) if type(gradients) is list else (None, gradients)

        apply = classic_function(name, forward, backward)

        def record(run: Callable[..., Any], tensors: Tensors, options: Options) -> Callable[..., Any]:
            wanted = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
            return partial(apply, _Step(run, self.options(wanted, *tensors, *options)))

        return record


@dataclass(frozen=True, slots=True)
class _Step:
    run: Callable[..., Any]
    options: Options


def spread(gradients: Tensor | list[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """With None in the places of those that were not wanted."""
    listed = gradients if isinstance(gradients, list) else [gradients]
    return tuple([listed[sum(wanted[:place])] if wants else None for place, wants in enumerate(wanted)])


def classic_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an `autograd.Function` without `setup_context`, which is several times cheaper to call.

    It also leaves out the Python that PyTorch puts round both directions, for features that never reach the kernels.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Eaves{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply
