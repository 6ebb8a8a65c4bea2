"""Row convolution on PyTorch tensors: the operators and their gradient."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves.ops.row_conv import plain, planner
from eaves.ops.row_conv.api import checked_bounds
from eaves.ops.row_conv.planner import Wanted
from eaves.runtime import autograd, checks
from eaves.runtime.arrays.tensor import NUMPY_TYPES, to_tensor
from eaves.runtime.autograd import KERNELS, Operator


def forward(
    x: Tensor,
    weight: Any,
    bias: Any,
    state: Any,
    starts: Any,
    lengths: Any,
    out: Any,
    lookback: int,
    silu: bool,
    accumulate: float,
    return_state: bool,
) -> Any:
    floats = _floats(x, weight, bias, state)
    dtype = autograd.autocast_type(x) or x.dtype
    if out is not None:
        is_direct = autograd.writes_directly(*floats, out)
    else:
        # A decoding step then costs one plan for both its results, and no operator.
        given = [array for array in (*floats, starts, lengths) if array is not None and isinstance(array, Tensor)]
        is_direct = not autograd.is_recording(given) and autograd.route(*given) == KERNELS
    if is_direct:
        options = lookback, silu, NUMPY_TYPES[dtype], accumulate, bool(return_state)
        return planner.forward(*floats, *checked_bounds(x, starts, lengths), out, *options)

    bounds = _bounds(x, starts, lengths)
    kept = None
    if return_state:
        planner.check_causal(floats[1], lookback)
        kept = LAST_ROWS(x, floats[3], *bounds, lookback)
    if out is None:
        y = FORWARD(*floats, *bounds, lookback, silu, dtype)
    else:
        y = FORWARD(*floats, *bounds, lookback, silu, autograd.compute_type(x.dtype, out.dtype))
        y = autograd.blend(y, out, 1.0, accumulate)
    return (y, kept) if return_state else y


def backward(
    x: Tensor,
    dy: Any,
    weight: Any,
    bias: Any,
    state: Any,
    starts: Any,
    lengths: Any,
    outs: tuple[Any, ...],
    lookback: int,
    silu: bool,
    wanted: Wanted,
    accumulate: float,
) -> Sequence[Tensor | None]:
    x, *parameters = _floats(x, weight, bias, state)
    floats, bounds = (x, autograd.floats("dy", dy, x), *parameters), _bounds(x, starts, lengths)
    if any(out is not None for out in outs) and autograd.writes_directly(*floats, *outs):
        return planner.backward(*floats, *checked_bounds(x, *bounds), *outs, lookback, silu, wanted, accumulate)
    gradients = _spread(BACKWARD(*floats, *bounds, lookback, silu, wanted), wanted)
    return [
        gradient if gradient is None else autograd.blend(gradient, out, 1.0, accumulate)
        for gradient, out in zip(gradients, outs, strict=True)
    ]


def _floats(x: Tensor, weight: Any, bias: Any, state: Any) -> tuple[Any, ...]:
    floats = autograd.floats
    return floats("x", x, x), floats("weight", weight, x), floats("bias", bias, x), floats("state", state, x)


def _bounds(x: Tensor, starts: Any, lengths: Any) -> tuple[Any, Any]:
    """As tensors. Those on the host are checked and uploaded here, once for forward and backward."""
    if _is_ready(starts, x) and _is_ready(lengths, x):
        return starts, lengths
    if torch.compiler.is_compiling():
        return _traced(starts), _traced(lengths)
    starts, lengths = checked_bounds(x, starts, lengths)
    return _uploaded("starts", starts, x), _uploaded("lengths", lengths, x)


def _is_ready(bounds: Any, x: Tensor) -> bool:
    return bounds is None or (isinstance(bounds, Tensor) and (x.is_cpu or not bounds.is_cpu))


def _traced(bounds: Any) -> Tensor | None:
    return bounds if bounds is None or isinstance(bounds, Tensor) else torch.tensor(bounds)


def _uploaded(name: str, bounds: Any, x: Tensor) -> Tensor | None:
    return bounds if bounds is None or isinstance(bounds, Tensor) else to_tensor(name, np.asarray(bounds), x.device)


def _spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradients[sum(wanted[:place])] if is_wanted else None for place, is_wanted in enumerate(wanted)]


def _run_forward(*arguments: Any) -> Tensor:
    x, weight, bias, state, starts, lengths, lookback, silu, dtype = arguments
    bounds = checked_bounds(x, starts, lengths)
    return planner.forward(x, weight, bias, state, *bounds, None, lookback, silu, NUMPY_TYPES[dtype], 0.0, False)


def _run_backward(x: Tensor, *arguments: Any) -> list[Tensor]:
    *floats, starts, lengths, lookback, silu, wanted = arguments
    bounds = checked_bounds(x, starts, lengths)
    gradients = planner.backward(x, *floats, *bounds, None, None, None, None, lookback, silu, tuple(wanted), 0.0)
    return list(compress(gradients, wanted))


def _run_last_rows(x: Tensor, state: Tensor | None, starts: Any, lengths: Any, lookback: int) -> Tensor:
    return planner.last_rows(x, state, *checked_bounds(x, starts, lengths), lookback)


def _fake_forward(x: Tensor, *arguments: Any) -> Tensor:
    *inputs, _, dtype = arguments
    planner.check_shapes(x, *inputs)
    return autograd.fake_like(x, dtype)


def _fake_backward(x: Tensor, dy: Tensor, *arguments: Any) -> list[Tensor]:
    *inputs, _, wanted = arguments
    planner.check_shapes(x, *inputs)
    checks.shape("dy", dy, x.shape)
    return [autograd.fake_like(owner) for owner in compress((x, *inputs), wanted)]


def _fake_last_rows(x: Tensor, state: Tensor | None, starts: Any, lengths: Any, lookback: int) -> Tensor:
    return x.new_empty((planner.count_sequences(x, starts, lengths), lookback, x.shape[-1]))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, lookback, silu, _ = inputs
    ctx.options = lookback, silu
    ctx.save_for_backward(*tensors)


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, *others = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:4]
    return *_spread(BACKWARD(x, dy, *others, *ctx.options, wanted), wanted), None, None, None, None, None


_FILTER = "Tensor weight, Tensor? bias, Tensor? state, Tensor? starts, Tensor? lengths, int lookback, bool silu"

FORWARD = Operator(
    f"row_conv(Tensor x, {_FILTER}, ScalarType dtype) -> Tensor",
    run=_run_forward,
    fake=_fake_forward,
    plain=plain.forward,
    setup=_setup,
    backward=_gradient,
)
BACKWARD = Operator(
    f"row_conv_backward(Tensor x, Tensor dy, {_FILTER}, bool[] wanted) -> Tensor[]",
    run=_run_backward,
    fake=_fake_backward,
    plain=plain.backward,
)
LAST_ROWS = Operator(
    "row_conv_last_rows(Tensor x, Tensor? state, Tensor? starts, Tensor? lengths, int lookback) -> Tensor",
    run=_run_last_rows,
    fake=_fake_last_rows,
    plain=plain.last_rows,
)
