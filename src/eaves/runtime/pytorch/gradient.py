"""The one autograd function. Its forward and backward are generated from the names in a `Backward`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from eaves.runtime import symbolic
from eaves.runtime.operation import Backward, Operation
from eaves.runtime.pytorch import versions
from eaves.runtime.pytorch.codegen import define
from eaves.runtime.pytorch.private.autograd import (
    HAS_CONTEXT_SLOTS,
    autograd_function,
    keep_gradient_hooks,
    saved_tensors_hooks,
)
from eaves.runtime.signature import Call, Run

Names = tuple[str | None, ...]


class _Wiring(NamedTuple):
    """The generated functions for one way of differentiating an operation."""

    forward: Callable[..., Any]
    """`(ctx, pending, *inputs)`. Each argument and result of an autograd function costs time, so all that has no
    gradient travels in the list `pending`: backward's options, the function to run, and its operands."""
    backward: Callable[..., Any]
    recorded: Callable[..., Any]
    """`(backward's options, run, *operands)` runs the autograd function, and returns the operation's results."""


class Recorder:
    """Makes one operation differentiable. `operators` has the object whose `call` runs each operation, by name."""

    def __init__(self, operation: Operation, operators: dict[str, Any]) -> None:
        self._operation, self._operators = operation, operators
        self._wire = cache(self._generate)

    def record(self, run: Run, call: Call) -> Run:
        """From `run`, a function of operands like the call's, to one that autograd records without the dispatcher."""
        names = self._operation.signature.arrays
        wanted = [name for name in names if getattr(getattr(call, name), "requires_grad", False)]
        wiring, backward = self._wiring(call, (None, *wanted), None)
        return symbolic.partial(wiring.recorded, backward.options, run)

    def register(self, overload: Any, names: Sequence[str], bind: Callable[..., Call], library: Any) -> None:
        """Differentiate an operator whose arguments have these names, and which `bind` makes a call of."""
        operation = self._operation

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            call, results = bind(inputs), output if isinstance(output, tuple) else (output,)
            if not getattr(call, "saves", True):
                raise ValueError(f"saves must be True where {operation.name} is differentiated")
            # PyTorch's wrapper has an argument of its own after ours.
            wanted = tuple(name if needs else None for name, needs in zip(names, ctx.needs_input_grad, strict=False))
            ctx.wiring, backward = self._wiring(call, wanted, operation.results)
            sources = _sources(backward.operation, tuple(backward.reads.items())).values()
            named = zip(operation.results, results, strict=True)
            ctx.mark_non_differentiable(
                *[each for name, each in named if each is not None and f"d{name}" not in sources]
            )
            ctx.wiring.forward(ctx, [backward.options, lambda *_: output, call[: len(operation.signature.operands)]])

        def backward(ctx: Any, *gradients: Any) -> Any:
            return ctx.wiring.backward(ctx, *gradients)

        torch.library.register_autograd(overload, backward, setup_context=setup, lib=library)

    def _wiring(self, call: Call, inputs: Names, outputs: Names | None) -> tuple[_Wiring, Backward]:
        assert self._operation.gradient is not None
        backward = self._operation.gradient(call, frozenset(filter(None, inputs)))
        given = tuple(name for name in self._operation.signature.operands if getattr(call, name) is not None)
        hashable = backward._replace(options=(), reads=(*backward.reads.items(),), gives=(*backward.gives.items(),))  # type: ignore[arg-type]
        return self._wire(hashable, given, inputs, outputs), backward

    def _generate(self, backward: Any, given: Names, inputs: Names, outputs: Names | None) -> _Wiring:
        """`inputs` names each argument for which autograd expects a gradient, with None where it must get none.

        `outputs` names each result for which it brings one. By default those are the ones that backward reads.
        """
        operation, signature = self._operation, self._operation.signature
        sources = _sources(backward.operation, backward.reads)
        differentiable = [name for name in (*operation.results, "alias") if f"d{name}" in sources.values()]
        kept = [
            name for name in dict.fromkeys(filter(None, sources.values())) if name in given or name in operation.results
        ]
        held = [name for name in kept if name in operation.exact or name in signature.scalars]
        saved = [name for name in kept if name not in held]
        saved_inputs = _tuple([name if name in given else "None" for name in saved])
        first, alias, zeros = operation.results[0], operation.alias_of, backward.is_collective
        forward_lines = [
            "options, run, operands = pending",
            f"{_tuple(signature.operands)} = operands",
            f"{', '.join(operation.results)} = pending[0] = run(*operands)",
            f"ctx.kept = options, hooks(True) and note({signature.operands[0]}, {saved_inputs}), {_tuple(held)}",
            f"ctx.to_save = {_tuple(saved)}" if HAS_CONTEXT_SLOTS else f"ctx.save_for_backward{_tuple(saved)}",
            f"ctx.materialize_grads = {zeros}" if HAS_CONTEXT_SLOTS else f"ctx.set_materialize_grads({zeros})",
            f"return {first}, {alias}.detach()" if alias else f"return {', '.join(differentiable)}",
        ]

        def gradients(of: Callable[[str], str]) -> str:
            return f"return {_tuple(['None' if name is None else of(name) for name in inputs])}"

        def argument(name: str, source: str | None) -> str:
            if source == f"d{first}" and name != source:
                return f"{source}.detach()"  # The fast path takes no tensor twice.
            return str(source) if source in kept or source in [f"d{each}" for each in differentiable] else "None"

        def gradient(name: str) -> str:
            source, results = dict(backward.gives).get(name, f"d{name}"), backward.operation.results
            return f"made[{results.index(source)}]" if source in results else source

        unused = " and ".join(f"d{name} is None" for name in differentiable if name != "alias" or alias == first)
        call = f"operator.call({_tuple([argument(*each) for each in sources.items()])}, options)"
        backward_lines = [
            f"if {unused}:",
            f"    {gradients(lambda name: 'dalias' if name == alias else 'None')}",
            *([f"if d{first} is None:", f"    d{first}, dalias = dalias, None"] if alias == first else []),
            f"options, noted, {_tuple(held)} = ctx.kept",
            f"{_tuple(saved)} = saved = ctx.saved_tensors",
            "if noted:",
            "    keep_hooks(ctx, saved)",
            "    check(noted, saved)",
            f"made = {call}" if len(backward.operation.results) > 1 else f"made = ({call},)",
            gradients(gradient),
        ]
        apply = f"apply(pending, {', '.join(filter(None, inputs))})"
        recorded_lines = [
            f"pending = [options, run, {_tuple(signature.operands)}]",
            # The results get their `grad_fn` in place.
            *([f"return {apply}"] if alias else [apply, "return pending[0]"]),
        ]

        namespace = {"hooks": saved_tensors_hooks, "note": versions.note, "check": versions.check}
        namespace["keep_hooks"] = keep_gradient_hooks
        namespace["operator"] = self._operators[backward.operation.name]
        incoming = ", ".join(f"d{name}" for name in outputs or differentiable)
        forward = _define("forward", "ctx, pending, *_", forward_lines, namespace)
        run_backward = _define("backward", f"ctx, {incoming}", backward_lines, namespace)
        if backward.is_final:
            run_backward = torch.autograd.function.once_differentiable(run_backward)
        namespace["apply"] = autograd_function(f"Eaves{operation.name.title().replace('_', '')}", forward, run_backward)
        recorded = _define("recorded", f"options, run, {', '.join(signature.operands)}", recorded_lines, namespace)
        return _Wiring(forward, run_backward, recorded)


def _sources(backward: Operation, reads: Sequence[tuple[str, str | None]]) -> dict[str, str | None]:
    """For each operand of a backward operation, the name under which forward has it."""
    return {name: name for name in backward.signature.operands} | dict(reads)


def _tuple(names: Sequence[str | None]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def _define(name: str, parameters: str, lines: list[str], namespace: dict[str, Any]) -> Callable[..., Any]:
    return define(name, "\n    ".join([f"def {name}({parameters}):", *lines]), namespace)
