"""Autograd for a function whose backward is another function. The names in their two schemas wire them together.

Each operand of backward is an operand or a result of forward, under the same name, or `d<result>`: that result's
gradient. Each result of backward that is called `d<tensor>` is the gradient of that tensor of forward. Results that
have a gradient come first; where there are several, the gradient of one that was not used is None.
"""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from eaves.runtime import symbolic
from eaves.runtime.pytorch.private.autograd import autograd_function
from eaves.runtime.pytorch.signature import Call, Options, Run, Signature, Tensors


class Function(Protocol):
    signature: Signature

    def call(self, tensors: Tensors, options: Options) -> Any: ...


class Backward(NamedTuple):
    """How one call of forward is differentiated. It must hold no tensor, since it serves later calls too."""

    function: Function
    options: Options
    omits: tuple[str, ...] = ()
    """The tensors that backward does not need this time. They are not kept, and it gets None."""
    exact: tuple[str, ...] = ()
    """Small results that are kept out of reach of `saved_tensors_hooks`, which may round what they pack."""
    gets_dy: tuple[str, ...] = ()
    """The tensors whose gradient is that of the first result as it is, which backward need not make."""
    takes_dy_as: tuple[str, ...] = ()
    """The tensors of which backward needs only the shape. They are not kept, and it gets that gradient instead."""


Gradient = Callable[[Call, frozenset[str]], Backward]
"""From forward's arguments, and the names of the tensors that want a gradient."""


Names = tuple[str | None, ...]
Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class _Wiring(NamedTuple):
    """A `Backward` with its names turned into positions, so that a call only has to pick from tuples."""

    differentiable: int
    """How many of forward's results have a gradient."""
    aliases_dy: bool
    """Whether dy stands in for a tensor. A fast path takes no tensor twice, so it then gets an alias."""
    pick_saved: Picker
    pick_held: Picker
    pick_arguments: Picker
    pick_gradients: Picker


def _wire(forward: Signature, backward: Backward, inputs: Names) -> _Wiring:
    """`inputs` names each argument that autograd expects a gradient for, or has None where it must get none."""
    names = backward.omits, backward.exact, backward.gets_dy, backward.takes_dy_as
    return _wire_names(forward, backward.function.signature, inputs, *names)


@cache
def _wire_names(
    forward: Signature,
    backward: Signature,
    inputs: Names,
    omits: Names,
    exact: Names,
    gets_dy: Names,
    takes_dy_as: Names,
) -> _Wiring:
    known, held = (*forward.operands, *forward.results), exact + backward.scalars
    saved = [name for name in backward.tensors if name in known and name not in omits + held + takes_dy_as]
    incoming = [f"d{name}" for name in forward.results if f"d{name}" in backward.tensors]
    outgoing = [name and (incoming[0] if name in gets_dy else f"d{name}") for name in inputs]
    arguments = ["alias" if name in takes_dy_as else name for name in backward.operands]
    return _Wiring(
        differentiable=len(incoming),
        aliases_dy=bool(takes_dy_as),
        pick_saved=_picker(saved, known),
        pick_held=_picker(held, known),
        pick_arguments=_picker(arguments, (*saved, *held, *incoming, "alias")),
        pick_gradients=_picker(outgoing, (incoming[0], *backward.results)),
    )


def _picker(names: Sequence[str | None], among: Sequence[str | None]) -> Picker:
    """From values in the order of `among` to those of `names`. A name that is not among them picks the last value."""
    positions = [among.index(name) if name in among else -1 for name in names]
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


def _keep(ctx: Any, wiring: _Wiring, backward: Backward, values: Tensors) -> None:
    """`values` are forward's tensors and then its results."""
    ctx.kept = wiring, backward, wiring.pick_held(values)
    ctx.save_for_backward(*wiring.pick_saved(values))


def _backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
    wiring, backward, held = ctx.kept
    alias = incoming[0].detach() if wiring.aliases_dy else None
    tensors = wiring.pick_arguments((*ctx.saved_tensors, *held, *incoming, alias, None))
    made = backward.function.call(tensors, backward.options)
    return wiring.pick_gradients((incoming[0], *made, None) if type(made) is tuple else (incoming[0], made, None))


def _backward_unless_unused(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    wiring, _, _ = ctx.kept
    incoming = incoming[: wiring.differentiable]
    if all(gradient is None for gradient in incoming):
        return (None,) * len(ctx.needs_input_grad)
    return _backward(ctx, *incoming)


def register(overload: Any, forward: Signature, gradient: Gradient, library: Any) -> None:
    """Make an operator differentiable for calls through the dispatcher."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call, results = forward.bind(inputs), output if isinstance(output, tuple) else (output,)
        # PyTorch's wrapper has an argument of its own after ours.
        names = tuple(name if needs else None for name, needs in zip(call._fields, ctx.needs_input_grad, strict=False))
        backward = gradient(call, frozenset(filter(None, names)))
        wiring = _wire(forward, backward, names)
        ctx.mark_non_differentiable(*[each for each in results[wiring.differentiable :] if each is not None])
        ctx.set_materialize_grads(False)
        _keep(ctx, wiring, backward, (*inputs[: len(forward.operands)], *results))

    torch.library.register_autograd(overload, _backward_unless_unused, setup_context=setup, lib=library)


def _forward(ctx: Any, pending: list[Any], *_: Tensor) -> Any:
    """Every argument and result of an autograd function costs time, so what has no gradient travels in `pending`."""
    wiring, backward, run, tensors = pending
    results = pending[0] = run(*tensors)
    if type(results) is not tuple:
        _keep(ctx, wiring, backward, (*tensors, results))
        return results
    _keep(ctx, wiring, backward, tensors + results)
    if wiring.differentiable == 1:
        return results[0]
    ctx.set_materialize_grads(False)
    return results[: wiring.differentiable]


class Recorder:
    """Makes a function differentiable for eager calls, which go round the dispatcher."""

    def __init__(self, forward: Signature, gradient: Gradient) -> None:
        self._signature, self._gradient = forward, gradient
        name = f"Eaves{forward.name.title().replace('_', '')}"
        self._apply_one = autograd_function(name, _forward, _backward)
        self._apply_several = autograd_function(name, _forward, _backward_unless_unused)

    def record(self, run: Run, call: Call) -> Run:
        """From `run`, a function of tensors like those of `call`, to one that autograd records."""
        forward = self._signature
        wanted = [name for name in forward.tensors if getattr(getattr(call, name), "requires_grad", False)]
        backward = self._gradient(call, frozenset(wanted))
        wiring = _wire(forward, backward, (None, *wanted))
        apply = self._apply_one if wiring.differentiable == 1 else self._apply_several
        return symbolic.partial(_recorded, apply, _picker(wanted, forward.tensors), wiring, backward, run)


def _recorded(apply: Run, pick_inputs: Picker, wiring: _Wiring, backward: Backward, run: Run, *tensors: Any) -> Any:
    pending = [wiring, backward, run, tensors]
    apply(pending, *pick_inputs(tensors))  # This gives the results their `grad_fn` in place.
    return pending[0]
