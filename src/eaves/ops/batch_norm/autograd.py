"""Batch norm on PyTorch tensors. Eager calls go straight to the kernels, which also update the running statistics."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves.ops.batch_norm import calls, operators, planner
from eaves.ops.batch_norm.calls import Arrays, Exchange, Kept, Saved
from eaves.ops.batch_norm.operators import form
from eaves.ops.batch_norm.planner import Context, Options, Wanted
from eaves.runtime import pytorch
from eaves.runtime.pytorch import KERNELS, Memo

_STEPS: Memo["_Step"] = Memo()


def forward(arrays: Arrays, options: Options, return_saved: bool, exchange: Exchange | None) -> Any:
    is_usual = not return_saved and exchange is None
    step = _STEPS.find(arrays, options) if is_usual else None
    if step is not None:
        return step.run(arrays)[0]

    axes, activation, training, _, _ = options
    arrays = x, out, residual, lengths, weight, bias, mean, _, _ = _tensors(arrays, training)
    is_direct = pytorch.route(*arrays) == KERNELS if out is None else pytorch.writes_directly(*arrays)
    kept = residual if return_saved and planner.keeps_addends(activation) else None
    if kept is not None and out is not None:
        kept = kept.clone()  # `out` may overwrite it.

    lengths = (calls.checked_lengths if is_direct else operators.lengths_tensor)(lengths, x, axes)
    arrays = *arrays[:3], lengths, *arrays[4:]
    if is_direct:
        step = _STEPS.find(arrays, options) if is_usual else None  # Lists have become tensors.
        if step is None:
            step = _Step(arrays, options, return_saved, exchange)
            if is_usual and step.is_repeatable:
                _STEPS.add(arrays, options, step)
        y, statistics, mask = step.run(arrays)
    else:
        y, statistics, mask = operators.forward(arrays, options, return_saved, exchange)
    if not return_saved:
        return y
    had = True, form(weight), form(bias), residual is not None
    context = tuple(x.shape), x.stride(), axes, activation, training or mean is None
    return y, Saved(statistics, mask, kept, lengths, context, had, exchange)


def backward(arrays: Kept, context: Context, wanted: Wanted, exchange: Exchange | None) -> Any:
    x, dy, statistics, *rest = arrays
    if not isinstance(statistics, Tensor):
        raise TypeError(f"x must be of the kind that it was in forward, a {type(statistics).__name__}, not a tensor")
    x, dy = pytorch.floats("x", x, x), pytorch.floats("dy", dy, x)
    arrays = x, dy, statistics, *rest
    if pytorch.route(x, dy, statistics) == KERNELS and not pytorch.is_recording((x, dy)):
        return calls.backward(arrays, context, wanted, exchange)
    return operators.backward(arrays, None, None, context, wanted, exchange)


def _tensors(arrays: Arrays, training: bool) -> Arrays:
    x, out, residual, lengths, weight, bias, mean, var, batches = arrays
    if not calls.is_int8(out):
        if isinstance(out, Tensor):
            pytorch.floats("out", out, x)
        x, residual = pytorch.floats("x", x, x), pytorch.floats("residual", residual, x)
    weight, bias = pytorch.floats("weight", weight, x), pytorch.floats("bias", bias, x)
    if not training:
        mean, var = pytorch.floats("running_mean", mean, x), pytorch.floats("running_var", var, x)
    return x, out, residual, lengths, weight, bias, mean, var, batches


class _Step:
    """How an eager call runs and is differentiated. Only layouts and options decide that, so it serves the next too."""

    def __init__(self, arrays: Arrays, options: Options, saves: bool, exchange: Exchange | None) -> None:
        x, out, residual, lengths, weight, bias, mean, _, _ = arrays
        axes, activation, training, _, _ = options
        self._is_recorded, self._exchange = pytorch.is_recording(arrays), exchange
        saves = saves or self._is_recorded
        planned = planner.forward(training, calls.is_int8(out))
        shortcut = None if exchange else pytorch.shortcut(planned, (*arrays, None, options, saves), arrays)
        self.is_repeatable = shortcut is not None
        self.forward = shortcut or (lambda *arrays: calls.forward(arrays, options, saves, exchange))
        if not self._is_recorded:
            return
        self.backwards: Memo[Callable[..., Any]] = Memo()
        self._context = x.shape, x.stride(), axes, activation, training or mean is None
        wants_x, wants_weight, wants_bias, wants_residual = (
            each is not None and each.requires_grad for each in (x, weight, bias, residual)
        )
        # With nothing after the sum, the residual's gradient is dy itself.
        self.passes_dy = wants_residual and activation is None and lengths is None
        forms = form(weight) if wants_weight else None, form(bias) if wants_bias else None
        self._wanted = wants_x, *forms, wants_residual and not self.passes_dy
        self.keeps_addends = planner.keeps_addends(activation)

    def run(self, arrays: Arrays) -> Any:
        """As `calls.forward`."""
        if not self._is_recorded:
            return self.forward(*arrays)
        x, _, residual, _, weight, bias, _, _, _ = arrays
        parcel = [self, arrays]
        return _apply(x, weight, bias, residual, parcel), *parcel

    def backward(self, arrays: Kept, weight: Any, bias: Any) -> Any:
        """For arrays that `backwards` does not know."""
        if torch.is_grad_enabled() or pytorch.route(*arrays) != KERNELS:
            return operators.backward(arrays, weight, bias, self._context, self._wanted, self._exchange)
        arguments = *arrays, None, self._context, self._wanted, False
        shortcut = pytorch.shortcut(planner.backward, arguments, arrays) if self.is_repeatable else None
        if shortcut is None:
            return calls.backward(arrays, self._context, self._wanted, self._exchange)
        self.backwards.add(arrays, None, shortcut)
        return shortcut(*arrays)


def _record(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, parcel: list[Any]) -> Tensor:
    """What has no gradient comes in the list `parcel`, and leaves in it: every argument and result costs time."""
    step, arrays = parcel
    y, statistics, mask = step.forward(*arrays)
    parcel[:] = statistics, mask
    lengths, host_lengths = (None, arrays[3]) if type(arrays[3]) is np.ndarray else (arrays[3], None)
    ctx.rest = step, host_lengths
    # The kernels find the parameters among the statistics. Second derivatives need the tensors themselves.
    if not step.keeps_addends:
        residual = bias = None
    ctx.save_for_backward(x, statistics, mask, residual, lengths, weight, bias)
    return y


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, statistics, mask, residual, lengths, weight, bias = ctx.saved_tensors
    step, host_lengths = ctx.rest
    arrays = x, dy, statistics, mask, residual, host_lengths if lengths is None else lengths
    repeat = step.backwards.find(arrays)
    gradients = step.backward(arrays, weight, bias) if repeat is None else repeat(*arrays)
    return gradients[0], gradients[1], gradients[2], dy if step.passes_dy else gradients[3], None


_apply = pytorch.classic_function("batch_norm", _record, _gradient)
